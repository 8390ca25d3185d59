//! Outputs never cost the user another file, and never get mixed with text.

use crate::harness::{Folder, JOB, check_each};
use crate::support::tiny::Tiny;

#[test]
fn an_output_never_replaces_a_valuable_file_of_another_kind() {
    let folder = Folder::new("llama");
    folder.job("-o a.dat --report a.json");
    folder.job("-o a.gguf");
    let model = Tiny::new("qwen3").build();
    folder.write("other.gguf", model.bytes());
    folder.write("half.gguf", &model.bytes()[..5000]);
    model.write_split(&folder.path("split"), 20);
    folder.write("weights.safetensors", b"\x02\0\0\0\0\0\0\0{}");
    folder.write("copies.at_2", model.bytes());
    let attempts = [
        (format!("{JOB} -o other.gguf"), "other.gguf", "a model"),
        (format!("{JOB} -o half.gguf"), "half.gguf", "a model"),
        (
            format!("{JOB} -o split-00002-of-00003.gguf"),
            "split-00002-of-00003.gguf",
            "a model",
        ),
        (
            format!("{JOB} --html weights.safetensors"),
            "weights.safetensors",
            "a model",
        ),
        (
            format!("{JOB} -o copies --save-frequency 2"),
            "copies.at_2",
            "a model",
        ),
        (
            "--in-file a.dat -o other.gguf".into(),
            "other.gguf",
            "a model",
        ),
        (
            "merge-reports a.json -o other.gguf".into(),
            "other.gguf",
            "a model",
        ),
        (
            format!("{JOB} --report a.dat"),
            "a.dat",
            "an importance matrix",
        ),
        (
            format!("{JOB} --html a.gguf"),
            "a.gguf",
            "an importance matrix",
        ),
        (format!("{JOB} -o a.json"), "a.json", "a report"),
    ];
    check_each(attempts, |(args, name, kind)| {
        let before = folder.read(name);
        folder.refuses(args, &[&format!("{name}: it is {kind}")]);
        assert!(folder.read(name) == before);
    });
    // A file of the same kind is replaced, even one that a killed run has cut short.
    folder.write("a.gguf", &folder.read("a.gguf")[..500]);
    folder.job("-o a.gguf --report a.json");
}

#[test]
fn the_default_output_spares_another_models_imatrix_in_a_merge_and_warns_in_a_run() {
    let folder = Folder::new("llama");
    folder.write("other.gguf", Tiny::new("llama").seed(2).build().bytes());
    folder.job("-m other.gguf -o other.dat");
    folder.job("--chunks 2 -o short.dat");
    folder.job("");
    assert!(!folder.job("").stderr.contains("replaced"));
    let before = folder.read("imatrix.dat");
    folder
        .run("--in-file other.dat")
        .failed(1, &["imatrix.dat", "another model", "-o"]);
    assert!(folder.read("imatrix.dat") == before);

    folder
        .run("--in-file short.dat")
        .succeeded()
        .says(&["warning", "imatrix.dat is replaced"]);
    folder.run("--in-file other.dat -o imatrix.dat").succeeded();
    folder
        .job("")
        .says(&["warning", "imatrix.dat holds another model's"]);
}

#[test]
fn a_note_names_the_format_where_the_name_does_not() {
    let folder = Folder::new("llama");
    for (flags, is_noted) in [
        ("", true),
        ("-o a.gguf.part", true),
        ("-o a.dat", false),
        ("-o a.gguf", false),
        ("--output-format dat", false),
    ] {
        let run = folder.job(&format!("-q {flags}"));
        assert_eq!(
            run.stderr.contains(".dat format") && run.stderr.contains("--output-format"),
            is_noted,
            "{run}"
        );
    }
}

#[cfg(unix)]
mod unix {
    use super::*;
    use crate::harness::{BINARY, Run};

    /// Runs the main job in a shell, which understands the redirections in `rest`.
    fn in_shell(folder: &Folder, rest: &str) -> Run {
        let mut shell = folder.program("sh", "-c");
        Run::of(
            rest,
            shell
                .args([&format!("\"$0\" {JOB} {rest}"), BINARY])
                .output()
                .unwrap(),
        )
    }

    #[test]
    fn a_link_to_another_output_is_refused_before_either_exists() {
        let folder = Folder::new("llama");
        std::os::unix::fs::symlink("step", folder.path("report.json")).unwrap();
        std::os::unix::fs::symlink("./out.dat", folder.path("step")).unwrap();
        folder.refuses(
            &format!("{JOB} -o out.dat --report report.json"),
            &["report.json", "another output"],
        );
        folder.refuses(
            &format!("{JOB} -o report.json --html out.dat"),
            &["out.dat", "another output"],
        );
    }

    #[test]
    fn an_imatrix_on_stdout_is_all_that_goes_there() {
        let folder = Folder::new("llama");
        let text = folder.job("-lsim --no-ppl -o expected.dat").stdout;
        for rest in [
            "-o /dev/stdout | cat > out",
            "-o /dev/stdout > out",
            "-o /dev/fd/1 > out",
            "-o out > out",
        ] {
            let run = in_shell(
                &folder,
                &format!("-q -lsim --no-ppl --output-format dat --output-frequency 1 {rest}"),
            );
            assert!(folder.read("out") == folder.read("expected.dat"), "{rest}");
            assert_eq!(run.succeeded().stderr, text);
        }
        in_shell(&folder, "-o /dev/stdout --report /dev/stdout").failed(1, &["another output"]);
        assert!(
            in_shell(&folder, "-o /dev/stdout 2>&1")
                .stdout
                .contains("stderr goes there too")
        );
        assert_eq!(
            in_shell(&folder, "-lsim --no-ppl -o /dev/null --report /dev/null")
                .succeeded()
                .stdout,
            text
        );
    }

    #[test]
    fn a_report_is_appended_to_a_log() {
        let folder = Folder::new("llama");
        folder.job("--no-ppl --report expected.json");
        for rest in [
            "/dev/stdout >> log",
            "/dev/fd/3 3>> log",
            "/dev/stderr -o imatrix.dat 2>> log",
        ] {
            folder.write("log", "earlier\n");
            in_shell(&folder, &format!("-q --no-ppl --report {rest}")).succeeded();
            assert!(
                folder.read("log") == [b"earlier\n", &folder.read("expected.json")[..]].concat(),
                "{rest}"
            );
        }
    }
}
