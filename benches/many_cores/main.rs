//! Simulates one wave of calibration on many cores, without the limits of memory bandwidth.
//!
//! `cargo bench --bench many_cores -- model.gguf --threads 2,16,64,128,192`
//!
//! Efficiency is the share of the cores' time in which they work. Where this machine has enough
//! cores, the wave also runs on them, as a check of the simulation.

mod recording;
mod replay;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use lim_imatrix::engine::{Driver, Memory, Monitor, Plan, PlanOptions};
use lim_imatrix::gguf::Gguf;
use lim_imatrix::jobs::{Balances, CalibrationJob, Listener, Request, Setback, State};
use lim_imatrix::kernels::{Arithmetic, Compute, Kernel, Workspace};
use lim_imatrix::model::{Model, ModelOptions};
use lim_imatrix::stats::Totals;
use xxhash_rust::xxh3::xxh3_64;

use crate::recording::{Recording, record};
use crate::replay::{Machine, Step};

const CONTEXT: usize = 512;
const JOB_CHUNKS: usize = 213;
/// The plan is made for a server that can hold any model.
const SERVER: Memory = Memory {
    available: 1 << 40,
    resident: 0,
    peak_resident: 0,
};
/// A second replay charges this for waking a core, so that short loops do not come for free.
const WAKE_UP_SECONDS: f64 = 20e-6;

#[derive(Parser)]
struct Args {
    model: Option<PathBuf>,
    #[arg(short, long, value_delimiter = ',', default_value = "2,16,64,128,192")]
    threads: Vec<usize>,
    /// List this many of the places where cores wait longest
    #[arg(long, default_value_t = 0)]
    places: usize,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

struct Silent;

impl Monitor for Silent {
    fn advance(&self, _: f64) {}
    fn expect(&self, _: f64) {}
    fn warn(&self, _: &str) {}
}

impl Listener for Silent {
    fn wave_done(&mut self, _: &Totals) {}
    fn setback(&self, _: Setback) {}
}

fn main() -> Result<()> {
    let args = Args::parse();
    let Some(path) = &args.model else {
        eprintln!("skipped the simulation of many cores: it needs a model");
        return Ok(());
    };
    let mut file = std::fs::File::open(path).with_context(|| path.display().to_string())?;
    // This fills the page cache.
    std::io::copy(&mut file, &mut std::io::sink())?;
    let options = ModelOptions {
        context: CONTEXT,
        ..ModelOptions::default()
    };
    let model = Model::bind(Gguf::open(path)?, &options)?;
    let token = |index: usize| (xxh3_64(&index.to_le_bytes()) % model.vocabulary() as u64) as u32;
    let tokens: Vec<_> = (0..JOB_CHUNKS * CONTEXT).map(token).collect();
    let chunks: Vec<_> = tokens.chunks(CONTEXT).map(<[u32]>::to_vec).collect();
    let request = Request {
        model: &model,
        chunks: &chunks,
        signed_sums: false,
        perplexity: true,
        similarity: true,
        input_cosines: false,
        probes: None,
        skips_bad_chunks: false,
    };
    for &threads in &args.threads {
        simulate(request, threads, args.places)?;
    }
    Ok(())
}

fn simulate(job: Request, threads: usize, places: usize) -> Result<()> {
    let options = PlanOptions {
        threads,
        ..PlanOptions::default()
    };
    let kernel = Kernel::select(None)?;
    let mut needs = job.needs(0);
    if takes_8_bits(job.model, kernel) {
        Balances::add_needs(job.model, &mut needs);
    }
    let plan = Plan::new(&needs, &options, SERVER)?;
    let wave = Request {
        chunks: &job.chunks[..plan.wave_rows / CONTEXT],
        ..job
    };
    plan.limit_pages(&[job.model]);
    let workspace = plan.workspace();
    let recording = record(threads, || run(wave, &plan, kernel, &workspace));
    let machine = |wake_up_seconds| Machine {
        cores: threads,
        wake_up_seconds,
    };
    let seconds = machine(0.0).seconds_for(&recording.steps);
    let cpu_seconds: f64 = recording.steps.iter().map(Step::cpu_seconds).sum();
    let efficiency = |seconds: f64| 100.0 * cpu_seconds / threads as f64 / seconds;
    println!(
        "{threads:4} threads: {:.1}% efficient, {:.1}% with wake-ups; {} chunks, {:.2} ms of CPU per token, \
         {:.0} multiply-adds per byte",
        efficiency(seconds),
        efficiency(machine(WAKE_UP_SECONDS).seconds_for(&recording.steps)),
        wave.chunks.len(),
        1e3 * cpu_seconds / (wave.chunks.len() * CONTEXT) as f64,
        recording.multiply_adds as f64 / recording.bytes as f64,
    );
    for (place, idle) in idle_places(&recording, machine(0.0)).iter().take(places) {
        println!("{:18.1}% {place}", 100.0 * idle / seconds);
    }
    if threads <= std::thread::available_parallelism()?.get() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
        let start = Instant::now();
        pool.build()?
            .install(|| run(wave, &plan, kernel, &workspace));
        let real = start.elapsed().as_secs_f64();
        println!(
            "{:14}{seconds:.2} s simulated, {real:.2} s on real cores",
            ""
        );
    }
    Ok(())
}

/// As `--precision auto` does.
fn takes_8_bits(model: &Model, kernel: Kernel) -> bool {
    kernel.gains_from_8_bits() && Balances::suit(model)
}

fn run(request: Request, plan: &Plan, kernel: Kernel, workspace: &Workspace) {
    let balances = takes_8_bits(request.model, kernel).then(|| Balances::new(request.model));
    let mut driver = Driver {
        plan,
        compute: Compute {
            kernel,
            arithmetic: balances
                .as_ref()
                .map_or(Arithmetic::I16, |_| Arithmetic::I8),
            workspace,
            stop: &AtomicBool::new(false),
        },
        monitor: &Silent,
        checkpoints: None,
    };
    let mut state = State::new(&request);
    let mut listener = Silent;
    let mut job =
        CalibrationJob::new(request, plan, &mut state.findings, &mut listener).balanced(balances);
    driver.run(&mut job, &mut None).expect("the model runs");
}

/// Lists the outermost loops and the stretches before them, with the mean core's idle seconds there.
fn idle_places(recording: &Recording, machine: Machine) -> Vec<(String, f64)> {
    let mut by_place = BTreeMap::<String, f64>::new();
    let mut loops = 0;
    for step in &recording.steps {
        let name = match (step, recording.places.get(loops)) {
            (_, None) => "serial, at the end".into(),
            (Step::Work(_), Some(place)) => format!("serial, before {place}"),
            (Step::Loop(each), Some(place)) => {
                loops += 1;
                format!("{place}, {} tasks", each.tasks.len())
            }
        };
        let seconds = machine.seconds_for(std::slice::from_ref(step));
        *by_place.entry(name).or_default() += seconds - step.cpu_seconds() / machine.cores as f64;
    }
    let mut places: Vec<_> = by_place.into_iter().collect();
    places.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    places
}
