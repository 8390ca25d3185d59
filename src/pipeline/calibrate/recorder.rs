//! What happens after each wave of chunks: running perplexities and periodic saves.

use std::io::{IsTerminal, Write, stdout};
use std::thread::{self, JoinHandle};

use anyhow::Result;

use super::setup::Setup;
use crate::engine::Monitor;
use crate::jobs::{Listener, Setback};
use crate::pipeline::console::Stdout;
use crate::pipeline::progress::Progress;
use crate::stats::{Perplexity, Totals};

/// Healthy models stay far below this on any language that they know.
const HIGH_PERPLEXITY: f64 = 200.0;

pub struct Recorder<'a> {
    setup: &'a Setup<'a>,
    out: &'a mut Stdout,
    progress: &'a Progress,
    /// Chunks whose perplexity has been printed.
    printed: usize,
    /// Chunks that the output file holds.
    saved: usize,
    /// The thread that writes the output while the next wave runs.
    saving: Option<JoinHandle<Result<()>>>,
    /// Whether the line of running perplexities lacks its end.
    is_in_line: bool,
    has_warned_of_perplexity: bool,
}

impl<'a> Recorder<'a> {
    /// Prints what a resumed run had printed, so that stdout is that of an unbroken one.
    pub fn new(
        setup: &'a Setup,
        out: &'a mut Stdout,
        progress: &'a Progress,
        totals: &Totals,
    ) -> Self {
        let mut recorder = Self {
            setup,
            out,
            progress,
            printed: 0,
            saved: totals.chunks,
            saving: None,
            is_in_line: false,
            has_warned_of_perplexity: false,
        };
        recorder.print_perplexities(totals);
        recorder
    }

    /// Ends the line of running perplexities, and gives the final one of a complete run.
    pub fn end(&mut self, totals: &Totals, is_complete: bool) {
        self.wait_for_save();
        if self.is_in_line {
            self.print("\n");
        }
        if !is_complete || !self.setup.job.scores.perplexity {
            return;
        }
        match totals.loss.estimate() {
            Some(loss) => {
                let Perplexity {
                    value,
                    standard_error,
                } = Perplexity::from_loss(&loss);
                self.print(&format!(
                    "Final estimate: PPL = {value:.4} +/- {standard_error:.5}\n"
                ));
            }
            None => self
                .progress
                .warn("no chunk is long enough for a perplexity"),
        }
    }

    pub fn save_on_the_way(&mut self, totals: &Totals) {
        self.start_save(totals);
        self.wait_for_save();
    }

    fn start_save(&mut self, totals: &Totals) {
        if self.setup.saves_on_the_way() && totals.has_chunks() {
            let output = &self.setup.job.output;
            let path = output.path().to_owned();
            let format = output.format();
            let started = self.setup.imatrix(totals).and_then(|imatrix| {
                let write = move || imatrix.write(&path, format).map(drop);
                self.saving = Some(thread::Builder::new().spawn(write)?);
                Ok(())
            });
            self.warn_of_failure(started);
            self.saved = totals.chunks;
        }
    }

    fn wait_for_save(&mut self) {
        if let Some(saving) = self.saving.take() {
            self.warn_of_failure(saving.join().expect("writing does not panic"));
        }
    }

    fn print_perplexities(&mut self, totals: &Totals) {
        let mut text = String::new();
        for (number, loss) in (1..).zip(&totals.running_losses).skip(self.printed) {
            if let Some(loss) = loss {
                text += &format!("[{number}]{:.4},", loss.exp());
            }
        }
        self.printed = totals.running_losses.len();
        if text.is_empty() {
            return;
        }
        // The bar would erase an unfinished line on the same screen.
        if self.progress.has_bar() && stdout().is_terminal() {
            text.push('\n');
        } else {
            self.is_in_line = true;
        }
        self.print(&text);

        let perplexity = totals.loss.estimate().map_or(0.0, |loss| loss.mean.exp());
        if perplexity > HIGH_PERPLEXITY && !self.has_warned_of_perplexity {
            self.has_warned_of_perplexity = true;
            self.progress.warn(&format!(
                "a perplexity of {perplexity:.0} is high; the model may be damaged, or tuned for chat and given plain text"
            ));
        }
    }

    fn print(&mut self, text: &str) {
        // `Stdout` keeps its failure for the end.
        let _ = self.progress.suspend(|| {
            self.out.write_all(text.as_bytes())?;
            self.out.flush()
        });
    }

    fn warn_of_failure(&self, saved: Result<()>) {
        if let Err(error) = saved {
            self.progress.warn(&format!("{error:#}; the run goes on"));
        }
    }
}

impl Listener for Recorder<'_> {
    fn wave_done(&mut self, totals: &Totals) {
        self.print_perplexities(totals);
        // A save shares the sums of the wave before, and the plan has no room to keep those any longer.
        self.wait_for_save();
        let output = &self.setup.job.output;
        if let Some(path) = output.copy_due_after(totals.chunks)
            && totals.has_chunks()
        {
            self.warn_of_failure(self.setup.save_copy(totals, &path));
        }
        let is_due = output.frequency > 0 && totals.chunks - self.saved >= output.frequency;
        if is_due && totals.chunks < self.setup.shard.chunks().len() {
            self.start_save(totals);
        }
    }

    fn setback(&self, setback: Setback) {
        let cause = |halt| self.setup.describe(halt);
        match setback {
            Setback::ChunkSkipped(halt) => self
                .progress
                .warn(&format!("{}; that chunk is skipped", cause(halt))),
            Setback::LastChunksRepeated(halt) => {
                let line = format!(
                    "{}; the chunks before it in its wave are run again, so that they can be kept",
                    cause(halt)
                );
                self.progress
                    .suspend(|| self.setup.settings.console.say(&line));
            }
        }
    }
}
