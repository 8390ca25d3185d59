//! Pins, and recipes of several sizes.

use std::fs;

use lim_imatrix::gguf::{self, Metadata, TensorData};
use lim_imatrix::quant::GgmlType;
use lim_imatrix::stats::Report;
use lim_imatrix::units::format_bytes;

use crate::fixtures::*;

const MIXTURE: Shape = Shape {
    experts: 8,
    ..DENSE
};

/// Adds up the tensors with this in their names, under the rules.
fn bytes_of(report: &Report, rules: &str, part: &str) -> u64 {
    let types = apply(rules, report);
    let tensors = report
        .tensors
        .iter()
        .filter(|tensor| tensor.name.contains(part));
    let bytes = tensors.map(|tensor| {
        let row = GgmlType::from_name(&types[&tensor.name])
            .unwrap()
            .row_bytes(tensor.shape[0]);
        row.unwrap() * tensor.shape[1..].iter().product::<usize>()
    });
    bytes.sum::<usize>() as u64
}

#[test]
fn pinned_types_are_kept_inside_the_budget() {
    let report = MIXTURE.report();
    let size = 5_500_000_000;
    let pins = "--pin attn_v=f16 --pin _exps=iq2_s,q3_K,q4_K --pin .=q8_0";
    let (rules, notes) = run(
        &[&report],
        &format!("recipe --size {size} --types q5_K {pins}"),
    )
    .unwrap();
    let total = bytes_of(&report, &rules, "");
    assert!(
        (size - size / 100..=size).contains(&(total + report.model.header_bytes)),
        "{total}"
    );
    for (name, ty) in apply(&rules, &report) {
        let allowed: &[&str] = match name {
            _ if name.contains("norm") || name.contains("gate_inp") => continue,
            _ if name.contains("attn_v") => &["f16"],
            _ if name.contains("_exps") => &["iq2_s", "q3_K", "q4_K"],
            _ => &["q8_0"],
        };
        assert!(allowed.contains(&ty.as_str()), "{name} is {ty}");
    }
    let experts = format_bytes(bytes_of(&report, &rules, "_exps"));
    assert!(
        notes.contains(&format!("routed experts: {experts}; the rest: ")),
        "{notes}"
    );
    assert!(!notes.contains("fallback"), "{notes}");
}

#[test]
fn a_pin_that_cannot_be_kept_is_an_error() {
    let report = TINY.report();
    for (pins, cause) in [
        ("attn_v", "expected REGEX=TYPE"),
        ("attn_(v=q8_0", "invalid regex: unclosed group"),
        ("attn_v=q9_K", "cannot use type \"q9_K\""),
        ("attn_v=iq4_k", "--format ik"),
        ("atn_v=q8_0", "matches no tensor"),
        ("attn_norm=q8_0", "matches no tensor"),
        (
            "attn=q8_0 --pin attn_v=q6_K",
            "--pin attn_v=q6_K matches no tensor",
        ),
        (
            "ffn_down=q6_K",
            "which has rows of 96; add one that does, such as q8_0",
        ),
        (".=f16", "feasible range"),
    ] {
        let error = error_of(&[&report], &format!("recipe --bpw 5 --pin {pins}"));
        assert!(
            error.contains(cause) && !error.contains('\n'),
            "{pins}: {error}"
        );
    }
}

#[test]
fn a_ladder_holds_the_recipe_of_each_size() {
    let report = TINY.report();
    let scratch = tempfile::tempdir().unwrap();
    let other = scratch.path().join("model-other.gguf");
    let tensor = TensorData::from_f32("t", &[400_000], vec![0.0; 400_000]);
    gguf::write(
        &mut fs::File::create(&other).unwrap(),
        &Metadata::default(),
        &[tensor],
    )
    .unwrap();
    let folder = scratch.path().join("new/ladder");
    let line = format!(
        "recipe --bpw 4.5,6 --size 1400kB,{} -o {}",
        other.display(),
        folder.display()
    );
    let (table, notes) = run(&[&report], &line).unwrap();

    let alone = [
        ("4.5bpw", "--bpw 4.5".to_owned()),
        ("6bpw", "--bpw 6".to_owned()),
        ("1400kB", "--size 1400000".to_owned()),
        (
            "like-other",
            format!("--size {}", other.metadata().unwrap().len()),
        ),
    ];
    assert_eq!(table.lines().count(), 1 + alone.len());
    for (row, (name, size)) in table.lines().skip(1).zip(alone) {
        let path = folder.join(format!("{name}.txt"));
        let (rules, summary) = run(&[&report], &format!("recipe {size}")).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), rules);
        let cells: Vec<_> = row.split_whitespace().collect();
        assert!(
            summary.contains(&format!("at most {} bytes), {} bits", cells[0], cells[3])),
            "{row}"
        );
        assert!(
            summary.contains(&format!("divergence: {}", cells[7])),
            "{row}"
        );
        assert!(
            notes.contains(&format!("--tensor-type-file {} ", path.display())),
            "{notes}"
        );
    }
}

#[test]
fn a_ladder_is_written_whole_or_not_at_all() {
    let report = TINY.report();
    let scratch = tempfile::tempdir().unwrap();
    for (sizes, cause) in [
        ("--bpw 4,0.5", "feasible range"),
        ("--bpw 4,4.0", "also another output"),
        ("--bpw 4 --size absent.gguf", "absent.gguf"),
        ("--size 4parsecs", "expected a size"),
    ] {
        let error = error_of(
            &[&report],
            &format!("recipe {sizes} -o {}", scratch.path().display()),
        );
        assert!(error.contains(cause), "{error}");
        assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
    }
    assert!(error_of(&[&report], "recipe --bpw 3,5").contains("several sizes need -o"));
}
