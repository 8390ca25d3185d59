//! The `evaluate` command.

use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};

use super::console::{self, Console};
use super::flags::{ComputeFlags, TextFlags};
use super::inputs;
use super::progress::{Progress, Unit};
use super::threads;
use crate::engine::{Driver, Memory, Plan};
use crate::gguf::Gguf;
use crate::jobs::EvaluationJob;
use crate::kernels::{Compute, Kernel};
use crate::model::{Model, ModelOptions};
use crate::report;
use crate::text::{Corpus, Text};

/// Compare quantized files with their base: size, perplexity, KL divergence and top-token agreement
#[derive(Debug, clap::Args)]
pub struct EvaluateArgs {
    /// The base model, best in BF16 or F16
    #[arg(short, long, value_name = "BASE")]
    model: PathBuf,
    /// Quantized copies of it
    #[arg(value_name = "QUANT", required = true)]
    quants: Vec<PathBuf>,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    compute: ComputeFlags,
}

pub fn run(args: &EvaluateArgs, out: &mut dyn Write) -> Result<()> {
    let text = inputs::load_text(&args.text)?;
    let kernel = Kernel::select(args.compute.kernel.as_deref())?;
    let (corpus, models) = bind_all(args, &text)?;
    let models: Vec<_> = models.iter().collect();
    let paths: Vec<_> = [&args.model].into_iter().chain(&args.quants).collect();

    let tokens = corpus.chunks.iter().map(Vec::len).sum();
    let options = inputs::plan_options(&args.compute);
    let plan = Plan::new(
        &EvaluationJob::needs(&models, tokens),
        &options,
        Memory::measure(),
    )?;
    let compute = Compute {
        kernel,
        arithmetic: inputs::arithmetic(args.compute.precision),
        workspace: &plan.enforce(models.iter().copied()),
        stop: &AtomicBool::new(false),
    };
    if let Some(note) = threads::note_on_count(&args.compute, &plan) {
        console::note(&note);
    }
    for warning in &corpus.warnings {
        console::warn(warning);
    }

    let console = Console::new(args.compute.quiet);
    let progress = Progress::new(
        console,
        "evaluating",
        Unit::Tokens,
        0.0,
        (tokens * models.len()) as f64,
    );
    let mut job = EvaluationJob::new(&models, &corpus.chunks, &plan);
    let outcome = threads::pool(&plan)?.install(|| {
        Driver {
            plan: &plan,
            compute,
            monitor: &progress,
            checkpoints: None,
        }
        .run(&mut job, &mut None)
    });
    if let Err(halt) = outcome {
        let cause = inputs::describe_halt(&halt, |chunk| {
            format!("chunk {}", corpus.skipped + chunk + 1)
        });
        return Err(cause.context(format!("cannot evaluate {}", paths[job.current].display())));
    }
    progress.finish();

    let rows = (0..models.len()).map(|index| {
        (
            paths[index].as_path(),
            &models[index].gguf,
            &job.results[index],
        )
    });
    Ok(report::write_evaluations(rows, out)?)
}

/// Cuts the text with the base's vocabulary, and binds the base and then its copies.
fn bind_all(args: &EvaluateArgs, text: &Text) -> Result<(Corpus, Vec<Model>)> {
    let gguf = Gguf::open(&args.model)?;
    let tokenizer = inputs::tokenizer_of(&gguf, &args.model)?;
    let mut corpus = inputs::cut_text(
        &tokenizer,
        &gguf,
        text,
        &args.text,
        args.compute.memory_limit,
    )?;
    let mut models = vec![inputs::bind(
        gguf,
        &args.model,
        &mut corpus,
        ModelOptions::default(),
    )?];
    ensure!(
        corpus.chunks.iter().any(|chunk| chunk.len() > 2),
        "no chunk is long enough to score; raise -c"
    );
    for path in &args.quants {
        models.push(inputs::bind_like(&models[0], Gguf::open(path)?, path)?);
    }
    Ok((corpus, models))
}
