//! What the stored results do not show of models with several residual streams.

use lim_imatrix::gguf::Value;
use lim_imatrix::stats::Report;

use crate::harness::{Folder, JOB, assert_same, check_each};
use crate::support::tiny::{self, Tiny};

/// Chunks of this length have two pools of 128 tokens, and end inside a pool of either length.
const LONG_CHUNKS: &str = "-m model.gguf -f text.txt -c 301";
/// llama.cpp b10572 gives this for [`with_long_pools`].
const PERPLEXITY_WITH_LONG_POOLS: f64 = 1317.6413;

fn with_long_pools() -> Folder {
    let folder = Folder::with(&Tiny::new("deepseek4").layers(3).build());
    folder.write("text.txt", tiny::text(1, 2 * 301 + 10));
    folder
}

#[test]
fn long_pools_give_the_perplexity_of_llama_cpp() {
    let run = with_long_pools().run(&format!("{LONG_CHUNKS} --precision f32"));
    let error = run.succeeded().perplexity() / PERPLEXITY_WITH_LONG_POOLS - 1.0;
    assert!(error.abs() < 1e-5, "{error}");
}

/// The quantizers want one value for each column of a tensor without a third axis.
#[test]
fn groups_that_are_stored_as_one_matrix_share_an_entry() {
    let mut model = Tiny::new("deepseek4").build();
    let stacked = Folder::with(&model);
    let mut expected = stacked.imatrix(JOB);
    for tensor in &mut model.tensors {
        if let (true, &[width, rank, groups]) =
            (tensor.name.contains("attn_output_a"), &tensor.shape[..])
        {
            tensor.shape = vec![width, rank * groups];
            if let Some(entry) = expected.get_mut(&tensor.name) {
                let mean =
                    |column| entry[column..].iter().step_by(width).sum::<f64>() / groups as f64;
                *entry = (0..width).map(mean).collect();
            }
        }
    }
    let flat = Folder::with(&model);
    assert_same(&flat.imatrix(JOB), &expected);

    // llama.cpp writes a block for each group in either layout.
    flat.write("by-group.gguf", stacked.read("scratch.gguf"));
    assert_same(
        &flat.imatrix("-m model.gguf --in-file by-group.gguf"),
        &expected,
    );
}

#[test]
fn a_prediction_layer_that_only_a_key_counts_does_not_hide_the_last_layer() {
    let mut model = Tiny::new("deepseek4").build();
    let expected = Folder::with(&model).imatrix(JOB);
    model
        .tensors
        .retain(|tensor| !tensor.name.starts_with("blk.2."));
    model.metadata.set("deepseek4.block_count", 2u32);
    assert_same(&Folder::with(&model).imatrix(JOB), &expected);
}

#[test]
fn keys_that_do_not_fit_are_refused() {
    let cases = [
        (
            "attention.compress_ratios",
            Value::from_iter([0u32, 8]),
            "not 0, 4 or 128",
        ),
        (
            "attention.compress_ratios",
            Value::from_iter([0u32]),
            "no usable value",
        ),
        (
            "attention.output_group_count",
            3u32.into(),
            "cannot form 3 groups",
        ),
        ("attention.causal", false.into(), "causal"),
        ("rope.dimension_count", 26u32.into(), "cannot turn 26"),
        ("hyper_connection.count", (1u32 << 20).into(), "hc_attn_fn"),
        (
            "hyper_connection.sinkhorn_iterations",
            5000u32.into(),
            "more than",
        ),
    ];
    check_each(cases, |(key, value, cause)| {
        let mut model = Tiny::new("deepseek4").build();
        model
            .metadata
            .set(format!("deepseek4.{key}"), value.clone());
        Folder::with(&model).refuses(JOB, &[cause]);
    });
}

/// Mixing the streams, or saving one and starting again, leaves their sum as it is.
#[test]
fn a_half_that_adds_nothing_to_the_streams_has_a_lim_of_minus_one() {
    check_each(
        [("deepseek4", "attn_output_b"), ("kimi-k3", "attn_output")],
        |(case, last_product)| {
            let mut model = Tiny::new(case).layers(3).build();
            model.edit(&format!("blk.2.{last_product}.weight"), |weights| {
                weights.fill(0.0)
            });
            model
                .metadata
                .set("deepseek4.hyper_connection.sinkhorn_iterations", 100u32);
            let folder = Folder::with(&model);
            folder.job("--chunks 1 --report report.json");
            let report = Report::read(&folder.path("report.json")).unwrap();
            let is_unchanged = |layer: usize| {
                let lim = report.layers[layer].lim;
                [lim.attention, lim.ffn].map(|score| (score.mean + 1.0).abs() < 1e-5)
            };
            assert_eq!([1, 2].map(is_unchanged), [[false, false], [true, false]]);
        },
    );
}

#[test]
fn evaluate_gives_the_perplexity_of_a_run() {
    check_each(["deepseek4", "kimi-k3"], |case| {
        let folder = Folder::new(case);
        folder.write("other.gguf", Tiny::new(case).seed(2).build().bytes());
        let table = folder
            .run(&format!("evaluate {JOB} other.gguf"))
            .succeeded()
            .stdout;
        assert_eq!(table.lines().count(), 3);
        for (line, file) in table.lines().skip(1).zip(["model.gguf", "other.gguf"]) {
            let mut numbers = line.split_whitespace().filter_map(|word| word.parse().ok());
            assert_eq!(
                numbers.nth(2),
                Some(folder.job(&format!("-m {file} --force")).perplexity())
            );
        }
    });
}
