//! `rank` and `recipe`.

use std::collections::BTreeMap;

use lim_imatrix::quant::GgmlType;
use lim_imatrix::stats::{Report, TensorSummary};

use crate::fixtures::*;

fn types(report: &Report, flags: &str) -> BTreeMap<String, String> {
    apply(
        &run(&[report], &format!("recipe {flags}")).unwrap().0,
        report,
    )
}

fn bits(ty: &str) -> f64 {
    GgmlType::from_name(ty).unwrap().row_bytes(2048).unwrap() as f64 / 256.0
}

fn tensor_bytes(report: &Report, types: &BTreeMap<String, String>) -> f64 {
    let bytes = |tensor: &TensorSummary| {
        let row = GgmlType::from_name(&types[&tensor.name])
            .unwrap()
            .row_bytes(tensor.shape[0])
            .unwrap();
        (row * tensor.shape[1..].iter().product::<usize>()) as f64
    };
    report.tensors.iter().map(bytes).sum()
}

#[test]
fn rank_prints_a_table_a_list_or_a_regex() {
    let mut report = Shape { experts: 2, ..TINY }.report();
    for (layer, cosine) in report.layers.iter_mut().zip([0.1, 0.9, -0.5, 0.25]) {
        (
            layer.similarity.ffn.mean,
            layer.similarity.ffn.standard_error,
        ) = (cosine, 0.01);
    }
    let rank = |flags: &str| {
        run(&[&report], &format!("rank --by ffn {flags}"))
            .unwrap()
            .0
    };
    assert_eq!(rank("--list"), "0\n3\n2\n1\n");
    assert_eq!(rank("--top 3 --regex"), "(0|2|3)\n");
    assert_eq!(rank("--top 17 --experts --regex"), "(1|2|3)\n");
    assert_eq!(
        rank("--top 1"),
        "Rank  Layer  Cosine  Std. error\n   1      0     0.1        0.01\n"
    );
}

#[test]
fn a_recipe_fills_its_size_to_one_percent() {
    for (shape, sizes) in [(DENSE, [0.5, 0.8, 1.3]), (HUGE, [300.0, 511.1, 900.0])] {
        let report = shape.report();
        for (gigabytes, flags) in
            sizes
                .into_iter()
                .zip(["--format ik", "--by zd", "--types q2_K,q4_K,q8_0"])
        {
            let types = types(&report, &format!("--size {gigabytes}GB {flags}"));
            let share = (tensor_bytes(&report, &types) + report.model.header_bytes as f64)
                / (gigabytes * 1e9);
            assert!(
                (0.99..=1.0).contains(&share),
                "{gigabytes} GB, {flags}: {share}"
            );
        }
    }
}

#[test]
fn bits_per_weight_count_all_tensors_and_no_header() {
    let report = TINY.report();
    let weights: usize = report
        .tensors
        .iter()
        .map(|tensor| tensor.shape.iter().product::<usize>())
        .sum();
    for asked in [2.5, 3.5, 5.0, 8.0] {
        let bits = tensor_bytes(&report, &types(&report, &format!("--bpw {asked}"))) * 8.0
            / weights as f64;
        assert!((0.99 * asked..=asked).contains(&bits), "{bits} for {asked}");
    }
}

#[test]
fn more_sensitive_tensors_get_more_bits() {
    let report = DENSE.report();
    let types = types(&report, "--bpw 4 --tie none");
    let mut ups: Vec<_> = report
        .tensors
        .iter()
        .filter(|tensor| tensor.name.contains("ffn_up"))
        .collect();
    ups.sort_by(|a, b| a.sensitivity.partial_cmp(&b.sensitivity).unwrap());
    let bits: Vec<_> = ups
        .iter()
        .map(|tensor| bits(&types[&tensor.name]))
        .collect();
    assert!(bits.is_sorted() && bits[23] > bits[0] + 2.0, "{bits:?}");
}

#[test]
fn tensors_that_the_runtimes_fuse_share_a_type_unless_untied() {
    let report = Shape {
        experts: 4,
        ..DENSE
    }
    .report();
    let differing = |flags: &str, one: &str, other: &str| {
        let types = types(&report, format!("--bpw 3.5 {flags}").trim_end());
        types
            .iter()
            .filter(|(name, ty)| name.contains(one) && types[&name.replace(one, other)] != **ty)
            .count()
    };
    assert!(differing("--tie none", "ffn_gate", "ffn_up") > 10);
    assert!(differing("", "attn_q", "attn_v") > 10);
    for flags in ["", "--format ik", "--tie all"] {
        assert_eq!(differing(flags, "ffn_gate", "ffn_up"), 0, "{flags}");
    }
    assert_eq!(
        differing("--tie all", "attn_q", "attn_k") + differing("--tie all", "attn_q", "attn_v"),
        0
    );
}

#[test]
fn the_command_labels_the_file_as_the_nearest_stock_mix() {
    let report = DENSE.report();
    for (flags, label) in [
        ("2.1", "IQ1_M"),
        ("3.5", "IQ3_XS"),
        ("3.5 --types q2_K,q3_K,q4_K", "Q3_K_S"),
        ("4.9", "Q4_K_M"),
        ("8.4", "Q8_0"),
    ] {
        let notes = run(&[&report], &format!("recipe --bpw {flags}")).unwrap().1;
        assert!(notes.ends_with(&format!("-recipe.gguf {label}")), "{notes}");
    }
}

#[test]
fn the_command_suits_its_quantizer() {
    let mut report = DENSE.report();
    report.model.file = "my model.gguf".into();
    report.calibration.imatrix = "-i.gguf".into();
    let command = |format: &str| {
        let line = format!("recipe --bpw 4 --types q3_K,q4_K --format {format}");
        let (_, notes) = run(&[&report], &line).unwrap();
        notes.lines().last().unwrap().to_owned()
    };
    assert_eq!(
        command("llama"),
        "llama-quantize --imatrix ./-i.gguf --tensor-type-file recipe.txt \
         'my model.gguf' 'my model-recipe.gguf' Q3_K_M"
    );
    assert_eq!(
        command("ik").replace("; ", " && "),
        "lim-imatrix --in-file ./-i.gguf -o ./-i.gguf.dat && llama-quantize --imatrix ./-i.gguf.dat \
         --custom-q \"$(cat recipe.txt)\" 'my model.gguf' 'my model-recipe.gguf' Q3_K_M"
    );
}

#[test]
fn a_tensor_that_only_ik_would_convert_gets_a_rule_that_keeps_it() {
    let report = TINY.report_with_per_layer_projection();
    let rules = |format: &str| {
        run(&[&report], &format!("recipe --bpw 8 --format {format}"))
            .unwrap()
            .0
    };
    assert!(
        rules("ik").contains(r"^per_layer_model_proj\.weight$=f32")
            && !rules("llama").contains("per_layer")
    );
}

#[test]
fn a_ranking_needs_no_probes_and_protects_a_tied_embedding() {
    let report = Report {
        probes: vec![],
        ..DENSE.report()
    };
    assert!(error_of(&[&report], "recipe --bpw 4").contains("run with --sensitivity"));
    let types = types(
        &report,
        "--bpw 4.1 --by first-layers --types q3_K,q4_K,q6_K",
    );
    let ups: Vec<_> = (0..24)
        .rev()
        .map(|layer| bits(&types[&format!("blk.{layer}.ffn_up.weight")]))
        .collect();
    assert!(ups.is_sorted() && ups[0] < ups[23], "{ups:?}");
    assert_eq!(types["token_embd.weight"], "q6_K");
}

#[test]
fn a_layer_that_never_ran_gets_a_typical_type_that_needs_no_entry() {
    let mut report = DENSE.report();
    let unused = "blk.24.ffn_up.weight";
    let (name, shape, ty) = (unused.into(), vec![2048, 8192], "bf16".into());
    report.tensors.push(TensorSummary {
        name,
        shape,
        ty,
        ..Default::default()
    });
    assert_eq!(types(&report, "--bpw 1.8")[unused], "q2_K");
    assert!((4.0..6.0).contains(&bits(&types(&report, "--bpw 5")[unused])));
}

#[test]
fn only_a_change_of_quantized_type_is_requantizing() {
    let mut report = Shape {
        width: 2880,
        hidden: 2880,
        experts: 32,
        ..DENSE
    }
    .report();
    let mut notes_with_experts_as = |ty: &str| {
        report
            .tensors
            .iter_mut()
            .filter(|t| t.name.contains("_exps"))
            .for_each(|t| t.ty = ty.into());
        run(&[&report], "recipe --bpw 4.4").unwrap().1
    };
    assert!(notes_with_experts_as("q8_0").contains("llama-quantize --allow-requantize"));
    assert!(notes_with_experts_as("mxfp4").contains("llama-quantize --imatrix"));
}

#[test]
fn both_ends_of_the_printed_range_can_be_asked_for() {
    let report = TINY.report();
    let range =
        regex::Regex::new(r"range is (\d+) to (\d+) bytes .*, (\S+) to (\S+) bits per weight")
            .unwrap();
    for impossible in ["--size 1", "--bpw 1"] {
        let error = error_of(&[&report], &format!("recipe {impossible}"));
        let (_, [low, high, low_bits, high_bits]) = range.captures(&error).expect(&error).extract();
        assert_eq!(
            types(&report, &format!("--size {low}"))["blk.0.attn_q.weight"],
            "iq1_s"
        );
        assert_eq!(
            types(&report, &format!("--size {high}"))["blk.0.attn_q.weight"],
            "q8_0"
        );
        assert!(
            run(
                &[&report],
                &format!("recipe --size {}", low.parse::<u64>().unwrap() - 1)
            )
            .is_err()
        );
        for bits in [low_bits, high_bits] {
            assert!(run(&[&report], &format!("recipe --bpw {bits}")).is_ok());
        }
    }
}

#[test]
fn mistakes_are_named() {
    let report = TINY.report();
    for (flags, cause) in [
        (
            "--bpw 4 --types Q4_K_M",
            "cannot use type \"Q4_K_M\"; it can use iq1_s",
        ),
        ("--bpw 4 --types iq4_k", "add --format ik"),
        ("--bpw nan", "expected a number of bits"),
        ("--bpw 4 --size 1G", "several sizes need -o"),
        ("--by ffn", "--size"),
    ] {
        let error = error_of(&[&report], &format!("recipe {flags}"));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn shards_give_the_whole_runs_recipe_and_a_missing_one_is_named() {
    let [first, second] = [1, 2].map(|index| TINY.shard(index, 2));
    let (rules, notes) = run(&[&second, &first], "recipe --bpw 4").unwrap();
    assert_eq!(rules, run(&[&TINY.report()], "recipe --bpw 4").unwrap().0);
    assert!(notes.contains("--imatrix imatrix.dat "), "{notes}");
    assert!(error_of(&[&first], "recipe --bpw 4").contains("lacks shard 2 of 2"));
}

#[test]
fn a_costly_rounding_of_the_outputs_input_is_avoided_and_explained_unless_only_weights_count() {
    let (plain, line) = (
        TINY.report(),
        "recipe --bpw 6 --types q4_0,q4_K,q5_K,q6_K,q8_0",
    );
    let mut costly = plain.clone();
    costly.probes.last_mut().unwrap().input_rounding = Some([0.0, 0.3]);
    let ((rules, notes), usual) = (
        run(&[&costly], line).unwrap(),
        run(&[&plain], line).unwrap(),
    );
    assert_eq!(apply(&rules, &costly)["output.weight"], "q8_0");
    assert!(
        notes.contains("--weights-only") && rules != usual.0,
        "{notes}"
    );
    assert_eq!(
        run(&[&costly], &format!("{line} --weights-only")).unwrap(),
        usual
    );
}

fn with_experts_as(ty: &str) -> Report {
    let mut report = Shape {
        experts: 32,
        ..DENSE
    }
    .report();
    for tensor in report
        .tensors
        .iter_mut()
        .filter(|t| t.name.contains("_exps"))
    {
        tensor.ty = ty.into();
    }
    report
}

#[test]
fn a_tensor_in_few_bits_keeps_its_type_or_gets_a_smaller_one() {
    for (stored, format) in [
        ("q4_0", "llama"),
        ("q5_0", "llama"),
        ("iq4_nl", "llama"),
        ("nvfp4", "llama"),
        ("tq2_0", "llama"),
        ("q3_K", "ik"),
        ("iq4_kt", "ik"),
    ] {
        let report = with_experts_as(stored);
        let expert_types = |bpw: f64| {
            let mut types = types(&report, &format!("--bpw {bpw} --format {format}"));
            types.retain(|name, _| name.contains("_exps"));
            types.into_values()
        };
        assert!(
            expert_types(bits(stored)).all(|ty| ty == stored || bits(&ty) < bits(stored)),
            "{stored}"
        );
        assert!(expert_types(7.0).all(|ty| ty == stored), "{stored}");
    }
    let (_, notes) = run(&[&with_experts_as("q4_0")], "recipe --bpw 7").unwrap();
    assert!(
        notes.contains("smaller than asked") && !notes.contains("requantize"),
        "{notes}"
    );
}

#[test]
fn interleaved_floats_are_not_quantized() {
    let (_, notes) = run(
        &[&with_experts_as("bf16_r16")],
        "recipe --bpw 5 --format ik",
    )
    .unwrap();
    assert!(!notes.contains("requantize"), "{notes}");
}

#[test]
fn a_pin_takes_f32() {
    let types = types(&DENSE.report(), r"--bpw 5 --pin blk\.0\.attn_k=f32");
    assert_eq!(types["blk.0.attn_k.weight"], "f32");
    assert_eq!(
        types
            .iter()
            .filter(|(name, ty)| *ty == "f32" && !name.contains("norm"))
            .count(),
        1
    );
}

#[test]
fn each_quantizer_is_charged_for_its_own_habits() {
    let mut report = Shape {
        tied: false,
        ..DENSE
    }
    .report();
    report.probes.last_mut().unwrap().input_rounding = Some([0.0, 100.0]);
    let output = |format| {
        types(
            &report,
            &format!("--bpw 5 --types q4_K,q5_K,q6_K,q8_0 --format {format}"),
        )["output.weight"]
            .clone()
    };
    assert_eq!(output("llama"), "q8_0");
    assert_ne!(output("ik"), "q8_0");

    report.tensors.push(TensorSummary {
        name: "blk.0.ssm_x.weight".into(),
        shape: vec![2048, 2048],
        ty: "f32".into(),
        ..Default::default()
    });
    let recipe = |format| {
        run(&[&report], &format!("recipe --bpw 5 --format {format}"))
            .unwrap()
            .0
    };
    assert!(recipe("llama").contains("ssm_x") && !recipe("ik").contains("ssm_x"));
}

#[test]
fn an_earlier_probe_of_two_layers_is_split_evenly() {
    let mut report = DENSE.report();
    let names = ["blk.10.ffn_down.weight", "blk.11.ffn_down.weight"];
    report.probes.retain(|probe| probe.tensors != names[1..]);
    let probe = report
        .probes
        .iter_mut()
        .find(|probe| probe.tensors == names[..1])
        .unwrap();
    probe.tensors.push(names[1].into());
    probe.relative_errors.push(1e-4);
    let read = Report::from_json(&serde_json::to_vec(&report).unwrap()).unwrap();
    let [first, second] = names.map(|name| {
        read.tensors
            .iter()
            .find(|t| t.name == name)
            .unwrap()
            .sensitivity
    });
    assert!(first.is_some() && first == second);
}
