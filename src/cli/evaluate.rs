//! The `evaluate` command.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};

use super::console::{self, Console};
use super::flags::{ComputeFlags, TextFlags};
use super::outputs::{Claims, FileKind};
use super::program::NAME_AND_VERSION;
use super::progress::{Progress, Unit};
use super::{inputs, overview, threads};
use crate::atomic;
use crate::engine::{Driver, Memory, Plan};
use crate::gguf::Gguf;
use crate::jobs::{Contestant, EvaluationJob};
use crate::kernels::{Compute, Kernel};
use crate::model::{Model, ModelOptions};
use crate::report::{self, EvaluatedFile, EvaluationReport};
use crate::stats::Evaluation;
use crate::text::{CalibrationData, Corpus};

/// Compare quantized files with their base: size, perplexity, KL divergence and top-token agreement
#[derive(Debug, clap::Args)]
pub struct EvaluateArgs {
    /// The base model, best in BF16 or F16
    #[arg(short, long, value_name = "BASE")]
    model: PathBuf,
    /// Quantized copies of it
    #[arg(value_name = "QUANT", required = true)]
    quants: Vec<PathBuf>,
    /// Print all figures as a table for a model card
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Print all figures as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with all figures, and divergence against size
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Skip the second run of each file, which rounds activations as llama.cpp does
    #[arg(long)]
    weights_only: bool,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    compute: ComputeFlags,
}

pub fn run(args: &EvaluateArgs, out: &mut dyn Write) -> Result<()> {
    let data = inputs::load_data(&args.text.data)?;
    let kernel = Kernel::select(args.compute.kernel.as_deref())?;
    let (corpus, models) = bind_all(args, &data)?;
    if let Some(path) = &args.html {
        let mut claims = Claims::default();
        claims.protect(&data.paths, "the text");
        claims.add_output(path, FileKind::Page)?;
    }
    let results = evaluate(args, kernel, &corpus, &models)?;

    let report = assemble(args, &corpus, &models, &results);
    if args.json {
        report.write_json(out)?;
    } else if args.markdown {
        report.write_markdown(out)?;
    } else {
        report.write_table(out)?;
    }
    out.flush()?;
    for note in report.notes_on_order() {
        console::note(&note);
    }
    match &args.html {
        Some(path) => atomic::replace(path, |out| report::write_evaluation_html(&report, out)),
        None => Ok(()),
    }
}

/// Cuts the text with the base's vocabulary, and binds the base and then its copies.
fn bind_all(args: &EvaluateArgs, data: &CalibrationData) -> Result<(Corpus, Vec<Model>)> {
    let gguf = Gguf::open(&args.model)?;
    let tokenizer = inputs::tokenizer_of(&gguf, &args.model)?;
    let limit = args.compute.memory_limit;
    let mut corpus = inputs::cut_text(&tokenizer, &gguf, data, &args.text, limit)?;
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

/// Plans a run of each model, and if it can, then another of each quantized one with 8-bit activations.
fn plan<'a>(
    args: &EvaluateArgs,
    models: &'a [Model],
    tokens: usize,
) -> Result<(Plan, Vec<Contestant<'a>>)> {
    let options = inputs::plan_options(&args.compute);
    let plan_for = |all: &[Contestant]| {
        Plan::new(
            &EvaluationJob::needs(all, tokens),
            &options,
            Memory::measure(),
        )
    };
    let mut contestants: Vec<_> = models.iter().map(Contestant::weights_only).collect();
    let least = plan_for(&contestants)?;
    if args.weights_only {
        return Ok((least, contestants));
    }
    contestants.extend(models[1..].iter().map(|model| Contestant {
        model,
        rounds_inputs: true,
    }));
    match plan_for(&contestants) {
        Ok(plan) => Ok((plan, contestants)),
        Err(error) => {
            console::note(&format!(
                "there are no figures with 8-bit activations: {error:#}"
            ));
            contestants.truncate(models.len());
            Ok((least, contestants))
        }
    }
}

/// Gives a result for each contestant of the [`plan`].
fn evaluate(
    args: &EvaluateArgs,
    kernel: Kernel,
    corpus: &Corpus,
    models: &[Model],
) -> Result<Vec<Evaluation>> {
    let tokens = corpus.chunks.iter().map(Vec::len).sum();
    let (plan, contestants) = plan(args, models, tokens)?;
    let compute = Compute {
        kernel,
        arithmetic: inputs::arithmetic(args.compute.precision),
        workspace: &plan.enforce(models),
        stop: &AtomicBool::new(false),
    };
    if let Some(note) = threads::note_on_count(&args.compute, &plan) {
        console::note(&note);
    }
    let console = Console::new(args.compute.quiet);
    for line in overview::describe_datasets(corpus) {
        console.say(&line);
    }
    for warning in &corpus.warnings {
        console::warn(warning);
    }

    let work = (tokens * contestants.len()) as f64;
    let progress = Progress::new(console, "evaluating", Unit::Tokens, 0.0, work);
    let mut job = EvaluationJob::new(&contestants, &corpus.chunks, &plan);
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
        let culprit = contestants[job.current].model.gguf.path();
        return Err(cause.context(format!("cannot evaluate {}", culprit.display())));
    }
    progress.finish();
    Ok(job.results)
}

fn assemble(
    args: &EvaluateArgs,
    corpus: &Corpus,
    models: &[Model],
    results: &[Evaluation],
) -> EvaluationReport {
    let (exact, rounded) = results.split_at(models.len());
    let paths: Vec<_> = [&args.model].into_iter().chain(&args.quants).collect();
    let mut files = vec![];
    for (index, &path) in paths.iter().enumerate() {
        let name = distinct_name(path, &paths);
        let rounded = index.checked_sub(1).and_then(|quant| rounded.get(quant));
        files.push(EvaluatedFile::new(
            path.clone(),
            name,
            &models[index].gguf,
            &exact[index],
            rounded,
        ));
    }
    EvaluationReport {
        generator: NAME_AND_VERSION.into(),
        texts: corpus.names_in(0..corpus.chunks.len()),
        chunk_size: corpus.chunk_size,
        chunks: corpus.chunks.len(),
        scored_tokens: results[0].scored_tokens(),
        files,
    }
}

/// Names a file with few of its folders, which may be private. The files of one folder get the same ones.
fn distinct_name(path: &Path, all: &[&PathBuf]) -> String {
    let neighbours = all.iter().filter(|other| other.parent() == path.parent());
    let parts = neighbours.map(|other| distinct_parts(other, all)).max();
    last_parts(path, parts.unwrap_or(1))
        .to_string_lossy()
        .into_owned()
}

/// Counts the parts in the shortest end of a path that none of the others has.
fn distinct_parts(path: &Path, all: &[&PathBuf]) -> usize {
    let whole = path.components().count();
    let is_distinct = |&count: &usize| {
        let end = last_parts(path, count);
        all.iter()
            .all(|other| *other == path || !other.ends_with(&end))
    };
    (1..whole).find(is_distinct).unwrap_or(whole)
}

fn last_parts(path: &Path, count: usize) -> PathBuf {
    let skipped = path.components().count().saturating_sub(count);
    path.components().skip(skipped).collect()
}
