//! A progress bar on a terminal, and a plain line now and then elsewhere.

use std::io::{IsTerminal, stderr};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};

use super::console::Console;

/// Plain lines come at least this far apart, and further as the run gets longer.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const BAR_STEPS: u64 = 1000;

#[derive(Clone, Copy)]
pub enum Unit {
    Tokens,
    Bytes,
}

pub struct Progress {
    console: Console,
    bar: Option<ProgressBar>,
    label: String,
    unit: Unit,
    total: f64,
    /// What was done before this process began.
    inherited: f64,
    start: Instant,
    /// The work done, and the time of the last plain line.
    state: Mutex<(f64, Instant)>,
}

impl Progress {
    pub fn new(console: Console, label: &str, unit: Unit, inherited: f64, total: f64) -> Self {
        let bar = (!console.is_quiet && stderr().is_terminal()).then(|| {
            let style =
                ProgressStyle::with_template("{prefix} {wide_bar} {msg}").expect("the template is valid");
            let bar =
                ProgressBar::new(BAR_STEPS).with_style(style).with_prefix(label.escape_debug().to_string());
            bar.tick();
            bar
        });
        let (label, start) = (label.to_owned(), Instant::now());
        Self { console, bar, label, unit, total, inherited, start, state: Mutex::new((inherited, start)) }
    }

    pub fn done(&self) -> f64 {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn advance(&self, amount: f64) {
        let (done, last_line) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *done = (*done + amount).min(self.total);
        let rate = (*done - self.inherited) / self.start.elapsed().as_secs_f64();
        let Ok(left) = Duration::try_from_secs_f64((self.total - *done) / rate) else { return };
        let speed = match self.unit {
            Unit::Tokens => format!("{rate:.1} tokens/s"),
            Unit::Bytes => format!("{}/s", HumanBytes(rate as u64)),
        };
        let status = format!("{:.0}%, {speed}, {} left", 100.0 * *done / self.total, HumanDuration(left));
        if let Some(bar) = &self.bar {
            bar.set_position((BAR_STEPS as f64 * *done / self.total) as u64);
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
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
        let (tokens, seconds) = (self.done() - self.inherited, self.start.elapsed().as_secs_f64());
        let line =
            format!("{}: {tokens:.0} tokens in {seconds:.1} s, {:.1} tokens/s", self.label, tokens / seconds);
        if tokens > 0.0 {
            self.console.say(&line);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
