//! A progress bar on a terminal, and a plain line now and then elsewhere.

use std::io::{IsTerminal, stderr};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};

use super::console::{self, Console};
use crate::engine::Monitor;

/// The least time between plain lines. It grows as the run gets longer.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const BAR_STEPS: u64 = 1000;

#[derive(Clone, Copy)]
pub enum Unit {
    Tokens,
    Bytes,
    /// Parts of a whole, whose rate means nothing to a user.
    Shares,
}

pub struct Progress {
    console: Console,
    bar: Option<ProgressBar>,
    label: String,
    unit: Unit,
    start: Instant,
    state: Mutex<ProgressState>,
}

struct ProgressState {
    amounts: Amounts,
    /// When the last plain line was printed.
    last_line: Instant,
}

#[derive(Clone, Copy)]
struct Amounts {
    /// What was done before this process began.
    inherited: f64,
    done: f64,
    total: f64,
    /// The work of the stages after this one, which counts towards the time left.
    later: f64,
}

impl Amounts {
    fn share(&self) -> f64 {
        if self.total > 0.0 {
            self.done / self.total
        } else {
            1.0
        }
    }

    fn status(&self, unit: Unit, elapsed: Duration) -> String {
        let percent = format!("{:.0}%", 100.0 * self.share());
        let rate = (self.done - self.inherited) / elapsed.as_secs_f64();
        let Ok(left) = Duration::try_from_secs_f64((self.total - self.done + self.later) / rate)
        else {
            return percent;
        };
        let speed = match unit {
            Unit::Tokens => format!("{rate:.1} tokens/s, "),
            Unit::Bytes => format!("{}/s, ", HumanBytes(rate as u64)),
            Unit::Shares => String::new(),
        };
        let scope = if self.later > 0.0 {
            " with the probes"
        } else {
            ""
        };
        format!("{percent}, {speed}{} left{scope}", HumanDuration(left))
    }
}

impl Progress {
    pub fn new(console: Console, label: &str, unit: Unit, inherited: f64, total: f64) -> Self {
        let mut bar = None;
        if !console.is_quiet && stderr().is_terminal() {
            let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}")
                .expect("the template is valid");
            let prefix = label.escape_debug().to_string();
            bar = Some(
                ProgressBar::new(BAR_STEPS)
                    .with_style(style)
                    .with_prefix(prefix),
            );
        }
        let start = Instant::now();
        let amounts = Amounts {
            inherited,
            done: inherited,
            total,
            later: 0.0,
        };
        let progress = Self {
            console,
            bar,
            label: label.to_owned(),
            unit,
            start,
            state: Mutex::new(ProgressState {
                amounts,
                last_line: start,
            }),
        };
        // A resumed run shows where it stands at once.
        progress.advance(0.0);
        progress
    }

    /// Counts the `work` of the probes in the time left.
    pub fn before_probes(self, work: f64) -> Self {
        self.state().amounts.later = work;
        self
    }

    fn state(&self) -> MutexGuard<'_, ProgressState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn done(&self) -> f64 {
        self.state().amounts.done
    }

    pub fn advance(&self, amount: f64) {
        let ProgressState { amounts, last_line } = &mut *self.state();
        amounts.done = (amounts.done + amount).min(amounts.total);
        let status = amounts.status(self.unit, self.start.elapsed());
        if let Some(bar) = &self.bar {
            bar.set_position((BAR_STEPS as f64 * amounts.share()) as u64);
            bar.set_message(status);
        } else if last_line.elapsed() >= LINE_INTERVAL.max(self.start.elapsed() / 20) {
            *last_line = Instant::now();
            self.console.say(&format!("{}: {status}", self.label));
        }
    }

    pub fn has_bar(&self) -> bool {
        self.bar.is_some()
    }

    /// Runs something that prints, with the bar out of its way.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    /// Ends with a line on the speed, unless all was inherited.
    pub fn finish(&self) {
        self.clear_bar();
        let amounts = self.state().amounts;
        let tokens = amounts.done - amounts.inherited;
        let seconds = self.start.elapsed().as_secs_f64();
        let line = match self.unit {
            Unit::Shares => format!("{}: done in {seconds:.1} s", self.label),
            _ => format!(
                "{}: {tokens:.0} tokens in {seconds:.1} s, {:.1} tokens/s",
                self.label,
                tokens / seconds
            ),
        };
        if tokens > 0.0 {
            self.console.say(&line);
        }
    }

    fn clear_bar(&self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}

impl Monitor for Progress {
    fn advance(&self, work: f64) {
        Progress::advance(self, work);
    }

    fn expect(&self, left: f64) {
        let amounts = &mut self.state().amounts;
        amounts.total = amounts.done + left;
    }

    fn warn(&self, warning: &str) {
        self.suspend(|| console::warn(warning));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear_bar();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_counts_the_probes_and_not_what_an_earlier_run_did() {
        let status = |amounts: Amounts| amounts.status(Unit::Tokens, Duration::from_secs(60));
        let chunks = Amounts {
            inherited: 3000.0,
            done: 3600.0,
            total: 7200.0,
            later: 0.0,
        };
        assert_eq!(status(chunks), "50%, 10.0 tokens/s, 6 minutes left");
        assert_eq!(
            status(Amounts {
                later: 31_800.0,
                ..chunks
            }),
            "50%, 10.0 tokens/s, 59 minutes left with the probes"
        );
        assert_eq!(
            status(Amounts {
                done: 3000.0,
                ..chunks
            }),
            "42%"
        );
    }
}
