//! `rank` on what the headline command leaves behind: an imatrix, and its output.

use crate::harness::{Folder, check_each};
use crate::support::released::stored;
use crate::support::tiny::Tiny;

fn folder_of(case: &str) -> Folder {
    Folder::with(&Tiny::new(case).layers(5).build())
}

fn rank(folder: &Folder, args: &str) -> String {
    folder.run(&format!("rank {args}")).succeeded().stdout
}

#[test]
fn an_imatrix_ranks_as_the_report_does() {
    let folder = folder_of("deepseek2");
    folder.job("--report report.json -o other.dat");
    folder.job("--layer-similarity");
    folder
        .run("--in-file imatrix.dat -o converted.gguf")
        .succeeded();
    for shard in 1..=2 {
        folder.job(&format!("-lsim --shard {shard}/2 -o {shard}.dat"));
    }
    folder
        .run("--in-file 1.dat,2.dat -o merged.dat")
        .succeeded();
    let files = ["imatrix.dat", "converted.gguf", "2.dat 1.dat", "merged.dat"];
    check_each(files, |files| {
        for flags in ["--by layer", "--by lim-attention", "--by ffn --experts"] {
            assert_eq!(
                rank(&folder, &format!("{files} {flags}")),
                rank(&folder, &format!("report.json {flags}"))
            );
        }
    });
    folder
        .run("rank 1.dat")
        .succeeded()
        .says(&["warning", "lacks chunks 3 to 4"]);
    folder
        .run("rank imatrix.dat --by sensitivity")
        .failed(1, &["give a report"]);
    folder
        .run("recipe imatrix.dat --bpw 4")
        .failed(1, &["an importance matrix, not a report"]);

    folder.job("");
    folder
        .run("rank imatrix.dat")
        .failed(1, &["without scores", "--layer-similarity"]);
}

#[test]
fn a_saved_log_ranks_as_the_report_does() {
    let folder = folder_of("llama");
    let run = folder.job("--layer-similarity --report report.json");
    let log = format!("{}{}", run.stderr, run.stdout);
    let stamped: String = log
        .lines()
        .map(|line| format!("12:00:01 {line}\r\n"))
        .collect();
    let utf16 = "\u{feff}"
        .encode_utf16()
        .chain(stamped.encode_utf16())
        .flat_map(u16::to_le_bytes);
    check_each([log.clone().into_bytes(), utf16.collect()], |bytes| {
        folder.write("run.log", bytes);
        for by in ["layer", "attention", "ffn"] {
            let flags = format!("--by {by} --list");
            assert_eq!(
                rank(&folder, &format!("run.log {flags}")),
                rank(&folder, &format!("report.json {flags}"))
            );
        }
    });
    folder
        .run("rank run.log --by lim")
        .failed(1, &["a log has only"]);
    folder
        .run("rank run.log --experts")
        .failed(1, &["--experts"]);
    folder
        .run("rank text.txt")
        .failed(1, &["not a report", "--layer-similarity"]);

    folder.write("twice.log", log.repeat(2));
    folder
        .run("rank twice.log")
        .succeeded()
        .says(&["warning", "2 runs"]);
    let lines: Vec<_> = log.lines().collect();
    folder.write("cut.log", lines[..lines.len() - 2].join("\n"));
    folder
        .run("rank cut.log --by ffn")
        .succeeded()
        .says(&["warning", "lacks 2 of the layers"]);
}

#[test]
fn stored_imatrices_of_version_3_keep_their_scores() {
    let folder = Folder::new("mixtral");
    folder.job("--chunks 2 -c 16 --layer-similarity -o new.dat");
    let cosines = |file: &str| -> Vec<f64> {
        let table = rank(&folder, &format!("{file} --by ffn --experts"));
        table
            .split_whitespace()
            .filter_map(|word| word.parse().ok())
            .collect()
    };
    check_each(["imatrix.dat", "imatrix.gguf"], |name| {
        folder.write(name, stored(3, name));
        let [old, new] = [name, "new.dat"].map(cosines);
        assert!(old.len() >= 8 && old.len() == new.len());
        assert!(
            old.iter()
                .zip(new)
                .all(|(old, new)| (old - new).abs() < 1e-3),
            "{old:?}"
        );
        assert!(
            crate::support::entries::errors(&folder.entries("new.dat"), &folder.entries(name))
                .worst
                < 1e-4
        );
    });
}
