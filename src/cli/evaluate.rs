//! The `evaluate` command.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};

use super::console::{self, Console};
use super::flags::{ComputeFlags, TextFlags};
use super::inputs::{self, Corpus};
use super::progress::{Progress, Unit};
use crate::calibrate::{Evaluation, Memory, Needs, Plan, evaluate};
use crate::gguf::{DEFAULT_ALIGNMENT, Gguf, Tensor};
use crate::kernels::Kernel;
use crate::model::{Engine, Model, ModelOptions};
use crate::stats::Perplexity;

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
    let (console, compute) = (Console::new(args.compute.quiet), &args.compute);
    let text = inputs::load_text(&args.text)?;
    let kernel = Kernel::select(compute.kernel.as_deref())?;
    let gguf = Gguf::open(&args.model)?;
    let mut corpus = Corpus::cut(
        &inputs::tokenizer_of(&gguf, &args.model)?,
        &gguf,
        &text,
        &args.text,
    )?;
    let base = inputs::bind(gguf, &args.model, &mut corpus, ModelOptions::default())?;
    ensure!(
        corpus.chunks.iter().any(|chunk| chunk.len() > 2),
        "no chunk is long enough to score; raise -c"
    );
    let quants = args
        .quants
        .iter()
        .map(|path| bind_like(&base, path))
        .collect::<Result<Vec<_>>>()?;
    let models: Vec<_> = [base].into_iter().chain(quants).collect();
    let paths: Vec<_> = [&args.model].into_iter().chain(&args.quants).collect();

    let (pool, tokens) = (
        inputs::thread_pool(compute.threads())?,
        corpus.chunks.iter().map(Vec::len).sum(),
    );
    let limit = compute.memory_limit.map(|bytes| bytes as usize);
    let mut plan = Plan::new(
        &Needs::of_evaluation(&models, tokens),
        limit,
        Memory::measure(),
        pool.current_num_threads(),
    )?;
    plan.starts_small = false;
    plan.enforce(models.iter());
    corpus
        .warnings
        .iter()
        .for_each(|warning| console::warn(warning));

    let progress = Progress::new(
        console,
        "evaluating",
        Unit::Tokens,
        0.0,
        (tokens * models.len()) as f64,
    );
    let (arithmetic, stop) = (
        inputs::arithmetic(compute.precision),
        &AtomicBool::new(false),
    );
    let engine = Engine {
        kernel,
        arithmetic,
        batch_rows: plan.batch_rows,
        stop,
    };
    let results = pool.install(|| {
        evaluate(&models, &corpus.chunks, &plan, engine, &|done| {
            progress.advance(done)
        })
    });
    let results = results.map_err(|(model, halt)| {
        let chunk = |sequence| format!("chunk {}", args.text.from_chunk + sequence + 1);
        inputs::describe_halt(&halt, chunk)
            .context(format!("cannot evaluate {}", paths[model].display()))
    })?;
    progress.finish();

    writeln!(
        out,
        "{:>14} {:>6} {:>23} {:>22} {:>18}  File",
        "Bytes", "BPW", "Perplexity", "KL divergence", "Same top token %"
    )?;
    for (index, ((model, result), path)) in models.iter().zip(&results).zip(paths).enumerate() {
        write_row(model, result, index == 0, path, out)?;
    }
    Ok(())
}

fn bind_like(base: &Model, path: &Path) -> Result<Model> {
    let options = ModelOptions {
        context: base.context,
        ..ModelOptions::default()
    };
    let model = Model::bind(Gguf::open(path)?, &options)
        .with_context(|| format!("cannot use {}", path.display()))?;
    let tokens = |model: &Model| model.gguf.metadata.get("tokenizer.ggml.tokens").cloned();
    let is_comparable = model.vocabulary() == base.vocabulary() && tokens(&model) == tokens(base);
    ensure!(
        is_comparable,
        "cannot compare {} with the base: their vocabularies differ",
        path.display()
    );
    Ok(model)
}

fn write_row(
    model: &Model,
    result: &Evaluation,
    is_base: bool,
    path: &Path,
    out: &mut dyn Write,
) -> Result<()> {
    let weights: usize = model
        .gguf
        .tensors()
        .iter()
        .map(|tensor| tensor.shape.iter().product::<usize>())
        .sum();
    let bytes = model.gguf.file_bytes();
    let [loss, divergence, agreement] = [result.loss, result.divergence, result.agreement]
        .map(|mean| mean.estimate().unwrap_or_default());
    let Perplexity {
        value,
        standard_error,
    } = Perplexity::from_loss(&loss);
    let perplexity = format!("{value:.4} +/- {standard_error:.5}");
    let [divergence, agreement] = [
        format!(
            "{:.6} +/- {:.6}",
            divergence.mean.max(0.0),
            divergence.standard_error
        ),
        format!(
            "{:.3} +/- {:.3}",
            100.0 * agreement.mean,
            100.0 * agreement.standard_error
        ),
    ]
    .map(|text| if is_base { "-".to_owned() } else { text });
    // As in `recipe` and llama.cpp, the header does not count.
    let padded_bytes = |tensor: &Tensor| {
        tensor
            .data
            .bytes()
            .len()
            .next_multiple_of(DEFAULT_ALIGNMENT)
    };
    let bits =
        8.0 * model.gguf.tensors().iter().map(padded_bytes).sum::<usize>() as f64 / weights as f64;
    Ok(writeln!(
        out,
        "{bytes:>14} {bits:>6.3} {perplexity:>23} {divergence:>22} {agreement:>18}  {}",
        path.display()
    )?)
}
