//! Which files of a folder are read, and in what order.

use std::collections::BTreeSet;
use std::fs;

use crate::datasets::{text_records, texts, tokenize};
use crate::harness::{Folder, check_each, native};
use crate::records::{chunks_of, gzip};

const PNG: &[u8] = b"\x89PNG\r\n\x1a\n";

fn write(folder: &Folder, name: &str, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(folder.path(name).parent().unwrap()).unwrap();
    folder.write(name, bytes);
}

/// Writes the files into `set/`. Each has its own name as its text, in the format of its ending.
fn folder_of(names: &str) -> Folder {
    let folder = Folder::new("llama");
    for name in names.split_whitespace() {
        let bytes = match name.rsplit('.').next().unwrap() {
            "jsonl" => text_records(&[name]).into(),
            "gz" => gzip(&text_records(&[name])),
            "csv" => format!("id,text\n1,{name}").into(),
            "json" => br#"{"name": "settings"}"#.into(),
            "png" => PNG.into(),
            "bin" => (128..=255).collect(),
            _ => Vec::from(name),
        };
        write(&folder, &format!("set/{name}"), bytes);
    }
    folder
}

#[test]
fn a_folder_gives_its_training_split_its_code_or_its_texts() {
    // The files that are read, and those that are not.
    let cases = [
        (
            "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl",
            "README.md LICENSE.txt .gitattributes dataset_infos.json load.py data/test-00000-of-00001.jsonl \
             data/validation-00000-of-00001.jsonl data/unsupervised-00000-of-00001.jsonl",
        ),
        (
            "de/train/0.jsonl en/train/0.jsonl",
            "de/test/0.jsonl en/dev/0.jsonl",
        ),
        ("train/test_cases.jsonl", "test/training_logs.jsonl"),
        (
            "c4-train.00000.json.gz",
            "README.md c4-validation.00000.json.gz",
        ),
        (
            "train_sft.csv",
            "README.md test_sft.csv stats.json a.py b.py c.py",
        ),
        ("contest.jsonl", "eval.jsonl"),
        (
            "chats.jsonl math_train.jsonl notes.txt",
            "config.json cover.png",
        ),
        (
            "wiki.train.raw",
            "README.md LICENSE wiki.test.raw wiki.valid.raw",
        ),
        ("train.txt", "README.md test.txt load.py"),
        ("a.md test_results.md training.md", "README.md photo.png"),
        (
            "docs/guide.md src/app.ts test/app.ts",
            "package.json yarn.lock LICENSE logo.png model.bin app.min.js node_modules/a/a.js data/train.jsonl",
        ),
        ("test.py train.py training.md", "config.json"),
        ("a.c b.c c.c", "tests/fixtures/train.jsonl"),
    ];
    check_each(cases, |(read, unread)| {
        let folder = folder_of(&format!("{read} {unread}"));
        assert_eq!(texts(&folder, "--dataset set").join(" "), *read);
        let first = read.split(' ').next().unwrap();
        tokenize(&folder, "--dataset set").says(&["note: set gives", &native(first), "left out"]);
    });
}

#[test]
fn a_card_names_the_splits_and_the_default_configuration() {
    let folder = folder_of("big/a.jsonl big/b.jsonl small/a.jsonl small/b.jsonl train.jsonl");
    let card = |default: &str| {
        let config = |name: &str| {
            format!(
                "- config_name: {name}\n  default: {}\n  data_files:\n  - split: train\n    path: {name}/a*\n  \
                 - split: test\n    path:\n    - {name}/b.jsonl\n",
                name == default
            )
        };
        format!(
            "---\nlicense: mit\nconfigs:\n{}{}---\n# Card\n",
            config("big"),
            config("small")
        )
    };
    folder.write("set/README.md", card("small").replace('\n', "\r\n"));
    assert_eq!(texts(&folder, "--dataset set"), ["small/a.jsonl"]);
    folder.write("set/README.md", card("neither"));
    assert_eq!(
        texts(&folder, "--dataset set"),
        ["big/a.jsonl", "small/a.jsonl"]
    );
}

#[test]
fn a_folder_with_nothing_to_train_on_is_refused() {
    let cases = [
        ("README.md data/test-0.jsonl", "no training split"),
        ("README.md LICENSE a.png", "no records or texts, only a.png"),
        (
            "dataset_dict.json train/state.json train/dataset_info.json train/data-0.arrow",
            "to_parquet",
        ),
    ];
    check_each(cases, |(names, cause)| {
        folder_of(names).refuses("-m model.gguf --dataset set", &[cause]);
    });
    let folder = folder_of("test/0.jsonl train/0.jsonl");
    assert_eq!(texts(&folder, "--dataset set/test"), ["test/0.jsonl"]);
}

#[test]
#[cfg(unix)]
fn a_snapshot_in_the_hubs_cache_is_read_through_its_links() {
    let folder = Folder::new("llama");
    let cache = ".cache/datasets--org--name";
    write(&folder, &format!("{cache}/refs/main"), "new");
    for (blob, name) in ["new/train.jsonl", "new/test.jsonl", "former/train.jsonl"]
        .iter()
        .enumerate()
    {
        write(
            &folder,
            &format!("{cache}/blobs/{blob}"),
            text_records(&[name]),
        );
        let link = folder.path(&format!("{cache}/snapshots/{name}"));
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), link).unwrap();
    }
    for path in [cache.to_owned(), format!("{cache}/snapshots/new")] {
        assert_eq!(
            texts(&folder, &format!("--dataset {path}")),
            ["new/train.jsonl"]
        );
        let plan = folder.run(&format!("-m model.gguf --dataset {path} --dry-run"));
        assert!(
            plan.stdout.contains("data set: datasets--org--name"),
            "{plan}"
        );
    }
}

#[test]
fn gitignore_hides_code_but_not_a_folder_of_data() {
    let folder = folder_of(
        "src/a.py src/a_pb2.py src/build/b.py data/train.jsonl data/prepare.py raw/a.txt",
    );
    folder.write("set/src/.gitignore", "build/\n");
    assert_eq!(
        texts(&folder, "--dataset set/src"),
        ["src/a.py", "src/a_pb2.py"]
    );

    fs::create_dir(folder.path("set/.git")).unwrap();
    folder.write("set/.gitignore", "*_pb2.py\n*.jsonl\n");
    folder.write("set/raw/.gitignore", "*\n");
    assert_eq!(texts(&folder, "--dataset set/src"), ["src/a.py"]);
    assert_eq!(texts(&folder, "--dataset set/data"), ["data/train.jsonl"]);
    assert_eq!(texts(&folder, "--dataset set/raw"), ["raw/a.txt"]);
}

#[test]
fn chunks_are_spread_over_the_files_and_hold_each_part_once() {
    // Each of 26 files has 20 parts that fill a chunk, such as `c.....07`.
    let parts_of = |file: char| (0..20).map(move |part| format!("{file}.....{part:02}"));
    check_each(["text", "rows", "one row"], |&form| {
        let folder = Folder::new("llama");
        for file in 'a'..='z' {
            let parts: Vec<_> = parts_of(file).collect();
            let rows: Vec<_> = parts.iter().map(String::as_str).collect();
            match form {
                "text" => write(&folder, &format!("set/{file}.py"), parts.concat()),
                "rows" => write(&folder, &format!("set/{file}.jsonl"), text_records(&rows)),
                _ => write(
                    &folder,
                    &format!("set/{file}.jsonl"),
                    text_records(&[&parts.concat()]),
                ),
            }
        }
        let mut all = chunks_of(&folder, "set", None);
        for count in [5, 26, 100] {
            assert_eq!(chunks_of(&folder, "set", Some(count)), all[..count]);
        }
        let distinct = |count: usize, bytes: std::ops::Range<usize>| {
            BTreeSet::from_iter(
                all[..count]
                    .iter()
                    .map(|chunk| chunk[bytes.clone()].to_owned()),
            )
        };
        assert_eq!(distinct(26, 0..1).len(), 26);
        assert!(
            distinct(5, 0..1)
                .iter()
                .filter(|file| file.as_str() > "m")
                .count()
                >= 2
        );
        if form == "text" {
            assert_eq!(distinct(26, 6..8).len(), 20);
        }
        all.sort();
        assert_eq!(all, Vec::from_iter(('a'..='z').flat_map(parts_of)));
    });
}
