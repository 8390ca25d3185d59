//! A job in shares equals the job in one piece.

use serde_json::Value;

use crate::harness::{JOB, assert_same, check_each};
use crate::support::released::stored;
use crate::support::tiny::Tiny;
use crate::{EVERYTHING, folder_with};

fn assert_close(found: &Value, expected: &Value, place: &str) {
    match (found, expected) {
        (Value::Number(found), Value::Number(expected)) => {
            let (found, expected) = (found.as_f64().unwrap(), expected.as_f64().unwrap());
            assert!(
                (found - expected).abs() <= 1e-9 * expected.abs(),
                "{place}: {found} against {expected}"
            );
        }
        (Value::Array(found), Value::Array(expected)) if found.len() == expected.len() => {
            found
                .iter()
                .zip(expected)
                .for_each(|(found, expected)| assert_close(found, expected, place));
        }
        (Value::Object(found), Value::Object(expected)) if found.keys().eq(expected.keys()) => {
            let describes_shares = |key: &str| ["imatrix", "shards", "shard_count"].contains(&key);
            for (key, expected) in expected.iter().filter(|(key, _)| !describes_shares(key)) {
                assert_close(&found[key], expected, &format!("{place}.{key}"));
            }
        }
        _ => assert_eq!(found, expected, "{place}"),
    }
}

#[test]
fn merged_imatrices_and_reports_equal_the_single_run() {
    check_each(
        [("deepseek2", "dat"), ("qwen35moe", "gguf")],
        |(case, format)| {
            let folder = folder_with(Tiny::new(case), 8);
            folder.job(EVERYTHING);
            for shard in 1..=3 {
                folder.job(&format!(
                    "{EVERYTHING} --shard {shard}/3 -o {shard}.{format} --report {shard}.json"
                ));
            }
            folder
                .run(&format!(
                    "--in-file 3.{format},1.{format},2.{format} -o merged.dat"
                ))
                .succeeded();
            assert_same(
                &folder.entries("merged.dat"),
                &folder.entries("imatrix.dat"),
            );
            folder
                .run("merge-reports 2.json 3.json 1.json -o merged.json")
                .succeeded();
            let [merged, whole] = ["merged.json", "report.json"]
                .map(|name| serde_json::from_slice(&folder.read(name)).unwrap());
            assert_close(&merged, &whole, "report");
            folder
                .run("merge-reports 1.json 3.json -o merged.json")
                .succeeded()
                .says(&["lacks shard 2"]);
        },
    );
}

#[test]
fn more_shards_than_chunks_are_refused() {
    folder_with(Tiny::new("llama"), 3)
        .refuses(&format!("{JOB} --shard 1/4"), &["3 chunks", "4 shards"]);
}

#[test]
fn a_merge_warns_of_every_gap_and_overlap() {
    let folder = folder_with(Tiny::new("llama"), 9);
    for (name, flags) in [
        ("1.dat", "--shard 1/3"),
        ("2.gguf", "--shard 2/3 --save-frequency 2"),
        ("3.dat", "--shard 3/3"),
        ("half.dat", "--shard 1/2"),
        ("start.dat", "--chunks 4"),
        ("end.dat", "--chunk 5"),
    ] {
        folder.job(&format!("{flags} -o {name}"));
    }
    let merge = |files: &str| {
        folder
            .run(&format!("--in-file {files} -o merged.dat"))
            .succeeded()
    };
    let flawed = [
        ("1.dat,3.dat", "lacks chunks 4 to 6 of 9, because a shard"),
        (
            "1.dat,2.gguf.at_2,3.dat",
            "lacks chunk 6 of 9, because a run is unfinished",
        ),
        ("1.dat,2.gguf,3.dat,1.dat", "counts chunks 1 to 3 twice"),
        ("half.dat,2.gguf,3.dat", "counts chunk 4 twice"),
        ("start.dat,2.gguf,3.dat", "counts chunk 4 twice"),
        ("start.dat,end.dat", "lacks chunk 5 of 9"),
    ];
    check_each(flawed, |(files, flaw)| {
        merge(files).says(&["warning", "merged.dat", flaw])
    });
    folder
        .job("--shard 3/3 --in-file 1.dat -o two.dat")
        .says(&["warning", "lacks chunks 4 to 6"]);
    folder
        .run("--in-file two.dat --show-statistics")
        .succeeded()
        .says(&["warning", "lacks chunks 4 to 6"]);
    for whole in ["3.dat,1.dat,2.gguf", "two.dat,2.gguf"] {
        assert!(!merge(whole).stderr.contains("warning"), "{whole}");
    }
}

#[test]
fn a_merge_into_its_own_input_can_be_repeated() {
    let folder = folder_with(Tiny::new("mixtral"), 4);
    folder.job("-o sum.dat");
    folder.write("old.dat", stored(1, "imatrix.dat"));
    let args = "--in-file old.dat --in-file sum.dat -o sum.dat";
    folder.run(args).succeeded();
    let once = folder.read("sum.dat");
    folder
        .run(args)
        .succeeded()
        .says(&["warning", "sum.dat already holds old.dat"]);
    assert!(folder.read("sum.dat") == once);
    folder
        .run("--in-file old.dat,sum.dat -o twice.dat")
        .succeeded()
        .says(&["warning", "same file twice"]);
}
