//! Reading, writing and merging reports.

use std::io::sink;

use lim_imatrix::recipe::{Palette, Planner, Quantizer, TypePolicy};
use lim_imatrix::report::*;
use lim_imatrix::stats::{Ranking, Report, Scope};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::fixtures::*;

const SMALL: Shape = Shape {
    layers: 3,
    experts: 2,
    ..TINY
};

/// The JSON pointer of every value inside this one.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, item)| (index.to_string(), item))
            .collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, item)| (key.clone(), item))
            .collect(),
        _ => vec![],
    };
    let below = |(key, child): (String, &Value)| {
        [String::new()]
            .into_iter()
            .chain(pointers(child))
            .map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}

#[test]
fn a_report_reads_back_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let (path, report) = (folder.path().join("report.json"), SMALL.report());
    report.write(&path).unwrap();
    assert_eq!(Report::read(&path).unwrap(), report);
}

#[test]
fn merged_shards_equal_the_single_run() {
    // Five shards of twelve chunks are of unequal size. They are merged out of order, in two steps.
    let merge = |shards: &[usize]| {
        Report::merge(shards.iter().map(|&index| SMALL.shard(index, 5)).collect())
    };
    let merged = Report::merge(vec![merge(&[5, 2]).unwrap(), merge(&[4, 1, 3]).unwrap()]).unwrap();
    let mut whole = SMALL.report();
    whole.calibration.imatrix.clear();
    let (merged, whole) = (json!(merged), json!(whole));
    assert_eq!(pointers(&merged), pointers(&whole));
    for pointer in pointers(&whole) {
        match (
            merged.pointer(&pointer).unwrap(),
            whole.pointer(&pointer).unwrap(),
        ) {
            (Value::Number(ours), Value::Number(theirs)) => {
                let (ours, theirs) = (ours.as_f64().unwrap(), theirs.as_f64().unwrap());
                assert!(
                    (ours - theirs).abs() <= 1e-9 * theirs.abs(),
                    "{pointer}: {ours} and {theirs}"
                );
            }
            (Value::Array(_) | Value::Object(_), _) => {}
            (ours, theirs) => assert_eq!(ours, theirs, "{pointer}"),
        }
    }
}

#[test]
fn reports_of_different_jobs_do_not_merge() {
    let mut other_text = SMALL.shard(2, 2);
    other_text.calibration.fingerprint = "other".into();
    for (other, cause) in [
        (TINY.shard(2, 2), "different models"),
        (other_text, "different jobs"),
        (SMALL.shard(2, 3), "into 2 and into 3 shards"),
        (SMALL.shard(1, 2), "shard 1 of 2 is given twice"),
        (
            Report {
                probes: vec![],
                ..SMALL.shard(2, 2)
            },
            "different sensitivity settings",
        ),
    ] {
        let error = format!(
            "{:#}",
            Report::merge(vec![SMALL.shard(1, 2), other]).unwrap_err()
        );
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn other_files_are_named_and_unknown_fields_ignored() {
    for (bytes, cause) in [
        (&b"GGUF\x03\0\0\0"[..], "it is a GGUF file"),
        (br#"{"model_type": "llama"}"#, "not a report"),
        (
            br#"{"schema_version": 4, "layers": 5}"#,
            "update lim-imatrix",
        ),
        (br#"{"schema_version": 1, "lay"#, "damaged"),
    ] {
        let error = format!("{:#}", Report::from_json(bytes).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
    let mut extended = json!(SMALL.report());
    extended["added_later"] = json!([1]);
    assert_eq!(
        Report::from_json(extended.to_string().as_bytes()).unwrap(),
        SMALL.report()
    );
}

/// Does everything that the program does with a report that it has accepted.
fn exercise(bytes: &[u8]) {
    let Ok(report) = Report::from_json(bytes) else {
        return;
    };
    for write in [write_similarity, write_lim_scores, write_weight_scores] {
        write(&report, &mut sink()).unwrap();
    }
    let mut page = vec![];
    write_html(&report, &mut page).unwrap();
    assert!(!String::from_utf8(page).unwrap().contains("\"NaN"));
    for &by in Ranking::ALL {
        let ranked = report.rank(by, Scope::Experts).unwrap_or_default();
        assert!(ranked.iter().all(|row| row.score.is_finite()));
    }
    for by in [Ranking::Sensitivity, Ranking::Ffn] {
        let policy = TypePolicy::new(Palette::standard(Quantizer::Ik));
        let Ok(planner) = Planner::new(&report, by, &policy) else {
            continue;
        };
        let limit = planner
            .feasible()
            .start()
            .midpoint(*planner.feasible().end());
        let recipe = planner.plan(limit).unwrap();
        assert!(recipe.file_bytes <= limit && recipe.divergence.is_none_or(f64::is_finite));
        assert!(!recipe.rules().contains(char::is_whitespace));
    }
    if let Ok(merged) = Report::merge(vec![report, SMALL.shard(2, 2)]) {
        merged.validate().unwrap();
    }
}

fn odd_values() -> Vec<Value> {
    let numbers = json!([
        0,
        1,
        2,
        31,
        -1,
        0.5,
        1e-320,
        1e50,
        -1e50,
        1e308,
        1u64 << 20,
        1u64 << 40,
        u64::MAX
    ]);
    let others = json!([
        null,
        false,
        [],
        {},
        [0],
        [1, 1],
        "",
        "q4_K",
        "i32",
        "blk.99999999999.a b.weight"
    ]);
    [numbers, others]
        .iter()
        .flat_map(|list| list.as_array().unwrap().clone())
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, ..Default::default() })]

    #[test]
    fn no_value_causes_a_panic(
        shards in 1..=2usize,
        edits in prop::collection::vec((any::<Index>(), select(odd_values())), 1..3),
    ) {
        let mut report = json!(SMALL.shard(1, shards));
        for (place, value) in edits {
            let pointers = pointers(&report);
            *report.pointer_mut(place.get::<String>(&pointers)).unwrap() = value;
        }
        exercise(report.to_string().as_bytes());
    }

    #[test]
    fn no_damaged_byte_causes_a_panic(place in any::<Index>(), byte in any::<u8>(), cut in any::<bool>()) {
        let mut bytes = serde_json::to_vec(&SMALL.report()).unwrap();
        let place = place.index(bytes.len());
        if cut {
            prop_assert!(Report::from_json(&bytes[..place]).is_err());
        } else {
            bytes[place] = byte;
            exercise(&bytes);
        }
    }
}
