//! Fails each file operation of a command in turn, with an error and with a kill. The same command must then
//! leave the files of an unbroken run, and nothing else.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use lim_imatrix::quant::GgmlType;
use walkdir::WalkDir;

use crate::harness::{Folder, JOB, Run};
use crate::support::tiny::{self, Tiny};

/// Every path in a folder, with the content of those that are files.
type Tree = BTreeMap<PathBuf, Option<Vec<u8>>>;

static FAILING_DISK: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("failing_disk.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/engine/failing_disk.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source, "-ldl", "-o"]);
    assert!(compiler.arg(&library).status().unwrap().success());
    library
});

fn tree(folder: &Folder) -> Tree {
    let root = folder.path("");
    let entries = WalkDir::new(&root).into_iter().map(Result::unwrap);
    let read = |path: &Path| {
        (
            path.strip_prefix(&root).unwrap().into(),
            fs::read(path).ok(),
        )
    };
    entries.map(|entry| read(entry.path())).collect()
}

fn folder_with(tree: &Tree) -> Folder {
    let folder = Folder::new("llama");
    for (name, content) in tree {
        let path = folder.path("").join(name);
        match content {
            Some(bytes) => fs::write(path, bytes).unwrap(),
            None => fs::create_dir_all(path).unwrap(),
        }
    }
    folder
}

/// Calls `check` with the folder as each fault has left it and with the run after it. Gives the operations.
fn fail_each_operation(start: &Folder, args: &str, check: impl Fn(&Tree, &Run)) -> Vec<String> {
    let before = tree(start);
    let unbroken = start.run(args).succeeded();
    let expected = tree(start);
    let mut operations = vec![];
    for number in 1.. {
        for fault in ["error", "kill"] {
            let folder = folder_with(&before);
            let mut command = folder.command(args);
            command
                .env("LD_PRELOAD", &*FAILING_DISK)
                .env("FAIL_BY", fault);
            let failed = Run::of(
                args,
                command.env("FAIL_AT", number.to_string()).output().unwrap(),
            );
            let Some((_, rest)) = failed.stderr.split_once("injected into ") else {
                return operations;
            };
            operations.extend(rest.lines().next().map(str::to_owned));
            println!("{fault} at operation {number}: {failed}");
            assert!(matches!(failed.code, None | Some(0 | 1)));

            // Each file is the old one or the new one, and after a success the new one.
            let left = tree(&folder);
            for (path, new) in &expected {
                let is_old = left.get(path) == before.get(path) && failed.code != Some(0);
                assert!(is_old || left.get(path) == Some(new), "{path:?}");
            }
            let resumed = folder.run(args).succeeded();
            let found = tree(&folder);
            assert!(found == expected, "{:?}", found.keys());
            assert_eq!(resumed.stdout, unbroken.stdout);
            check(&left, &resumed);
        }
    }
    unreachable!("a run has only so many operations")
}

#[test]
fn refine_resumes_to_the_same_bytes_and_never_rounds_again_after_the_verdicts() {
    const REFINE: &str = "refine -m model.gguf -f text.txt -c 32 -t 1 --resume";
    let base = Tiny::new("llama-tied").layers(1).width(32).build();
    let folder = Folder::with(&base);
    folder.write("text.txt", tiny::text_of_few_letters(1, 8 * 32 + 10));
    base.quantized(GgmlType::Q4_0)
        .write_split(&folder.path("split"), 20);
    // A file that is refined already cannot gain, so all its old codes are put back.
    let mut idle = base.clone();
    let name = "blk.0.attn_v.weight";
    *idle.tensor_mut(name) = base.quantized(GgmlType::Q4_0).tensor_mut(name).clone();
    folder.write("first.gguf", idle.bytes());
    folder
        .run(&format!("{REFINE} first.gguf -o refined.gguf"))
        .succeeded();
    // An earlier result is in the way.
    fs::create_dir(folder.path("out")).unwrap();
    folder.write("out/refined.gguf", idle.bytes());

    let args = format!("{REFINE} split-00001-of-00002.gguf refined.gguf -o out");
    let operations = fail_each_operation(&folder, &args, |left, resumed| {
        let checkpoint = left.get(Path::new("out/split-00001-of-00002.gguf.checkpoint"));
        let header = checkpoint.iter().copied().flatten().next();
        let has_verdicts = header
            .is_some_and(|bytes| String::from_utf8_lossy(bytes).contains(r#""kept":"nothing""#));
        let has_begun = left.contains_key(Path::new("out/split-00002-of-00002.gguf"));
        let has_ended = left[Path::new("out/refined.gguf")] != Some(idle.bytes());
        if has_verdicts || (has_begun && !has_ended) {
            let works_again = ["refining:", "judging:"].map(|word| resumed.stderr.contains(word));
            assert_eq!(works_again, [false; 2], "{resumed}");
        }
        resumed.says(&["refined.gguf", "plain copy"]);
    });
    for operation in [
        "write",
        "copy_file_range",
        "fsync",
        "fdatasync",
        "rename",
        "unlink",
        "mkdir",
        "rmdir",
    ] {
        assert!(operations.contains(&operation.to_owned()), "{operation}");
    }
}

#[test]
fn a_run_that_adds_to_its_output_resumes_to_the_same_bytes() {
    let folder = Folder::with(&Tiny::new("llama").layers(1).build());
    folder.job("--chunks 2 --report report.json");
    let flags =
        "--chunks 1 -t 1 --resume --in-file imatrix.dat --report report.json --html page.html";
    let args = format!("{JOB} {flags} --checkpoint-interval 0");
    let operations = fail_each_operation(&folder, &args, |_, _| {});
    assert!(operations.contains(&"rename".to_owned()));
}

#[test]
fn a_ladder_and_a_page_of_figures_can_be_repeated() {
    let folder = Folder::with(&Tiny::new("llama").layers(1).build());
    folder.job("--chunks 1 --report report.json");
    for args in [
        "recipe report.json --by layer --bpw 7,8 -o ladder".to_owned(),
        format!("evaluate {JOB} --chunks 1 -t 1 --weights-only model.gguf --html card.html"),
    ] {
        assert!(fail_each_operation(&folder, &args, |_, _| {}).contains(&"rename".to_owned()));
    }
}
