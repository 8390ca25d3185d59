//! The main command: checks everything, says what it will do, and then has it done.

mod execution;
mod files;
mod identity;
mod merge;
mod overview;
mod recorder;
mod results;
mod resume;
mod saving;
mod setup;

use std::io::Write;

use anyhow::Result;

use self::execution::Execution;
use self::resume::Start;
use self::setup::Setup;
use super::console::{self, Console, Stdout};
use super::flags::JobFlags;
use super::signals::Signals;
use super::usage::Usage;
use super::{outputs, statistics, threads};
use crate::atomic::Standard;
use crate::engine::Memory;
use crate::kernels::Compute;

pub fn run(flags: &JobFlags, out: &mut Stdout) -> Result<()> {
    let console = Console::new(flags.run.compute.quiet);
    if flags.output.show_statistics {
        show_statistics(flags, out)
    } else if !flags.output.in_files.is_empty() && flags.text.data.is_empty() {
        merge::run(flags, console)
    } else {
        calibrate(flags, console, out)
    }
}

fn show_statistics(flags: &JobFlags, out: &mut Stdout) -> Result<()> {
    let [path] = &flags.output.in_files[..] else {
        return Err(Usage("--show-statistics needs exactly one --in-file".into()).into());
    };
    for warning in statistics::show_statistics(path, flags.text.chunk_size_of_dat(), out)? {
        console::warn(&warning);
    }
    Ok(())
}

fn calibrate(flags: &JobFlags, console: Console, out: &mut Stdout) -> Result<()> {
    let setup = Setup::new(flags, console)?;
    let memory = Memory::measure();
    let plan = setup.plan(flags.run.compute.memory_limit, memory)?;
    let workspace = plan.enforce([&setup.model]);
    let start = Start::new(&setup, &plan, &workspace)?;
    setup.check_outputs()?;

    let overview = overview::describe(&setup, &plan, &start);
    let uncovered = overview::uncovered(&setup.model);
    let warnings = [
        &setup.warnings[..],
        &setup.warnings_about_in_files(),
        &start.warnings,
        overview::advice_on_memory(&setup, &plan, &start, memory).as_slice(),
    ]
    .concat();
    let on_threads = threads::note_on_count(&flags.run.compute, &plan);
    let on_nodes = threads::note_on_nodes(&plan).filter(|_| !flags.run.compute.quiet);
    for note in setup
        .in_files
        .notes
        .iter()
        .chain(&on_threads)
        .chain(&on_nodes)
    {
        console::note(note);
    }
    if flags.run.dry_run {
        for warning in &warnings {
            console::warn(warning);
        }
        for line in overview.iter().chain(&uncovered) {
            writeln!(out, "{line}")?;
        }
        return Ok(());
    }
    for line in &overview {
        console.say(line);
    }
    for warning in warnings.iter().chain(&uncovered) {
        console::warn(warning);
    }

    if writes_a_file_to_stdout(flags) {
        out.divert();
    }
    let signals = Signals::default();
    signals.catch()?;
    let mut execution = Execution {
        setup: &setup,
        plan: &plan,
        compute: Compute {
            kernel: setup.kernel,
            arithmetic: setup.arithmetic,
            workspace: &workspace,
            stop: &signals.stop,
        },
        signals: &signals,
        checkpoints: start.checkpoints,
        state: start.state,
    };
    threads::pool(&plan)?.install(|| execution.run(out))
}

fn writes_a_file_to_stdout(flags: &JobFlags) -> bool {
    let files = [
        Some(flags.output.path()),
        flags.scores.report.as_deref(),
        flags.scores.html.as_deref(),
    ];
    files
        .into_iter()
        .flatten()
        .any(|path| outputs::is_shared_with(Standard::Output, path))
}
