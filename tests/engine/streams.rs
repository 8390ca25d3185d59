//! The parts of several residual streams that no architecture's stored result shows.

use anyhow::Result;
use lim_imatrix::gguf::Gguf;
use lim_imatrix::jobs::State;
use lim_imatrix::kernels::Workspace;
use lim_imatrix::model::spec::{EndsSpec, StreamsEnd};
use lim_imatrix::model::{Architecture, Model, ModelFile, architectures};

use crate::support::in_process;
use crate::support::tiny::{self, Tiny};

const TOKENS: [u32; 8] = [1, 40, 77, 12, 200, 40, 99, 5];

fn deepseek4() -> Architecture {
    *architectures()
        .find(|known| known.name == "deepseek4")
        .unwrap()
}

fn ending_in_the_mean(file: &ModelFile) -> Result<EndsSpec> {
    let mut ends = (deepseek4().ends)(file)?;
    ends.streams.as_mut().unwrap().end = StreamsEnd::Mean;
    Ok(ends)
}

fn loss(architecture: Architecture, file: &tiny::Model) -> f64 {
    let gguf = Gguf::from_bytes(file.bytes()).unwrap();
    let model = Model::bind_as(&architecture, gguf, &in_process::options(TOKENS.len())).unwrap();
    let chunks = [TOKENS.to_vec()];
    let request = in_process::request(&model, &chunks, None);
    let plan = in_process::plan(&request.needs(0), 1, 1 << 30).unwrap();
    let mut state = State::new(&request);
    let workspace = Workspace::default();
    in_process::calibrate(
        &mut in_process::driver(&plan, &workspace),
        request,
        &mut state,
    )
    .unwrap();
    state.findings.totals.loss.estimate().unwrap().mean
}

#[test]
fn the_mean_of_four_streams_is_the_blend_that_takes_a_quarter_of_each() {
    let mut file = Tiny::new("deepseek4").build();
    let blended = loss(deepseek4(), &file);

    let epsilon = 0.03_f32;
    let sigmoid = 0.25 - epsilon;
    file.edit("output_hc_scale.weight", |scale| scale.fill(0.0));
    file.edit("output_hc_base.weight", |bases| {
        bases.fill((sigmoid / (1.0 - sigmoid)).ln())
    });
    let quartered = loss(deepseek4(), &file);

    file.tensors
        .retain(|tensor| !tensor.name.starts_with("output_hc"));
    let mean = loss(deepseek4().with_ends(ending_in_the_mean), &file);
    assert!((mean - quartered).abs() < 1e-4 && (mean - blended).abs() > 1e-2);
}
