//! The tables of `--show-statistics` against llama.cpp's, and the errors of `--in-file`.
//!
//! `data/imatrix/statistics.*.txt` hold what `llama-imatrix --show-statistics` (commit 3af988fab) prints for
//! [`sample`], without the log prefixes. Release b9222 crashes on that flag.

use std::fs;

use lim_imatrix::cli::statistics::show_statistics;
use lim_imatrix::imatrix::{Format, Imatrix, ModelId};
use lim_imatrix::pipeline::calibrate::in_files::InFiles;

use crate::{FORMATS, entry, imatrix};

const RECORDED: [&str; 2] = [
    include_str!("../data/imatrix/statistics.dat.txt"),
    include_str!("../data/imatrix/statistics.gguf.txt"),
];

/// Has unseen experts, a gap between layers, and an entry outside them.
fn sample() -> Imatrix {
    let layers = [
        (0, [512, 256, 256]),
        (1, [512, 0, 512]),
        (2, [0, 0, 1024]),
        (10, [128, 128, 768]),
    ];
    let entries = layers.into_iter().flat_map(|(layer, counts)| {
        [
            (
                format!("blk.{layer}.attn_q.weight"),
                entry(layer, 64, &[1024]),
            ),
            (
                format!("blk.{layer}.ffn_up_exps.weight"),
                entry(100 + layer, 32, &counts),
            ),
        ]
    });
    imatrix(entries.chain([("output.weight".into(), entry(200, 64, &[1024]))]))
}

#[test]
fn the_tables_are_those_of_llama_cpp() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sample");
    for ((format, name), recorded) in FORMATS.into_iter().zip(RECORDED) {
        sample().write(&path, format).unwrap();
        let mut printed = vec![];
        show_statistics(&path, 512, &mut printed).unwrap();
        let printed = String::from_utf8(printed)
            .unwrap()
            .replace(path.to_str().unwrap(), "sample");
        assert_eq!(printed, recorded, "{name}");
    }
}

#[test]
fn a_file_that_cannot_be_merged_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    sample().write(&path("first"), Format::Dat).unwrap();
    sample().write(&path("second"), Format::Gguf).unwrap();
    let read_all = |paths: &[_], chunk_size| {
        InFiles::read(paths, &path("out"), chunk_size, None).map(|files| files.merged)
    };
    Imatrix {
        model: ModelId {
            lineage: Some("another".into()),
            norms: None,
        },
        ..sample()
    }
    .write(&path("foreign"), Format::Dat)
    .unwrap();
    fs::write(path("empty"), "").unwrap();

    let merged = read_all(&["first", "second"].map(path), 64).unwrap();
    assert_eq!((merged.chunk_size, merged.chunk_count), (512, 4));
    assert_eq!(
        merged.entries["blk.1.ffn_up_exps.weight"].counts,
        [1024, 0, 1024]
    );
    for (name, cause) in [
        ("foreign", "different models"),
        ("empty", "cannot read"),
        ("absent", "cannot read"),
    ] {
        let message = format!(
            "{:#}",
            read_all(&["first", "second", name].map(path), 512).unwrap_err()
        );
        assert!(
            message.contains(path(name).to_str().unwrap()) && message.contains(cause),
            "{message}"
        );
    }
}
