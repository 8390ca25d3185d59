//! A job in shares equals the job in one piece.

use serde_json::Value;

use crate::harness::{JOB, assert_same, check_each};
use crate::support::tiny::Tiny;
use crate::{EVERYTHING, folder_with};

fn assert_close(found: &Value, expected: &Value, place: &str) {
    match (found, expected) {
        (Value::Number(found), Value::Number(expected)) => {
            let (found, expected) = (found.as_f64().unwrap(), expected.as_f64().unwrap());
            assert!((found - expected).abs() <= 1e-9 * expected.abs(), "{place}: {found} against {expected}");
        }
        (Value::Array(found), Value::Array(expected)) if found.len() == expected.len() => {
            found.iter().zip(expected).for_each(|(found, expected)| assert_close(found, expected, place));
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
    check_each([("deepseek2", "dat"), ("qwen35moe", "gguf")], |(case, format)| {
        let folder = folder_with(Tiny::new(case), 8);
        folder.job(EVERYTHING);
        for shard in 1..=3 {
            folder.job(&format!("{EVERYTHING} --shard {shard}/3 -o {shard}.{format} --report {shard}.json"));
        }
        folder.run(&format!("--in-file 3.{format},1.{format},2.{format} -o merged.dat")).succeeded();
        assert_same(&folder.entries("merged.dat"), &folder.entries("imatrix.dat"));
        folder.run("merge-reports 2.json 3.json 1.json -o merged.json").succeeded();
        let [merged, whole] =
            ["merged.json", "report.json"].map(|name| serde_json::from_slice(&folder.read(name)).unwrap());
        assert_close(&merged, &whole, "report");
        folder.run("merge-reports 1.json 3.json -o merged.json").succeeded().says(&["lacks shard 2"]);
    });
}

#[test]
fn more_shards_than_chunks_are_refused() {
    folder_with(Tiny::new("llama"), 3).refuses(&format!("{JOB} --shard 1/4"), &["3 chunks", "4 shards"]);
}
