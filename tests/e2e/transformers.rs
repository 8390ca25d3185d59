//! Two architectures against `transformers`.
//!
//! To write the fixtures again, name a Python that has what `transformers_reference/main.py` needs:
//!
//!     TRANSFORMERS_PYTHON=FILE cargo test --test e2e -- --ignored transformers::regenerate

use lim_imatrix::gguf::Value;
use lim_imatrix::quant::GgmlType;

use crate::architectures::assert_agrees;
use crate::fixtures;
use crate::harness::{Folder, JOB, Run, assert_same, check_each};
use crate::llama_cpp::{COMPARED, Outcome, required_path};
use crate::support::entries::{Entries, errors};
use crate::support::tiny::{self, Model, Reference, Tiny};

const SCRIPT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/e2e/transformers_reference/main.py"
);
const EXACT: &str = "--precision f32";

/// The script does the run of [`COMPARED`].
fn reference(folder: &Folder) -> Outcome {
    let mut command = folder.program(required_path("TRANSFORMERS_PYTHON"), "-B");
    let output = command.args([SCRIPT, "model.gguf", "text.txt"]).output();
    let run = Run::of(SCRIPT, output.unwrap()).succeeded();
    let (perplexity, entries) = serde_json::from_str(&run.stdout).unwrap();
    Outcome {
        entries,
        perplexity,
    }
}

/// Holds the `f32` path to `tolerance`, and both paths to what is asked of them against llama.cpp.
#[track_caller]
fn assert_agrees_within(tolerance: f64, folder: &Folder, mut reference: Outcome) {
    let run = folder.job(&format!("{COMPARED} {EXACT}"));
    let ours = folder.entries("imatrix.dat");
    assert!(
        ours.keys().eq(reference.entries.keys()),
        "{:?}",
        ours.keys()
    );
    let errors = errors(&ours, &reference.entries);
    let perplexity_error = (run.perplexity() / reference.perplexity - 1.0).abs();
    println!("{errors:?}, perplexity off by {perplexity_error:.1e}");
    assert!(errors.worst < tolerance && perplexity_error < 1e-5);

    // That comparison leaves out the entries that llama.cpp may lack.
    let is_block_indexer = |name: &str| name.contains("indexer.") && name.contains("_proj");
    reference.entries.retain(|name, _| !is_block_indexer(name));
    assert_agrees(folder, "", &reference);
}

#[test]
fn each_architecture_agrees_with_transformers() {
    check_each(tiny::checked_by(Reference::Transformers), |case| {
        let (folder, reference) = fixtures::load(case, GgmlType::F32);
        // The fixtures have four digits.
        assert_agrees_within(5e-4, &folder, reference);
    });
}

#[test]
#[ignore = "needs TRANSFORMERS_PYTHON, and rewrites the fixtures"]
fn regenerate() {
    for case in tiny::checked_by(Reference::Transformers) {
        // This model is too large for a fixture.
        let larger = Folder::with(&Tiny::new(case).seed(2).layers(5).width(256).build());
        assert_agrees_within(2e-5, &larger, reference(&larger));

        let folder = Folder::new(case);
        fixtures::write(case, &folder, &reference(&folder));
    }
}

/// Puts the rows of the second tensor after those of the first in every layer, and gives their entry the new name.
fn join_rows(model: &mut Model, entries: &mut Entries, layers: usize, kinds: [&str; 3]) {
    for layer in 0..layers {
        let [first, second, joint] = kinds.map(|kind| format!("blk.{layer}.{kind}.weight"));
        let Some(entry) = entries.remove(&first) else {
            continue;
        };
        entries.remove(&second);
        entries.insert(joint.clone(), entry);
        let later_rows = model.tensor_mut(&second).clone();
        model.tensors.retain(|tensor| tensor.name != second);
        let tensor = model.tensor_mut(&first);
        tensor.name = joint;
        tensor.shape[1] += later_rows.shape[1];
        tensor.bytes = [&tensor.bytes[..], &later_rows.bytes].concat().into();
    }
}

#[test]
fn matrices_of_one_input_may_be_stored_as_one() {
    let mut model = Tiny::new("qwen4exp").layers(3).build();
    let job = format!("{JOB} {EXACT}");
    let mut expected = Folder::with(&model).imatrix(&job);
    for kinds in [
        ["hc_attn_down", "hc_attn_inject", "hc_attn_down_inject"],
        ["hc_ffn_down", "hc_ffn_inject", "hc_ffn_down_inject"],
        ["attn_qkv", "attn_gate", "attn_qkv_gate"],
        ["ssm_beta", "ssm_alpha", "ssm_beta_alpha"],
    ] {
        join_rows(&mut model, &mut expected, 3, kinds);
    }
    assert_same(&Folder::with(&model).imatrix(&job), &expected);
}

#[test]
fn glm5_next_needs_no_list_of_indexers_under_its_second_name() {
    let mut model = Tiny::new("glm5-next").build().renamed("glm5next");
    model.metadata.remove("glm5next.attention.indexer.types");
    let expected = Folder::new("glm5-next").imatrix(JOB);
    assert_same(&Folder::with(&model).imatrix(JOB), &expected);
}

#[test]
fn an_indexer_of_pools_has_no_entries_in_a_layer_that_reuses_a_choice() {
    let mut model = Tiny::new("glm5-next").layers(4).build();
    let mut expected = Folder::with(&model).imatrix(JOB);
    expected.retain(|name, _| !name.starts_with("blk.3.indexer"));
    let types = Value::from_iter([true, true, true, false]);
    model
        .metadata
        .set("glm5-next.attention.indexer.types", types);
    assert!(Folder::with(&model).imatrix(JOB) == expected);
}

#[test]
fn a_prediction_layer_is_left_out_and_cannot_be_asked_for() {
    check_each(tiny::checked_by(Reference::Transformers), |case| {
        let folder = Folder::with(&Tiny::new(case).predictions(1, false).build());
        assert_same(&folder.imatrix(JOB), &Folder::new(case).imatrix(JOB));
        folder.refuses(&format!("{JOB} --nextn"), &["leave out --nextn"]);
    });
}

#[test]
fn keys_that_do_not_fit_are_refused() {
    let list = |values: &[u64]| Value::from_iter(values.iter().copied());
    let cases = [
        ("qwen4exp.ple.layers", list(&[0, 2]), "at most one"),
        ("qwen4exp.ple.layers", list(&[3]), "layers of the model"),
        (
            "qwen4exp.ple.layers",
            Value::from_iter([-1]),
            "whole numbers",
        ),
        ("qwen4exp.ple.ngram_size", 1u32.into(), "less than 2"),
        ("qwen4exp.ple.heads_per_ngram", 3u32.into(), "has 4 values"),
        (
            "qwen4exp.ple.layer_multipliers",
            list(&[3, 5]),
            "has 2 values",
        ),
        (
            "qwen4exp.ple.head_vocab_sizes",
            list(&[5, 0, 5, 5]),
            "holds a 0",
        ),
        (
            "qwen4exp.ple.head_offsets",
            list(&[0, 0, 0, 190]),
            "at least 257",
        ),
        (
            "qwen4exp.ple.head_offsets",
            list(&[u64::MAX; 4]),
            "has 256 rows",
        ),
        ("qwen4exp.ple.conv_kernel", 5u32.into(), "ple_conv1d"),
        (
            "qwen4exp.hyper_connection.count",
            (1u32 << 20).into(),
            "hc_attn_down",
        ),
        (
            "qwen4exp.hyper_connection.low_rank",
            0u32.into(),
            "low_rank",
        ),
        (
            "glm5-next.rope.dimension_count",
            4u32.into(),
            "only be run with 0",
        ),
        (
            "glm5-next.attention.indexer.kpool",
            8u32.into(),
            "indexer_compressor_ape",
        ),
        (
            "glm5-next.attention.indexer.kpool_select_tail",
            false.into(),
            "unfinished pool",
        ),
    ];
    check_each(cases, |(key, value, cause)| {
        let (case, _) = key.split_once('.').unwrap();
        let mut model = Tiny::new(case).build();
        model.metadata.set(*key, value.clone());
        Folder::with(&model).refuses(JOB, &[cause]);
    });
}
