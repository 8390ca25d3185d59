//! The `refine` command: rounds the files again, judges them, and only then gives them their names.

mod args;
mod overview;
mod setup;
mod work;

use std::io::Write;

use anyhow::{Result, anyhow};

pub use self::args::RefineArgs;
use self::setup::RefineSetup;
use self::work::RefineWork;
use super::console::{self, Console};
use super::inputs::{describe_halt, plan_options};
use super::signals::Signals;
use super::threads;
use crate::atomic::Claims;
use crate::engine::{Memory, Plan};
use crate::jobs::{Judge, RefineRequest};
use crate::kernels::Compute;

pub fn run(args: &RefineArgs, out: &mut dyn Write) -> Result<()> {
    let console = Console::new(args.compute.quiet);
    let mut claims = Claims::default();
    let setup = RefineSetup::new(args, &mut claims)?;
    let request = setup.request();
    let [plan, judging_plan] = plans(&setup, &request)?;
    let workspace = plan.enforce([&setup.base]);
    if !args.dry_run {
        setup.destinations.lock(&mut claims)?;
    }
    let mut work = RefineWork::new(&setup, &request);

    let mut warnings = setup.corpus.warnings.clone();
    warnings.extend(overview::warning_about_text(&request));
    warnings.extend(work.start(&workspace)?);
    work.check_outputs()?;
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
    lines.extend(work.line.clone());
    if args.dry_run {
        return Ok(writeln!(out, "{}", lines.join("\n"))?);
    }
    for line in &lines {
        console.say(line);
    }

    work.prepare_drafts(&claims)?;
    let signals = Signals::default();
    signals.catch()?;
    let compute = Compute {
        kernel: setup.kernel,
        arithmetic: setup.arithmetic,
        workspace: &workspace,
        stop: &signals.stop,
    };
    if let Err(halt) = threads::pool(&plan)?.install(|| work.round(&plan, compute, console)) {
        let cause = describe_halt(&halt, |sequence| setup.chunk_name(sequence));
        return Err(work.give_up(&halt, cause, &signals));
    }
    workspace.release_idle();

    let judge = Judge {
        request: &request,
        plan: &judging_plan,
        compute,
    };
    if let Err(halt) = threads::pool(&judging_plan)?.install(|| work.judge(&judge, console)) {
        let cause = describe_halt(&halt, |_| "a held-out chunk".into());
        return Err(work.give_up(&halt, cause, &signals));
    }
    work.publish()
        .map_err(|error| anyhow!("{error:#}; once that is mended, {}", work.keep()))?;
    work.finish(out)
}

/// Plans the rounding and the judging.
fn plans(setup: &RefineSetup, request: &RefineRequest) -> Result<[Plan; 2]> {
    let options = plan_options(&setup.args.compute);
    let memory = Memory::measure();
    let all_needs = [request.needs(), Judge::needs(request, memory)];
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
