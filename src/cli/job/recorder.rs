//! What happens while a job runs: progress, running perplexities and periodic saves.

use std::io::{IsTerminal, Write, stdout};

use anyhow::Result;

use super::setup::Setup;
use crate::calibrate::{Listener, Setback, Totals};
use crate::cli::console::{self, Stdout};
use crate::cli::inputs::describe_halt;
use crate::cli::progress::Progress;
use crate::stats::Perplexity;

/// Healthy models stay far below this on any language that they know.
const HIGH_PERPLEXITY: f64 = 200.0;

pub struct Recorder<'a> {
    setup: &'a Setup<'a>,
    out: &'a mut Stdout,
    progress: Progress,
    /// The chunks whose perplexity has been printed, and those in the output file.
    printed: usize,
    saved: usize,
    is_in_line: bool,
    has_warned_of_perplexity: bool,
}

impl<'a> Recorder<'a> {
    /// Prints what a resumed run had printed, so that stdout is that of an unbroken one.
    pub fn new(setup: &'a Setup, out: &'a mut Stdout, progress: Progress, totals: &Totals) -> Self {
        let saved = totals.chunks;
        let mut recorder = Self {
            setup,
            out,
            progress,
            printed: 0,
            saved,
            is_in_line: false,
            has_warned_of_perplexity: false,
        };
        recorder.print_perplexities(totals);
        recorder
    }

    fn print_perplexities(&mut self, totals: &Totals) {
        let losses = (1..).zip(&totals.running_losses).skip(self.printed);
        let mut text: String = losses
            .filter_map(|(chunk, loss)| Some(format!("[{chunk}]{:.4},", (*loss)?.exp())))
            .collect();
        self.printed = totals.running_losses.len();
        if text.is_empty() {
            return;
        }
        // The bar would erase an unfinished line on the same screen.
        self.is_in_line = !(self.progress.has_bar() && stdout().is_terminal());
        text.extend((!self.is_in_line).then_some('\n'));
        self.print(&text);
        let perplexity = totals.loss.estimate().map_or(0.0, |loss| loss.mean.exp());
        if perplexity > HIGH_PERPLEXITY
            && !std::mem::replace(&mut self.has_warned_of_perplexity, true)
        {
            self.warn(&format!(
                "a perplexity of {perplexity:.0} is high; the model may be damaged, or tuned for chat and given plain text"
            ));
        }
    }

    fn print(&mut self, text: &str) {
        // `Stdout` keeps its failure for the end.
        let _ = self.progress.suspend(|| {
            self.out
                .write_all(text.as_bytes())
                .and_then(|()| self.out.flush())
        });
    }

    pub fn end_chunks(&mut self, totals: &Totals, is_complete: bool) {
        if std::mem::take(&mut self.is_in_line) {
            self.print("\n");
        }
        match totals.loss.estimate() {
            _ if !is_complete || self.setup.flags.scores.no_ppl => {}
            Some(loss) => {
                let Perplexity {
                    value,
                    standard_error,
                } = Perplexity::from_loss(&loss);
                self.print(&format!(
                    "Final estimate: PPL = {value:.4} +/- {standard_error:.5}\n"
                ));
            }
            None => self.warn("no chunk is long enough for a perplexity"),
        }
    }

    pub fn save_on_the_way(&mut self, totals: &Totals) {
        if self.setup.saves_on_the_way() && totals.held().next().is_some() {
            let output = &self.setup.flags.output;
            let saved = self
                .setup
                .imatrix(totals)
                .and_then(|imatrix| imatrix.write(output.path(), output.format()));
            self.warn_of_failure(saved.map(drop));
            self.saved = totals.chunks;
        }
    }

    fn warn_of_failure(&self, saved: Result<()>) {
        if let Err(error) = saved {
            self.warn(&format!("{error:#}; the run goes on"));
        }
    }

    /// The next bar starts after this one has gone, or both would stay on the screen.
    pub fn switch_to(&mut self, next: impl FnOnce() -> Progress) {
        self.progress.finish();
        self.progress = next();
    }

    pub fn finish(self) {
        self.progress.finish();
    }
}

impl Listener for Recorder<'_> {
    fn advance(&self, tokens: f64) {
        self.progress.advance(tokens);
    }

    fn wave_done(&mut self, totals: &Totals) {
        self.print_perplexities(totals);
        let (output, chunks) = (&self.setup.flags.output, totals.chunks);
        if let Some(path) = output
            .snapshot_after(chunks)
            .filter(|_| totals.held().next().is_some())
        {
            self.warn_of_failure(self.setup.save_snapshot(totals, &path));
        }
        let is_due = output.output_frequency > 0 && chunks - self.saved >= output.output_frequency;
        if is_due && chunks < self.setup.share.len() {
            self.save_on_the_way(totals);
        }
    }

    fn warn(&self, warning: &str) {
        self.progress.suspend(|| console::warn(warning));
    }

    fn setback(&self, setback: Setback) {
        let in_chunk = |halt| describe_halt(halt, |chunk| self.setup.chunk_name(chunk));
        match setback {
            Setback::ChunkSkipped(halt) => {
                self.warn(&format!("{}; that chunk is skipped", in_chunk(halt)))
            }
            Setback::ProbeSequenceSkipped(halt) => {
                let cause = describe_halt(halt, |_| "a sequence of the probes".into());
                self.warn(&format!("{cause}; the probes go on without it"));
            }
            Setback::LastChunksRepeated(halt) => self.progress.suspend(|| {
                self.setup.console.say(&format!(
                    "{}; the chunks before it in its wave are run again, so that they can be kept",
                    in_chunk(halt)
                ));
            }),
        }
    }

    fn expect(&self, tokens: f64) {
        self.progress.expect(tokens);
    }
}
