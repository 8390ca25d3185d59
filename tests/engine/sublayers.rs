//! Layers with one half, or with parallel halves, compute what their descriptions say.

use anyhow::Result;
use lim_imatrix::gguf::Gguf;
use lim_imatrix::jobs::State;
use lim_imatrix::kernels::Workspace;
use lim_imatrix::model::spec::{LayerSpec, Reads};
use lim_imatrix::model::{
    Architecture, AsStored, Demand, Model, ModelFile, Pass, Sequences, Unobserved, architectures,
};
use lim_imatrix::stats::{Estimate, Totals, layer_scores};

use crate::support::in_process;
use crate::support::tiny::{self, Tiny};

type Describe = fn(&ModelFile, usize) -> Result<LayerSpec>;

const TOKENS: [u32; 8] = [1, 40, 77, 12, 200, 40, 99, 5];

fn llama(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let llama = architectures().find(|known| known.name == "llama").unwrap();
    (llama.layer)(file, layer)
}

fn attention_alone(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut spec = llama(file, layer)?;
    spec.sublayers.remove(1);
    Ok(spec)
}

fn ffn_alone(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut spec = llama(file, layer)?;
    spec.sublayers.remove(0);
    Ok(spec)
}

fn side_by_side(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut spec = llama(file, layer)?;
    spec.sublayers[1].reads = Reads::LayerStart;
    Ok(spec)
}

fn bind(file: &tiny::Model, describe: Describe) -> Model {
    let gguf = Gguf::from_bytes(file.bytes()).unwrap();
    Model::bind_as(
        &Architecture::new("llama", describe),
        gguf,
        &in_process::options(TOKENS.len()),
    )
    .unwrap()
}

const ATTENTION: &[&str] = &[".attn_", "rope_freqs"];
const FFN: &[&str] = &[".ffn_"];

/// Leaves out the tensors with any of these parts in their names.
fn without(parts: &[&str]) -> tiny::Model {
    let mut file = Tiny::new("llama").build();
    file.tensors
        .retain(|tensor| !parts.iter().any(|part| tensor.name.contains(part)));
    file
}

fn totals(model: &Model) -> Totals {
    let chunks = [TOKENS.to_vec()];
    let request = in_process::request(model, &chunks, None);
    let plan = in_process::plan(&request.needs(0), 1, 1 << 30).unwrap();
    let mut state = State::new(&request);
    in_process::calibrate(
        &mut in_process::driver(&plan, &Workspace::default()),
        request,
        &mut state,
    )
    .unwrap();
    state.findings.totals
}

/// Gives what the first layer adds to the stream.
fn first_change(model: &Model) -> Vec<f32> {
    let workspace = Workspace::default();
    let mut pass = Pass {
        compute: in_process::compute(&workspace),
        batch_rows: TOKENS.len(),
        sequences: &Sequences::new([TOKENS]),
        observer: &mut Unobserved,
        viewpoint: &AsStored,
    };
    let mut stream = model.embed(&pass).unwrap();
    let after = model.layers[0]
        .run(&mut pass, &mut stream, Demand::Result)
        .unwrap()
        .unwrap();
    let pairs =
        (0..TOKENS.len()).flat_map(|row| after.row(row).iter().zip(stream.residual.row(row)));
    pairs.map(|(after, before)| after - before).collect()
}

#[test]
fn a_layer_with_one_half_is_a_whole_one_whose_other_half_adds_nothing() {
    let cases: [(Describe, _, _); 2] = [
        (attention_alone, FFN, ".ffn_down."),
        (ffn_alone, ATTENTION, ".attn_output."),
    ];
    for (describe, left_out, last_product) in cases {
        let mut silenced = Tiny::new("llama").build();
        for tensor in &mut silenced.tensors {
            if tensor.name.contains(last_product) {
                tensor.bytes.to_mut().fill(0);
            }
        }
        let whole = bind(&silenced, llama);
        let half = bind(&without(left_out), describe);
        let expected = totals(&whole);
        let found = totals(&half);
        assert!(found.loss.estimate().is_some());
        assert_eq!(found.loss, expected.loss);
        assert_eq!(2 * found.squares.len(), expected.squares.len());
        assert!(
            found
                .squares
                .iter()
                .all(|squares| expected.squares.contains(squares))
        );
        // The half that is left out has no score.
        let mut lim = layer_scores(&whole, &expected, None)[1].lim;
        if left_out == FFN {
            lim.ffn = Estimate::default();
        } else {
            lim.attention = Estimate::default();
        }
        assert_eq!(layer_scores(&half, &found, None)[1].lim, lim);
    }
}

#[test]
fn parallel_halves_score_as_each_would_alone() {
    // With one layer, every model has the same start and the same norm after it.
    let scores = |left_out: &[&str], describe: Describe| {
        let mut file = without(&[left_out, &["blk.1."]].concat());
        file.metadata.set("llama.block_count", 1u32);
        let model = bind(&file, describe);
        let scores = layer_scores(&model, &totals(&model), None).remove(0);
        [scores.similarity, scores.lim]
    };
    let attention = scores(FFN, attention_alone);
    let ffn = scores(ATTENTION, ffn_alone);
    for (index, both) in scores(&[], side_by_side).iter().enumerate() {
        assert!((both.attention.mean - attention[index].attention.mean).abs() < 1e-5);
        assert!((both.ffn.mean - ffn[index].ffn.mean).abs() < 1e-5);
    }
}

#[test]
fn parallel_halves_add_what_each_would_add_alone() {
    let attention = first_change(&bind(&without(FFN), attention_alone));
    let ffn = first_change(&bind(&without(ATTENTION), ffn_alone));
    let largest_error = |describe: Describe| {
        let both = first_change(&bind(&Tiny::new("llama").build(), describe));
        let errors =
            (0..both.len()).map(|index| (both[index] - attention[index] - ffn[index]).abs());
        errors.fold(0.0, f32::max)
    };
    assert!(largest_error(side_by_side) < 1e-5);
    assert!(largest_error(llama) > 1e-2);
}
