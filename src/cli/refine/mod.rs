//! The `refine` command: rounds the files again, judges them, and only then gives them their names.

mod args;
mod destinations;
mod judgement;
mod overview;
mod rounding;
mod setup;

use std::io::Write;

use anyhow::{Result, anyhow};

pub use self::args::RefineArgs;
use self::judgement::Judge;
use self::rounding::Rounding;
use self::setup::RefineSetup;
use super::console::{self, Console};
use super::inputs::{describe_halt, plan_options};
use super::signals::Signals;
use super::threads;
use crate::engine::{Memory, Plan};
use crate::jobs::RefineRequest;
use crate::kernels::Compute;
use crate::report::{self, Verdict};

pub fn run(args: &RefineArgs, out: &mut dyn Write) -> Result<()> {
    let console = Console::new(args.compute.quiet);
    let setup = RefineSetup::new(args)?;
    let request = setup.request();
    let [plan, judging_plan] = plans(&setup, &request)?;
    let workspace = plan.enforce([&setup.base]);
    let mut rounding = Rounding::new(&setup, &request);

    let mut warnings = setup.corpus.warnings.clone();
    warnings.extend(overview::warning_about_text(&request));
    warnings.extend(rounding.start(args.resume, args.dry_run, &workspace)?);
    if let Some(note) = threads::note_on_count(&args.compute, &plan) {
        console::note(&note);
    }
    for warning in &warnings {
        console::warn(warning);
    }
    let mut lines = overview::describe(
        &request,
        &setup.corpus,
        [&plan, &judging_plan],
        setup.kernel,
    );
    lines.extend(rounding.line.clone());
    if args.dry_run {
        return Ok(writeln!(out, "{}", lines.join("\n"))?);
    }
    for line in &lines {
        console.say(line);
    }

    rounding.prepare_drafts()?;
    let signals = Signals::default();
    signals.catch()?;
    let compute = Compute {
        kernel: setup.kernel,
        arithmetic: setup.arithmetic,
        workspace: &workspace,
        stop: &signals.stop,
    };
    if let Err(halt) = threads::pool(&plan)?.install(|| rounding.run(&plan, compute, console)) {
        let cause = describe_halt(&halt, |sequence| setup.chunk_name(sequence));
        return Err(rounding.give_up(&halt, cause, &signals));
    }
    workspace.release_idle();

    let judge = Judge {
        setup: &setup,
        request: &request,
        plan: &judging_plan,
        compute,
        console,
    };
    let verdicts = judge_all(&judge, &mut rounding, &signals)?;
    setup.destinations.publish()?;
    rounding.checkpoints.remove();
    for (file, verdict) in verdicts.iter().enumerate() {
        let path = &setup.destinations.outputs[file][0];
        let outcomes = &rounding.state.outcomes[file];
        report::write_refinement(path, &request, file, outcomes, verdict, out)?;
    }
    Ok(())
}

/// Plans the rounding and the judging.
fn plans(setup: &RefineSetup, request: &RefineRequest) -> Result<[Plan; 2]> {
    let options = plan_options(&setup.args.compute);
    let memory = Memory::measure();
    let all_needs = [request.needs(), Judge::needs(setup, memory)];
    let least_limits = all_needs
        .each_ref()
        .map(|needs| Plan::least_limit(needs, memory));
    let [rounding, judging] = all_needs.map(|needs| Plan::new(&needs, &options, memory));
    // An error must name a limit that is enough for both.
    if least_limits[1] > least_limits[0]
        && let Err(error) = judging
    {
        return Err(error);
    }
    Ok([rounding?, judging?])
}

/// Leaves each draft with the codes that its verdict keeps.
fn judge_all(judge: &Judge, rounding: &mut Rounding, signals: &Signals) -> Result<Vec<Verdict>> {
    let files = &judge.request.files;
    let pool = threads::pool(judge.plan)?;
    let mut verdicts = vec![];
    for (index, file) in files.iter().enumerate() {
        let verdict = pool.install(|| judge.run(index)).map_err(|halt| {
            let cause = describe_halt(&halt, |_| "a held-out chunk".into());
            let context = format!("cannot judge {}", file.source.path().display());
            rounding.give_up(&halt, cause.context(context), signals)
        })?;
        verdicts.push(verdict);
    }
    for (file, verdict) in files.iter().zip(&verdicts) {
        judgement::carry_out(verdict, judge.request.base, file)
            .map_err(|error| anyhow!("{error:#}; {}", rounding.keep()))?;
    }
    Ok(verdicts)
}
