//! A pass before `refine` that finds the chunks on which the base gives NaN or infinity.
//!
//! `refine` rounds each layer once, on all chunks together, so a chunk that went bad in a late layer would already
//! have shaped the early ones. Leaving it out from the start gives the result of the good chunks alone.

use std::collections::BTreeSet;

use anyhow::Result;

use super::setup::Sources;
use crate::engine::{Checkpoints, Monitor, describe_halt};
use crate::jobs::{
    self, CalibrationJob, Listener, Request, Restored, Setback, State, StateSnapshot,
};
use crate::model::Halt;
use crate::pipeline::Pipeline;
use crate::pipeline::progress::Progress;
use crate::pipeline::running::Phase;
use crate::stats::Totals;

#[derive(Default)]
pub struct Screening {
    pub bad_chunks: BTreeSet<usize>,
    /// The record of the pass, which spares a resumed run from repeating it.
    pub checkpoints: Option<Checkpoints>,
}

/// Calibrates on all chunks, and keeps only the list of those that were skipped. A dry run just reads that list.
pub fn screen(pipeline: &mut Pipeline, sources: &Sources) -> Result<Screening> {
    let Sources { base, corpus, .. } = sources;
    let request = Request {
        model: base,
        chunks: &corpus.chunks,
        signed_sums: false,
        perplexity: true,
        similarity: false,
        input_cosines: false,
        probes: None,
        skips_bad_chunks: true,
    };
    let [plan] = pipeline.plan([request.needs(0)])?;
    let phase = Phase::new(plan, [base]);
    let identity = pipeline.identity(&base.gguf, corpus, [("command", "screening".into())])?;
    let name = sources.outputs[0][0].with_added_extension("screening");
    pipeline.keep_checkpoints(&name, identity, base, jobs::checkpoint_progress);
    let restored = pipeline.resume(
        |content, arrays| jobs::restore(content, arrays, &request, &phase.workspace, &phase.plan),
        |Restored { state, .. }| format!("{} chunks are screened", state.findings.totals.chunks),
    )?;
    let mut state = restored.map_or_else(|| State::new(&request), |restored| restored.state);

    if !pipeline.settings.is_dry_run && state.findings.totals.chunks < corpus.chunks.len() {
        pipeline.print_warnings();
        let outcome = pipeline.run(&phase, |runner| {
            let progress = runner.progress("screening", state.chunk_work(&request));
            let mut warner = Warner {
                sources,
                progress: &progress,
            };
            let mut job =
                CalibrationJob::new(request, runner.plan, &mut state.findings, &mut warner);
            runner.drive(&mut job, &mut state.chunk_wave, &progress)?;
            progress.finish();
            Ok(())
        });
        let snapshot = StateSnapshot::of(base, &state);
        if let Err(halt) = outcome {
            return Err(pipeline.give_up(&halt, describe(sources, &halt), Some(&snapshot)));
        }
        pipeline.save_checkpoint(&snapshot)?;
    }
    Ok(Screening {
        bad_chunks: state.findings.totals.skipped,
        checkpoints: pipeline.checkpoints.take(),
    })
}

/// Describes a halt whose sequence is a chunk of the corpus.
pub fn describe(sources: &Sources, halt: &Halt) -> String {
    describe_halt(halt, |chunk| {
        format!("chunk {}", sources.corpus.skipped + chunk + 1)
    })
}

struct Warner<'a> {
    sources: &'a Sources,
    progress: &'a Progress,
}

impl Listener for Warner<'_> {
    fn wave_done(&mut self, _: &Totals) {}

    fn setback(&self, setback: Setback) {
        if let Setback::ChunkSkipped(halt) = setback {
            let cause = describe(self.sources, halt);
            self.progress
                .warn(&format!("{cause}; that chunk is skipped"));
        }
    }
}
