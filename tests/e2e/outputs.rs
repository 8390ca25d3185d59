//! Outputs never cost the user another file, and never get mixed with text.

use lim_imatrix::quant::GgmlType;

use crate::harness::{Folder, JOB, NULL_DEVICE, Run, check_each, native};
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
}

/// Each command writes `out`, or `ladder/7bpw.txt`. `MODEL` stands for the stem of a model and its results.
const WRITERS: [&str; 10] = [
    "-m MODEL.gguf -f text.txt -c 64 --chunks 1 -o out",
    "-m MODEL.gguf -f text.txt -c 64 --chunks 1 -o out --output-format gguf",
    "-m MODEL.gguf -f text.txt -c 64 --chunks 1 -o NULL --report out",
    "-m MODEL.gguf -f text.txt -c 64 --chunks 1 -o NULL --html out",
    "-m MODEL.gguf -f text.txt -c 64 --chunks 1 -o MODEL.dat --in-file MODEL.dat --report out",
    "--in-file MODEL.dat -o out",
    "merge-reports MODEL.json -o out",
    "merge-reports MODEL.json --html out",
    "evaluate -m MODEL.gguf -f text.txt -c 64 --chunks 1 MODEL.gguf --html out",
    "recipe MODEL.json --by layer --bpw 7 -o ladder",
];

#[test]
fn every_output_replaces_only_an_empty_file_or_an_earlier_result_for_its_model() {
    let folder = Folder::new("llama");
    folder.write("other.gguf", Tiny::new("llama").layers(3).build().bytes());
    for model in ["model", "other"] {
        folder.job(&format!(
            "-m {model}.gguf -o {model}.dat --report {model}.json"
        ));
    }
    std::fs::create_dir(folder.path("ladder")).unwrap();
    check_each(WRITERS, |writer| {
        let output = if writer.starts_with("recipe") {
            "ladder/7bpw.txt"
        } else {
            "out"
        };
        let [ours, theirs] = ["model", "other"]
            .map(|model| writer.replace("MODEL", model).replace("NULL", NULL_DEVICE));
        folder.write(output, "");
        folder.run(&theirs).succeeded();
        let of_other_model = folder.read(output);
        for precious in [&of_other_model[..], b"notes", b"<!DOCTYPE html>", b"{}"] {
            folder.write(output, precious);
            folder.refuses(&ours, &[&native(output), "--force"]);
            assert!(folder.read(output) == precious);
        }
        folder.run(&format!("{ours} --force")).succeeded();
        let result = folder.read(output);
        folder.run(&ours).succeeded();
        assert!(folder.read(output) == result && result != of_other_model);
    });
}

#[test]
fn force_replaces_no_input() {
    let folder = Folder::new("llama");
    folder.write("quant.gguf", folder.read("model.gguf"));
    folder.job("--report 7bpw.txt");
    for args in [
        format!("{JOB} -o model.gguf"),
        format!("{JOB} --html text.txt"),
        format!("evaluate {JOB} quant.gguf --html quant.gguf"),
        "merge-reports 7bpw.txt --html 7bpw.txt".into(),
        "recipe 7bpw.txt --by layer --bpw 7 -o .".into(),
    ] {
        folder.refuses(&format!("{args} --force"), &["it is also"]);
    }
}

#[test]
fn the_default_output_follows_the_same_rule() {
    let folder = Folder::new("llama");
    folder.write("other.gguf", Tiny::new("llama").seed(2).build().bytes());
    folder.write(
        "q8.gguf",
        Tiny::new("llama").weights(GgmlType::Q8_0).build().bytes(),
    );
    folder.job("-m other.gguf -o other.dat");
    folder.job("--chunks 2 -o short.dat");
    folder.job("-m q8.gguf");
    folder.job("");
    for args in ["--in-file other.dat", &format!("{JOB} -m other.gguf")] {
        folder.refuses(args, &["imatrix.dat", "another model", "--force"]);
    }
    folder
        .run("--in-file short.dat")
        .succeeded()
        .says(&["warning", "imatrix.dat is replaced"]);
}

#[test]
fn an_imatrix_that_names_no_model_is_replaced_only_by_a_merge_that_holds_it() {
    let folder = Folder::new("llama");
    folder.job("");
    let ours = folder.read("imatrix.dat");
    let extension = ours.windows(8).position(|bytes| bytes == b"LIMIMATX");
    folder.write("foreign.dat", &ours[..extension.unwrap()]);
    folder.refuses(&format!("{JOB} -o foreign.dat"), &["--force"]);
    for _ in 0..2 {
        folder
            .run("--in-file foreign.dat -o converted.gguf")
            .succeeded();
    }
}

#[test]
fn a_page_without_a_mark_is_known_by_its_title() {
    let folder = Folder::new("llama");
    folder.job("--html page.html");
    let page = String::from_utf8(folder.read("page.html")).unwrap();
    let lines = page
        .lines()
        .filter(|line| !line.contains("name=\"lim-imatrix\""));
    let released = lines.collect::<Vec<_>>().join("\n");
    folder.write("page.html", released.replace("tiny", "other"));
    folder.refuses(&format!("{JOB} --html page.html"), &["--force"]);
    folder.write("page.html", released);
    folder.job("--html page.html");
}

#[cfg(unix)]
#[test]
fn control_characters_in_names_stay_out_of_the_terminal() {
    const NAME: &str = "a\x1b[31m\n\u{9b}\x7fb";
    let folder = Folder::new("llama");
    let quantized = Tiny::new("llama").build().quantized(GgmlType::Q4_0);
    folder.write(&format!("{NAME}.gguf"), quantized.bytes());
    folder.write(&format!("{NAME}.txt"), Folder::text());
    let run = |args: &str| {
        let words = args.split(' ').map(|word| word.replace("NAME", NAME));
        Run::of(args, folder.command("").args(words).output().unwrap())
    };
    let inputs = "-m model.gguf -f NAME.txt -c 64";
    let commands = [
        format!("{inputs} -o NAME.dat --report NAME.json"),
        "-m NAME.gguf --dataset NAME.txt -c 64 --dry-run".into(),
        "--in-file NAME.dat --show-statistics".into(),
        "compare NAME.dat NAME.dat".into(),
        "recipe NAME.json --by layer --size NAME.gguf -o NAME".into(),
        format!("refine {inputs} NAME.gguf -o NAME/"),
        format!("refine {inputs} NAME.gguf -o NAME/ --dry-run"),
        format!("evaluate {inputs} NAME.gguf"),
        format!("evaluate {inputs} NAME.gguf --markdown"),
        format!("evaluate {inputs} NAME.gguf --json"),
        "rank NAME.json --by NAME".into(),
    ];
    check_each(commands, |args| {
        let run = run(args);
        let is_usage_error = args.starts_with("rank");
        assert_eq!(run.code, Some(if is_usage_error { 2 } else { 0 }), "{run}");
        let text = [&run.stdout[..], &run.stderr].concat();
        let is_command = |character: char| character.is_control() && !"\t\n".contains(character);
        assert!(
            !text.contains(is_command) && !text.contains("31m\n"),
            "{run}"
        );
        if args.ends_with("--json") {
            let json: serde_json::Value = serde_json::from_str(&run.stdout).unwrap();
            assert_eq!(json["files"][1]["name"], format!("{NAME}.gguf"));
        }
    });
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
    use crate::harness::BINARY;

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
