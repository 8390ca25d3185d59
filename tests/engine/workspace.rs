//! The memory plan is a true bound on what the workspace hands out, for every tiny model and every job.

use lim_imatrix::engine::{Driver, Needs};
use lim_imatrix::jobs::{
    EvaluationJob, EvaluationRequest, EvaluationState, ModelRun, Request, State,
};
use lim_imatrix::kernels::{Spill, Workspace};
use lim_imatrix::model::{AsStored, Demand, Footprint, Model, Pass, Sequences, Unobserved};
use lim_imatrix::quant::GgmlType;

use crate::harness::check_each;
use crate::support::in_process::{self, bind, request};
use crate::support::random::Random;
use crate::support::tiny::{self, Tiny, VOCABULARY_LEN};

const CONTEXT: usize = 64;
const THREADS: usize = 2;
/// Small matrices are rounded up to whole pages, which the plan covers by a margin outside the workspace.
const SLACK_BYTES: usize = 16 * Workspace::MATRIX_SLACK_BYTES;

fn chunks(count: usize, len: usize) -> Vec<Vec<u32>> {
    let mut random = Random::new(1, "chunks");
    let mut chunk = || {
        (0..len)
            .map(|_| random.below(VOCABULARY_LEN) as u32)
            .collect()
    };
    (0..count).map(|_| chunk()).collect()
}

fn model(case: &str, context: usize) -> Model {
    bind(Tiny::new(case).build().bytes(), context).unwrap()
}

/// Runs with one sequence in a batch, where the rows of the wave take most of the memory, and then with the
/// whole wave in one batch. So an error in one term of the footprint cannot hide behind the other.
fn check(needs: &Needs, run: impl Fn(&mut Driver) + Sync) {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(THREADS)
        .build()
        .unwrap();
    let planned = in_process::plan(needs, THREADS, 4 << 30).unwrap();
    for batch_rows in [needs.context, planned.batch_rows] {
        let mut plan = planned.clone();
        plan.workspace_bytes -= (plan.batch_rows - batch_rows) * needs.footprint.per_batch_row;
        plan.batch_rows = batch_rows;
        let workspace = Workspace::default();
        pool.install(|| run(&mut in_process::driver(&plan, &workspace)));
        let used = workspace.high_water_mark();
        let bound = plan.workspace_bytes;
        assert!(
            used <= bound + SLACK_BYTES,
            "{used} bytes of {bound}, in batches of {batch_rows}"
        );
    }
}

fn check_calibrating(request: Request) {
    check(&request.needs(0), |driver| {
        in_process::calibrate(driver, request, &mut State::new(&request)).unwrap();
    });
}

#[test]
fn calibrating_stays_within_the_plan() {
    check_each(tiny::cases(), |case| {
        let model = model(case, CONTEXT);
        let chunks = chunks(12, CONTEXT);
        let everything = request(&model, &chunks, None);
        check_calibrating(everything);
        check_calibrating(Request {
            input_cosines: false,
            perplexity: false,
            ..everything
        });
    });
}

#[test]
fn a_model_that_takes_the_paths_of_real_ones_stays_within_the_plan() {
    let model = model(tiny::WIDE, tiny::WIDE_CHUNK);
    check_calibrating(request(&model, &chunks(3, tiny::WIDE_CHUNK), None));
}

#[test]
fn probing_stays_within_the_plan() {
    check_each(tiny::cases(), |case| {
        let model = model(case, CONTEXT);
        let chunks = chunks(1, CONTEXT);
        let probes = in_process::probes(&model, &chunks).unwrap();
        let request = Request {
            input_cosines: false,
            ..request(&model, &chunks, Some(&probes))
        };
        check(&request.probe_needs(0), |driver| {
            in_process::probe(driver, request, &mut State::new(&request)).unwrap();
        });
    });
}

#[test]
fn evaluating_stays_within_the_plan() {
    check_each(
        ["llama", "gemma4-per-layer", "qwen35moe", "deepseek4"],
        |case| {
            let base = model(case, CONTEXT);
            let quantized = Tiny::new(case).build().quantized(GgmlType::Q8_0);
            let quantized = bind(quantized.bytes(), CONTEXT).unwrap();
            let mut models = [&base, &quantized, &quantized].map(ModelRun::weights_only);
            models[2].rounds_inputs = true;
            let chunks = chunks(32, CONTEXT);
            let request = EvaluationRequest {
                positions: None,
                runs: &models,
                chunks: &chunks,
                chunks_before: 0,
                skips_bad_chunks: false,
            };
            check(&request.needs(), |driver| {
                let mut state = EvaluationState::new(&request);
                let mut job = EvaluationJob::new(request, driver.plan, &mut state, driver.monitor);
                driver.run(&mut job, &mut None).unwrap();
            });
        },
    );
}

/// In a tiny model the head's tile of logits is larger than any layer's buffers, and hides errors in those. So
/// each layer is also held to its own footprint, on enough rows that the threads' share is small. With the wave in files,
/// none of its rows may take memory.
#[test]
fn each_layer_stays_within_its_own_footprint() {
    let sequences = Sequences::new(chunks(64, CONTEXT));
    let rows = sequences.rows();
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    check_each(tiny::cases(), |case| {
        let model = model(case, CONTEXT);
        for (batch_rows, spills) in [(CONTEXT, false), (rows, false), (CONTEXT, true)] {
            let run = |workspace: &Workspace, work: &mut (dyn FnMut(&mut Pass) + Send)| {
                let compute = in_process::compute(workspace);
                let sequences = &sequences;
                pool.install(|| {
                    work(&mut Pass {
                        compute,
                        batch_rows,
                        sequences,
                        observer: &mut Unobserved,
                        viewpoint: &AsStored,
                    })
                });
            };
            let mut stream = None;
            run(&Workspace::default(), &mut |pass| {
                stream = Some(model.embed(pass).unwrap())
            });
            let mut stream = stream.unwrap();
            for layer in &model.layers {
                let mut workspace = Workspace::default();
                if spills {
                    workspace.spill_to(Spill::new(std::env::temp_dir(), 1), 0);
                }
                run(&workspace, &mut |pass| {
                    drop(layer.run(pass, &mut stream, Demand::Result).unwrap())
                });
                let used = workspace.high_water_mark();
                let Footprint {
                    per_wave_row,
                    per_batch_row,
                    per_thread,
                } = layer.footprint(CONTEXT);
                let for_wave = if spills { 0 } else { rows * per_wave_row };
                let bound = for_wave + batch_rows * per_batch_row + per_thread.buffer;
                assert!(
                    used <= bound + SLACK_BYTES,
                    "{used} bytes of {bound}, in batches of {batch_rows}"
                );
            }
        }
    });
}
