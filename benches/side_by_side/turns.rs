//! Lets programs take short turns, so that all of them meet the same changes in the machine's speed.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// This is long beside the refilling of the caches.
const TURN: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(5);

pub struct Run {
    /// This counts only the program's own turns.
    pub seconds: f64,
    /// This holds both stdout and stderr.
    pub output: String,
}

struct Contestant {
    command: Command,
    output: File,
    child: Option<Child>,
    time: Duration,
    has_ended: bool,
}

pub fn time_in_turns(commands: Vec<Command>) -> Result<Vec<Run>> {
    let mut contestants = vec![];
    for mut command in commands {
        let output = tempfile::tempfile()?;
        command.stdout(output.try_clone()?);
        command.stderr(output.try_clone()?);
        contestants.push(Contestant {
            command,
            output,
            child: None,
            time: Duration::ZERO,
            has_ended: false,
        });
    }
    while contestants.iter().any(|each| !each.has_ended) {
        for contestant in contestants.iter_mut().filter(|each| !each.has_ended) {
            contestant.take_turn()?;
        }
    }
    contestants.iter_mut().map(Contestant::result).collect()
}

impl Contestant {
    fn take_turn(&mut self) -> Result<()> {
        let start = Instant::now();
        let command = &mut self.command;
        let child = match &mut self.child {
            Some(child) => child,
            none => none.insert(
                command
                    .spawn()
                    .with_context(|| format!("cannot run {command:?}"))?,
            ),
        };
        kill_process(Pid::from_child(child), Signal::CONT)?;
        while start.elapsed() < TURN && !self.has_ended {
            sleep(POLL);
            if let Some(status) = child.try_wait()? {
                self.has_ended = true;
                ensure!(status.success(), "{command:?} ended with {status}");
            }
        }
        if !self.has_ended {
            kill_process(Pid::from_child(child), Signal::STOP)?;
        }
        self.time += start.elapsed();
        Ok(())
    }

    fn result(&mut self) -> Result<Run> {
        let mut output = vec![];
        self.output.rewind()?;
        self.output.read_to_end(&mut output)?;
        Ok(Run {
            seconds: self.time.as_secs_f64(),
            output: String::from_utf8_lossy(&output).into_owned(),
        })
    }
}

impl Drop for Contestant {
    /// After another's failure, no program is left stopped for ever.
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
        }
    }
}
