//! The `refine` command.

mod destinations;
mod judgement;
mod overview;
mod rounding;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};

use self::destinations::Destinations;
use self::judgement::Judge;
use self::rounding::Rounding;
use super::console::{self, Console};
use super::flags::{ComputeFlags, TextFlags};
use super::signals::Signals;
use super::{inputs, threads};
use crate::engine::{Memory, Plan};
use crate::gguf::Gguf;
use crate::jobs::{ChunkSplit, RefineRequest, Refinement, check_made_from};
use crate::kernels::{Compute, Kernel};
use crate::model::{Model, ModelOptions};
use crate::report;
use crate::text::{Corpus, Text};

/// Round quantized files again with error feedback: the same types and size, and less error
#[derive(Debug, clap::Args)]
pub struct RefineArgs {
    /// The model that the files were quantized from, best in BF16 or F16
    #[arg(short, long, value_name = "BASE")]
    model: PathBuf,
    /// The quantized files, which are left as they are; of a split one, any shard
    #[arg(value_name = "QUANT", required = true)]
    quants: Vec<PathBuf>,
    /// The refined file; for several, a folder in which they keep their names
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    compute: ComputeFlags,
    /// Print the plan (tokens, memory, disk, tensors) and stop
    #[arg(long)]
    dry_run: bool,
    /// Go on from the last checkpoint, if there is one
    #[arg(long)]
    resume: bool,
    /// Time between checkpoints [default: from what one costs]
    #[arg(long, value_name = "SECONDS", value_parser = super::flags::seconds, hide_short_help = true)]
    checkpoint_interval: Option<f64>,
}

pub fn run(args: &RefineArgs, out: &mut dyn Write) -> Result<()> {
    let console = Console::new(args.compute.quiet);
    let text = inputs::load_text(&args.text)?;
    let kernel = Kernel::select(args.compute.kernel.as_deref())?;
    let (corpus, base) = bind_base(args, &text)?;
    let sources = args
        .quants
        .iter()
        .map(|path| bind_source(&base, path))
        .collect::<Result<Vec<_>>>()?;
    let split = ChunkSplit::new(&corpus.chunks, base.context)?;
    let arithmetic = inputs::arithmetic(args.compute.precision);
    let identity = rounding::identity(&base, &sources, &corpus, arithmetic)?;
    let destinations = Destinations::new(&args.output, &identity, &base, &sources, &args.text)?;

    let options = inputs::plan_options(&args.compute);
    let files = sources
        .iter()
        .zip(&destinations.drafts)
        .map(|(source, draft)| Refinement {
            source: &source.gguf,
            draft,
        });
    let request = RefineRequest {
        base: &base,
        files: files.collect(),
        split: &split,
        threads: options.threads,
    };
    ensure!(
        request.slots().next().is_some(),
        "there is nothing to refine: the types that can be are {}",
        report::refinable_types()
    );
    let memory = Memory::measure();
    let plan = Plan::new(&request.needs(), &options, memory)?;
    let judging_plan = Judge::plan(&request, &sources, &options, memory)?;
    let signals = Signals::default();
    let workspace = plan.enforce([&base]);
    let compute = Compute {
        kernel,
        arithmetic,
        workspace: &workspace,
        stop: &signals.stop,
    };

    let mut rounding = Rounding::new(&request, &destinations, identity, args.checkpoint_interval);
    let mut warnings = [
        &corpus.warnings[..],
        overview::warning_about_text(&request).as_slice(),
    ]
    .concat();
    warnings.extend(rounding.start(args.resume, args.dry_run, &workspace)?);
    if let Some(note) = threads::note_on_count(&args.compute, &plan) {
        console::note(&note);
    }
    for warning in &warnings {
        console::warn(warning);
    }
    for line in overview::describe(&request, [&plan, &judging_plan], kernel)
        .iter()
        .chain(&rounding.line)
    {
        if args.dry_run {
            writeln!(out, "{line}")?;
        } else {
            console.say(line);
        }
    }
    if args.dry_run {
        return Ok(());
    }

    rounding.prepare_drafts()?;
    signals.catch()?;
    let chunk_name = |chunk: usize| format!("chunk {}", corpus.skipped + split.order[chunk] + 1);
    if let Err(halt) = threads::pool(&plan)?.install(|| rounding.run(&plan, compute, console)) {
        return Err(rounding.give_up(&halt, inputs::describe_halt(&halt, chunk_name), &signals));
    }
    workspace.release_idle();

    let judge = Judge {
        request: &request,
        plan: &judging_plan,
        compute,
        console,
    };
    let mut verdicts = vec![];
    for (index, source) in sources.iter().enumerate() {
        match threads::pool(&judging_plan)?.install(|| judge.run(index, source)) {
            Ok(verdict) => verdicts.push(verdict),
            Err(halt) => {
                let cause = inputs::describe_halt(&halt, |_| "a held-out chunk".into());
                let context = format!("cannot judge {}", source.gguf.path().display());
                return Err(rounding.give_up(&halt, cause.context(context), &signals));
            }
        }
    }
    for (file, verdict) in request.files.iter().zip(&verdicts) {
        judgement::carry_out(verdict, &base, file)
            .map_err(|error| anyhow!("{error:#}; {}", rounding.keep()))?;
    }
    destinations.publish()?;
    rounding.checkpoints.remove();
    for (index, verdict) in verdicts.iter().enumerate() {
        let path = &destinations.outputs[index][0];
        report::write_refinement(
            path,
            &request,
            index,
            &rounding.state.outcomes[index],
            verdict,
            out,
        )?;
    }
    Ok(())
}

fn bind_base(args: &RefineArgs, text: &Text) -> Result<(Corpus, Model)> {
    let gguf = Gguf::open(&args.model)?;
    let tokenizer = inputs::tokenizer_of(&gguf, &args.model)?;
    let mut corpus = inputs::cut_text(
        &tokenizer,
        &gguf,
        text,
        &args.text,
        args.compute.memory_limit,
    )?;
    let output = ["output.weight", "token_embd.weight"]
        .into_iter()
        .find(|name| gguf.tensor(name).is_some());
    let options = ModelOptions {
        recorded_output: output.map(str::to_owned),
        ..ModelOptions::default()
    };
    let base = inputs::bind(gguf, &args.model, &mut corpus, options)?;
    Ok((corpus, base))
}

fn bind_source(base: &Model, path: &std::path::Path) -> Result<Model> {
    let gguf = Gguf::open(path)?;
    check_made_from(&base.gguf, &gguf).with_context(|| {
        format!(
            "{} was not made from {}",
            path.display(),
            base.gguf.path().display()
        )
    })?;
    inputs::bind_like(base, gguf, path)
}
