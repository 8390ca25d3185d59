//! Runs jobs through the library, for tests that look at what the binary does not show.

use std::sync::atomic::AtomicBool;

use anyhow::Result;
use lim_imatrix::engine::{Driver, Memory, Monitor, Needs, Plan, PlanOptions};
use lim_imatrix::gguf::Gguf;
use lim_imatrix::jobs::{
    CalibrationJob, Listener, ProbeJob, ProbeSet, Request, Setback, Shard, State,
};
use lim_imatrix::kernels::{Arithmetic, Compute, Kernel, Workspace};
use lim_imatrix::model::{Halt, Model, ModelOptions};
use lim_imatrix::stats::Totals;
use lim_imatrix::text::Corpus;

pub struct Silent;

impl Monitor for Silent {
    fn advance(&self, _: f64) {}
    fn expect(&self, _: f64) {}
    fn warn(&self, _: &str) {}
}

impl Listener for Silent {
    fn wave_done(&mut self, _: &Totals) {}
    fn setback(&self, _: Setback) {}
}

pub fn options(context: usize) -> ModelOptions {
    ModelOptions {
        context,
        runs_prediction_layers: true,
        ..ModelOptions::default()
    }
}

pub fn bind(bytes: Vec<u8>, context: usize) -> Result<Model> {
    Model::bind(Gguf::from_bytes(bytes)?, &options(context))
}

/// Asks for every score.
pub fn request<'a>(
    model: &'a Model,
    chunks: &'a [Vec<u32>],
    probes: Option<&'a ProbeSet>,
) -> Request<'a> {
    Request {
        model,
        chunks,
        signed_sums: true,
        perplexity: true,
        similarity: true,
        input_cosines: true,
        probes,
        skips_bad_chunks: true,
    }
}

/// Plans for a process that starts empty, on a machine with `available` bytes.
pub fn plan(needs: &Needs, threads: usize, available: usize) -> Result<Plan> {
    let memory = Memory {
        available,
        resident: 0,
        peak_resident: 0,
    };
    Plan::new(
        needs,
        &PlanOptions {
            threads,
            ..PlanOptions::default()
        },
        memory,
    )
}

pub fn compute(workspace: &Workspace) -> Compute<'_> {
    static NEVER: AtomicBool = AtomicBool::new(false);
    Compute {
        kernel: Kernel::available()[0],
        arithmetic: Arithmetic::I16,
        workspace,
        stop: &NEVER,
    }
}

pub fn driver<'a>(plan: &'a Plan, workspace: &'a Workspace) -> Driver<'a> {
    Driver {
        plan,
        compute: compute(workspace),
        monitor: &Silent,
        checkpoints: None,
    }
}

/// Runs the chunks that are left.
pub fn calibrate(driver: &mut Driver, request: Request, state: &mut State) -> Result<(), Halt> {
    let mut listener = Silent;
    let mut job = CalibrationJob::new(request, driver.plan, &mut state.findings, &mut listener);
    driver.run(&mut job, &mut state.chunk_wave)
}

/// Runs the probes that are left.
pub fn probe(driver: &mut Driver, request: Request, state: &mut State) -> Result<(), Halt> {
    let set = request.probes.expect("the request has probes");
    let mut job = ProbeJob::new(request, set, driver.plan, &mut state.findings, &|_| {});
    driver.run(&mut job, &mut state.probe_wave)
}

pub fn probes(model: &Model, chunks: &[Vec<u32>]) -> Result<ProbeSet> {
    let corpus = Corpus {
        chunks: chunks.to_vec(),
        ..Corpus::default()
    };
    ProbeSet::new(model, &Shard::new(corpus, 1, 1)?, 1.0)
}
