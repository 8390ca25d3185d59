//! Times whole runs of lim-imatrix and of other programs with the same command line.
//!
//! `cargo bench --bench side_by_side -- -f calib.txt --peer PATH/llama-imatrix --case model.gguf:16`

#[path = "../micro/bare_loop.rs"]
mod bare_loop;
mod turns;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use lim_imatrix::kernels::{Arithmetic, Kernel};

const CONTEXT: usize = 512;

#[derive(Parser)]
struct Args {
    /// The calibration text
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Another build of lim-imatrix
    #[arg(long)]
    earlier: Vec<PathBuf>,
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

/// One program, and what its runs of one case gave.
struct Contender<'a> {
    program: &'a Path,
    has_similarity: bool,
    seconds: Vec<f64>,
    perplexity: String,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let Some(text) = args.file.as_ref().filter(|_| !args.case.is_empty()) else {
        eprintln!("skipped the side-by-side benchmark: it needs -f and --case");
        return Ok(());
    };
    for case in &args.case {
        let (model, chunks) = case.rsplit_once(':').context("a case is MODEL:CHUNKS")?;
        let chunks = chunks.parse().context("a case is MODEL:CHUNKS")?;
        run_case(&args, text, model, chunks)?;
    }
    Ok(())
}

/// Our own program comes first.
fn contenders(args: &Args) -> Vec<Contender<'_>> {
    let mut programs = vec![(Path::new(env!("CARGO_BIN_EXE_lim-imatrix")), true)];
    programs.extend(args.earlier.iter().map(|build| (build.as_path(), true)));
    programs.extend(args.peer.iter().map(|peer| (peer.as_path(), false)));
    programs.extend(args.ik_peer.iter().map(|peer| (peer.as_path(), true)));
    programs
        .into_iter()
        .map(|(program, has_similarity)| Contender {
            program,
            has_similarity,
            seconds: vec![],
            perplexity: String::new(),
        })
        .collect()
}

fn run_case(args: &Args, text: &Path, model: &str, chunks: usize) -> Result<()> {
    // The model is read once, so that the first program does not pay for filling the page cache.
    let mut file = std::fs::File::open(model).with_context(|| model.to_owned())?;
    std::io::copy(&mut file, &mut std::io::sink())?;

    let folder = tempfile::tempdir()?;
    let mut contenders = contenders(args);
    let mut limits = vec![];
    for _ in 0..args.rounds {
        limits.push(bare_loop_rate(args.threads)?);
        let mut commands = vec![];
        for (index, contender) in contenders.iter().enumerate() {
            let mut command = Command::new(contender.program);
            command.args(["-m", model, "--chunks", &chunks.to_string()]);
            command.args(["-c", &CONTEXT.to_string()]);
            command.args(["-t", &args.threads.to_string()]);
            if contender.has_similarity {
                command.arg("--layer-similarity");
            }
            command.arg("-f").arg(text);
            command
                .arg("-o")
                .arg(folder.path().join(format!("{index}.dat")));
            commands.push(command);
        }
        for (contender, run) in contenders.iter_mut().zip(turns::time_in_turns(commands)?) {
            contender.seconds.push(run.seconds);
            contender.perplexity = perplexity_in(&run.output)?;
        }
        limits.push(bare_loop_rate(args.threads)?);
    }
    println!("{model}, {chunks} chunks");
    print_results(&contenders, &limits, chunks * CONTEXT);
    Ok(())
}

fn print_results(contenders: &[Contender], limits: &[f64], tokens: usize) {
    println!(
        "{:8.1} GOP/s in the bare loop, the mean of {limits:.0?} around the runs",
        mean(limits)
    );
    for contender in contenders {
        let Contender {
            seconds,
            perplexity,
            ..
        } = contender;
        let rate = tokens as f64 / mean(seconds);
        let ratio = mean(seconds) / mean(&contenders[0].seconds);
        println!(
            "{rate:8.1} tokens/s {ratio:6.2}x our time  PPL {perplexity:<9} {seconds:.1?} s  {}",
            contender.program.display()
        );
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Measures the bare loop in GOP/s, with all threads running it at once.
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
    let operations = 2 * threads * ROUNDS * bare_loop::multiply_adds(kernel, Arithmetic::I16);
    Ok(operations as f64 / 1e9 / start.elapsed().as_secs_f64())
}

/// The final perplexity shows that the programs did the same work.
fn perplexity_in(output: &str) -> Result<String> {
    let (_, rest) = output
        .split_once("PPL = ")
        .context("a program printed no perplexity")?;
    Ok(rest.split(' ').next().unwrap_or_default().to_owned())
}
