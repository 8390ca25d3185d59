//! The two imatrix formats, and merging them.

use lim_imatrix::gguf::{Gguf, Value};

use crate::harness::{Folder, JOB, assert_same, check_each};
use crate::support::entries::{self, Dat};
use crate::support::tiny;

#[test]
fn the_name_chooses_the_format_unless_a_flag_does() {
    let folder = Folder::new("qwen3moe");
    let expected = folder.imatrix(JOB);
    let choices = [
        ("", "imatrix.dat", false),
        ("-o a.gguf", "a.gguf", true),
        ("-o b.imatrix", "b.imatrix", false),
        ("-o c.gguf --output-format dat", "c.gguf", false),
        ("-o d.dat --output-format gguf", "d.dat", true),
    ];
    check_each(choices, |&(flags, name, is_gguf)| {
        folder.job(flags);
        assert_eq!(folder.read(name).starts_with(b"GGUF"), is_gguf);
        assert_same(&folder.entries(name), &expected);
    });
    let outputs = ["a.gguf", "b.imatrix", "c.gguf", "d.dat", "imatrix.dat"];
    assert_eq!(
        folder.files(),
        [&outputs[..], &["model.gguf", "scratch.gguf", "text.txt"]].concat()
    );
}

#[test]
fn both_formats_carry_what_the_quantizers_require() {
    let folder = Folder::new("deepseek2");
    folder.job("--chunks 3");
    assert_eq!(Dat::parse(&folder.read("imatrix.dat")).chunks, 3);

    folder.job("--chunks 3 -o out.gguf");
    let file = Gguf::open(&folder.path("out.gguf")).unwrap();
    assert_eq!(file.metadata.get("general.type"), Some(&"imatrix".into()));
    assert_eq!(
        file.metadata.get("imatrix.datasets"),
        Some(&Value::from_iter(["text.txt"]))
    );
    assert_eq!(
        file.metadata.get("imatrix.chunk_count"),
        Some(&Value::U32(3))
    );
    assert_eq!(
        file.metadata.get("imatrix.chunk_size"),
        Some(&Value::U32(64))
    );
    for (weight, sums, counts) in [
        ("blk.0.ffn_down.weight", &[96][..], &[1][..]),
        ("blk.1.ffn_down_exps.weight", &[32, 8], &[1, 8]),
        ("blk.1.attn_k_b.weight", &[12 * 4], &[1]),
    ] {
        assert_eq!(
            file.tensor(&format!("{weight}.in_sum2")).unwrap().shape,
            sums
        );
        assert_eq!(
            file.tensor(&format!("{weight}.counts")).unwrap().shape,
            counts
        );
    }
}

#[test]
fn parts_in_either_format_merge_into_the_whole() {
    let folder = Folder::new("qwen3moe");
    folder.job("-o whole.gguf");
    let counts = |name| entries::counts(&folder.path(name));
    check_each(["first.dat", "first.gguf"], |first| {
        folder.job(&format!("--chunks 1 -o {first}"));
        folder.job("--chunk 1 -o rest.gguf");
        for merge in [
            format!("--in-file {first},rest.gguf"),
            format!("{JOB} --chunk 1 --in-file {first}"),
        ] {
            assert_same(&folder.imatrix(&merge), &folder.entries("whole.gguf"));
            assert_eq!(counts("scratch.gguf"), counts("whole.gguf"), "{merge}");
        }
    });
}

#[test]
fn an_imatrix_of_another_model_is_refused() {
    let (folder, other) = (Folder::new("llama"), Folder::new("qwen3moe"));
    folder.job("-o own.gguf");
    other.job("-o other.gguf");
    folder.write("other.gguf", other.read("other.gguf"));
    folder.refuses(
        "--in-file own.gguf --in-file other.gguf",
        &["other.gguf", "different models"],
    );
    folder.refuses(
        &format!("{JOB} --in-file other.gguf"),
        &["--in-file", "different models"],
    );
}

#[test]
fn statistics_need_no_model_and_write_nothing() {
    let folder = Folder::new("llama");
    folder.job("-o out.gguf");
    let run = folder
        .run("--in-file out.gguf --show-statistics")
        .succeeded();
    let total: f64 = folder.entries("out.gguf")["blk.1.ffn_down.weight"]
        .iter()
        .sum();
    let is_its_row =
        |line: &str| line.contains("ffn_down") && line.contains(&format!("{total:.2}"));
    assert!(
        run.stdout.lines().any(is_its_row),
        "no total of {total}: {run}"
    );
    assert_eq!(folder.files(), ["model.gguf", "out.gguf", "text.txt"]);
}

#[test]
fn only_the_texts_that_were_used_are_listed() {
    let folder = Folder::new("llama");
    // With BOS and the line ends between them, the texts start at tokens 1, 64, 129 and 330.
    for (name, len) in [("a", 62), ("b", 64), ("c", 200), ("d", 20)] {
        folder.write(name, tiny::text(len as u64, len));
    }
    let cases = [
        ("", "a b c", "d"),
        ("--chunks 1", "a", "b, c, d"),
        ("--chunks 2", "a b", "c, d"),
        ("--chunk 1 --chunks 1", "b", "a, c, d"),
        ("--chunk 2", "b c", "a, d"),
        ("--shard 2/2", "b c", "d"),
        ("--split-on @ --chunk 1 --chunks 2", "b", "a, c, d"),
    ];
    check_each(cases, |(flags, used, unused)| {
        let run = folder
            .run(&format!(
                "-m model.gguf -f a -f b -f c -f d -c 64 -o out.gguf {flags}"
            ))
            .succeeded();
        run.says(&["warning", &format!("no token of {unused};")]);
        let keys = Gguf::open(&folder.path("out.gguf")).unwrap().metadata;
        assert_eq!(
            keys.get("imatrix.datasets"),
            Some(&Value::from_iter(used.split(' ')))
        );
    });
}
