//! Times whole runs of lim-imatrix and of other programs with the same command line, in turn.
//!
//! `cargo bench --bench side_by_side -- -f calib.txt --peer PATH/llama-imatrix --case model.gguf:16`

#[path = "micro/bare_loop.rs"]
mod bare_loop;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lim_imatrix::kernels::{Arithmetic, Kernel};

const CONTEXT: usize = 512;

#[derive(Parser)]
struct Args {
    /// The calibration text
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// llama.cpp's llama-imatrix
    #[arg(long)]
    peer: Vec<PathBuf>,
    /// ik_llama.cpp's llama-imatrix, which also gets --layer-similarity
    #[arg(long)]
    ik_peer: Vec<PathBuf>,
    /// A model and how many chunks to run
    #[arg(long, value_name = "MODEL:CHUNKS")]
    case: Vec<String>,
    #[arg(short, long, default_value_t = 2)]
    threads: usize,
    /// How often each program runs; its mean time counts
    #[arg(long, default_value_t = 1)]
    rounds: usize,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let Some(text) = args.file.as_ref().filter(|_| !args.case.is_empty()) else {
        eprintln!("skipped the side-by-side benchmark: it needs -f and --case");
        return Ok(());
    };
    let mut programs = vec![(Path::new(env!("CARGO_BIN_EXE_lim-imatrix")), true)];
    programs.extend(args.peer.iter().map(|peer| (peer.as_path(), false)));
    programs.extend(args.ik_peer.iter().map(|peer| (peer.as_path(), true)));
    let folder = tempfile::tempdir()?;
    for case in &args.case {
        let (model, chunks) = case.rsplit_once(':').context("a case is MODEL:CHUNKS")?;
        let tokens = chunks.parse::<usize>().context("a case is MODEL:CHUNKS")? * CONTEXT;
        // So that the first program does not pay for filling the page cache.
        std::io::copy(
            &mut std::fs::File::open(model).with_context(|| model.to_owned())?,
            &mut std::io::sink(),
        )?;
        let mut runs = vec![(vec![], String::new()); programs.len()];
        let mut limits = vec![];
        for _ in 0..args.rounds {
            limits.push(bare_loop_rate(args.threads)?);
            for (index, (&(program, has_similarity), runs)) in
                programs.iter().zip(&mut runs).enumerate()
            {
                let mut command = Command::new(program);
                command.args(["-m", model, "--chunks", chunks, "-c", &CONTEXT.to_string()]);
                command
                    .args(["-t", &args.threads.to_string()])
                    .args(has_similarity.then_some("--layer-similarity"));
                let (seconds, perplexity) = time(
                    command
                        .arg("-f")
                        .arg(text)
                        .arg("-o")
                        .arg(folder.path().join("out.dat")),
                )?;
                runs.0.push(seconds);
                runs.1 = perplexity;
                if index == 0 {
                    limits.push(bare_loop_rate(args.threads)?);
                }
            }
        }
        println!("{model}, {chunks} chunks");
        println!(
            "{:8.1} GOP/s in the bare loop, the mean of {limits:.0?} around our runs",
            mean(&limits)
        );
        for ((program, _), (seconds, perplexity)) in programs.iter().zip(&runs) {
            let (rate, ratio) = (
                tokens as f64 / mean(seconds),
                mean(seconds) / mean(&runs[0].0),
            );
            println!(
                "{rate:8.1} tokens/s {ratio:6.2}x our time  PPL {perplexity:<9} {seconds:.1?} s  {}",
                program.display()
            );
        }
    }
    Ok(())
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// In GOP/s, with all threads at once.
fn bare_loop_rate(threads: usize) -> Result<f64> {
    const ROUNDS: usize = 40;
    let kernel = Kernel::select(None)?;
    let loops: Vec<_> = (0..threads)
        .map(|_| bare_loop::prepare(kernel, Arithmetic::I16))
        .collect();
    let start = Instant::now();
    std::thread::scope(|scope| {
        for mut run in loops {
            scope.spawn(move || (0..ROUNDS).for_each(|_| run()));
        }
    });
    let operations = 2 * threads * ROUNDS * bare_loop::multiply_adds(Arithmetic::I16);
    Ok(operations as f64 / 1e9 / start.elapsed().as_secs_f64())
}

/// Seconds and the final perplexity, which shows that the programs did the same work.
fn time(command: &mut Command) -> Result<(f64, String)> {
    let start = Instant::now();
    let output = command
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(
        output.status.success(),
        "{command:?} ended with {}",
        output.status
    );
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let perplexity = said
        .split("PPL = ")
        .nth(1)
        .and_then(|rest| rest.split(' ').next());
    Ok((
        seconds,
        perplexity.context("it printed no perplexity")?.to_owned(),
    ))
}
