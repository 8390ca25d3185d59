//! The `evaluate` command.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};

use super::console::{self, Console};
use super::flags::{ComputeFlags, TextFlags};
use super::outputs::{FileKind, ReplaceFlags};
use super::program::NAME_AND_VERSION;
use super::progress::{Progress, Unit};
use super::{inputs, overview, threads};
use crate::atomic::{self, Claims};
use crate::engine::{Driver, Memory, Plan};
use crate::gguf::Gguf;
use crate::imatrix::model_fingerprint;
use crate::jobs::{
    Contestant, EvaluationJob, TensorPair, bind_like, check_made_from, open_each_once,
};
use crate::kernels::{Compute, Kernel};
use crate::model::{Halt, Model, ModelOptions};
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
    #[command(flatten)]
    replace: ReplaceFlags,
    /// Skip the second run of each file, which rounds activations as llama.cpp does
    #[arg(long)]
    weights_only: bool,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    compute: ComputeFlags,
}

/// The base, or a file that is compared with it.
struct BoundFile<'a> {
    /// The path as it was typed.
    path: &'a PathBuf,
    model: Model,
    /// Why it is no quantized copy of the base.
    mismatch: Option<anyhow::Error>,
}

/// A file that fails is left out, so that it does not cost the figures of the others. The command fails in the end.
pub fn run(args: &EvaluateArgs, out: &mut dyn Write) -> Result<()> {
    let data = inputs::load_data(&args.text.data)?;
    let kernel = Kernel::select(args.compute.kernel.as_deref())?;
    let (corpus, base) = bind_base(args, &data)?;
    let mut claims = Claims::default();
    claims.protect(&data.paths, "the text");
    claims.protect(base.model.gguf.paths(), "the base");
    claims.protect(&args.quants, "a quantized file that is read");
    let mut files = vec![base];
    let mut errors = vec![];
    for (path, gguf) in open_each_once(&args.quants) {
        claims.protect(
            gguf.iter().flat_map(Gguf::paths),
            "a quantized file that is read",
        );
        match gguf.and_then(|gguf| bind_quant(&files[0].model, path, gguf)) {
            Ok(file) => files.push(file),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    ensure!(files.len() > 1, errors.join("; "));
    let base_fingerprint = model_fingerprint(&files[0].model.gguf)?;
    if let Some(path) = &args.html {
        claims.add_output(path)?;
        claims.lock(path)?;
        let name = distinct_name(&args.model, &files);
        let is_earlier = || report::is_evaluation_page_of(path, &name, &base_fingerprint);
        args.replace.check(path, FileKind::Page, is_earlier)?;
    }
    warn_of_files(&files, &errors);

    let results = evaluate(args, kernel, &corpus, &files)?;
    let (exact, rounded) = results.split_at(files.len());
    let mut evaluated = vec![];
    for (index, file) in files.iter().enumerate() {
        let rounded = index.checked_sub(1).and_then(|quant| rounded.get(quant));
        if let Some(Err(halt)) = [&exact[index]]
            .into_iter()
            .chain(rounded)
            .find(|it| it.is_err())
        {
            errors.push(format!("{:#}", cannot_evaluate(file, halt, &corpus)));
        }
        if let Ok(exact) = &exact[index] {
            evaluated.push(EvaluatedFile::new(
                file.path.clone(),
                distinct_name(file.path, &files),
                file.mismatch.is_none(),
                &file.model.gguf,
                exact,
                rounded.and_then(|result| result.as_ref().ok()),
            ));
        }
    }
    if evaluated.len() > 1 {
        let report = EvaluationReport {
            generator: NAME_AND_VERSION.into(),
            texts: corpus.names_in(0..corpus.chunks.len()),
            chunk_size: corpus.chunk_size,
            chunks: corpus.chunks.len(),
            scored_tokens: exact[0].as_ref().map_or(0, Evaluation::scored_tokens),
            base_fingerprint,
            files: evaluated,
        };
        write(args, &report, out)?;
    }
    ensure!(errors.is_empty(), errors.join("; "));
    Ok(())
}

fn write(args: &EvaluateArgs, report: &EvaluationReport, out: &mut dyn Write) -> Result<()> {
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
        Some(path) => atomic::replace(path, |out| report::write_evaluation_html(report, out)),
        None => Ok(()),
    }
}

/// Cuts the text with the base's vocabulary, and binds the base.
fn bind_base<'a>(
    args: &'a EvaluateArgs,
    data: &CalibrationData,
) -> Result<(Corpus, BoundFile<'a>)> {
    let path = &args.model;
    let gguf = Gguf::open(path)?;
    let tokenizer = inputs::tokenizer_of(&gguf, path)?;
    let limit = args.compute.memory_limit;
    let mut corpus = inputs::cut_text(&tokenizer, &gguf, data, &args.text, limit)?;
    let base = BoundFile {
        path,
        model: inputs::bind(gguf, path, &mut corpus, ModelOptions::default())?,
        mismatch: None,
    };
    ensure!(
        corpus.chunks.iter().any(|chunk| chunk.len() > 2),
        "no chunk is long enough to score; raise -c"
    );
    Ok((corpus, base))
}

/// The divergence of a fine-tune or of a file that was trained in few bits is a true figure too, so such a file
/// is only marked.
fn bind_quant<'a>(base: &Model, path: &'a PathBuf, gguf: Gguf) -> Result<BoundFile<'a>> {
    let model = bind_like(base, gguf)?;
    let pairs = TensorPair::all(base, &model);
    let mut mismatch = None;
    match pairs.and_then(|pairs| check_made_from(&base.gguf, &model.gguf, &pairs)) {
        Ok(direction) => direction.check(&base.gguf, &model.gguf)?,
        Err(cause) => mismatch = Some(cause),
    }
    Ok(BoundFile {
        path,
        model,
        mismatch,
    })
}

/// Says so before the long work, which the user may want to stop.
fn warn_of_files(files: &[BoundFile], errors: &[String]) {
    for error in errors {
        console::warn(&format!("{error}; the other files go on"));
    }
    for BoundFile { path, mismatch, .. } in files {
        if let Some(cause) = mismatch {
            console::warn(&format!(
                "{} was not made from {}, so its figures hold more than the cost of quantizing: {cause:#}",
                path.display(),
                files[0].path.display()
            ));
        }
    }
}

fn cannot_evaluate(file: &BoundFile, halt: &Halt, corpus: &Corpus) -> anyhow::Error {
    inputs::describe_halt(halt, |chunk| {
        format!("chunk {}", corpus.skipped + chunk + 1)
    })
    .context(format!("cannot evaluate {}", file.path.display()))
}

/// Plans a run of each model, and if it can, then another of each quantized one with 8-bit activations.
fn plan<'a>(
    args: &EvaluateArgs,
    models: &[&'a Model],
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
    let mut contestants: Vec<_> = models
        .iter()
        .copied()
        .map(Contestant::weights_only)
        .collect();
    let least = plan_for(&contestants)?;
    if args.weights_only {
        return Ok((least, contestants));
    }
    contestants.extend(models[1..].iter().map(|&model| Contestant {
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
    files: &[BoundFile],
) -> Result<Vec<Result<Evaluation, Halt>>> {
    let models: Vec<_> = files.iter().map(|file| &file.model).collect();
    let tokens = corpus.chunks.iter().map(Vec::len).sum();
    let (plan, contestants) = plan(args, &models, tokens)?;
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
    outcome.map_err(|halt| cannot_evaluate(&files[0], &halt, corpus))?;
    progress.finish();
    Ok(job.results)
}

/// Names a file with few of its folders, which may be private. The files of one folder get the same ones.
fn distinct_name(path: &Path, files: &[BoundFile]) -> String {
    let all: Vec<_> = files.iter().map(|file| file.path).collect();
    let neighbours = all.iter().filter(|other| other.parent() == path.parent());
    let parts = neighbours.map(|other| distinct_parts(other, &all)).max();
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
