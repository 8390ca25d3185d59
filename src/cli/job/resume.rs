//! Which checkpoints belong to a job, and where it starts.

use std::time::Duration;

use anyhow::Result;

use super::setup::{CHUNKS_IN_IDENTITY, Setup};
use crate::atomic;
use crate::calibrate::{self, Checkpoints, Identity, Job, Plan, Resumed, State, StoredCheckpoint};
use crate::cli::inputs;
use crate::kernels::Arithmetic;

const LOST_WAVE: &str =
    "the unfinished wave in the checkpoint does not fit in this memory limit, so it starts again";
const REWRITTEN_MODEL: &str = "the model's file has been written or copied since the checkpoint; its keys and \
    samples of its weights are the same, but if any weight was changed, start again without --resume";

pub struct Start {
    /// `None` beside a stream.
    pub checkpoints: Option<Checkpoints>,
    pub state: State,
    /// Says how far the job has got, if it is resumed.
    pub line: Option<String>,
    pub warnings: Vec<String>,
}

impl Start {
    pub fn new(setup: &Setup, job: &Job, plan: &Plan) -> Result<Self> {
        let (output, flags) = (setup.flags.output.path(), &setup.flags.run);
        let mut start = Self {
            checkpoints: None,
            state: State::new(job),
            line: None,
            warnings: vec![],
        };
        if atomic::is_stream(output) {
            return Ok(start);
        }
        let interval = flags.checkpoint_interval.map(Duration::from_secs_f64);
        let checkpoints =
            start
                .checkpoints
                .insert(Checkpoints::beside(output, identity(setup, job), interval));
        if !flags.resume {
            start.warnings = kept_checkpoints(checkpoints);
            return Ok(start);
        }
        match checkpoints.resume(job, plan) {
            Ok(None) => {}
            Ok(Some(Resumed {
                path,
                state,
                has_lost_wave,
                is_model_rewritten,
            })) => {
                start.line = Some(format!(
                    "resuming from {}: {}",
                    path.display(),
                    describe(&state, job)
                ));
                start.state = state;
                if has_lost_wave {
                    start.warnings.push(LOST_WAVE.into());
                }
                if is_model_rewritten {
                    start.warnings.push(REWRITTEN_MODEL.into());
                }
            }
            Err(error) if flags.dry_run => {
                start.warnings.push(format!("a run would fail: {error:#}"))
            }
            Err(error) => return Err(error),
        }
        Ok(start)
    }
}

/// Says how to go on from each checkpoint that a run without `--resume` finds.
fn kept_checkpoints(checkpoints: &Checkpoints) -> Vec<String> {
    let (own, others) = checkpoints.stored();
    let own = own.into_iter().map(|StoredCheckpoint { path, .. }| {
        format!(
            "{} is kept until this run has got further; stop now and add --resume to go on from it",
            path.display()
        )
    });
    let others = others.into_iter().map(|StoredCheckpoint { path, .. }| {
        format!(
            "{} is of another job and is kept; that job's command with --resume goes on from it, or you can remove it",
            path.display()
        )
    });
    own.chain(others).collect()
}

fn describe(state: &State, job: &Job) -> String {
    let mut words = format!(
        "{} chunks of {} are done",
        state.totals.chunks,
        job.chunks.len()
    );
    let (done, total) = state.probe_work(job);
    if state.is_probing(job) && total > 0.0 {
        words += &format!(", and {:.0}% of the probing", 100.0 * done / total);
    }
    if let Some(layer) = state.layer() {
        words += &format!(", with a wave at layer {layer}");
    }
    words
}

/// Checkpoints hold these names and values, so they must never change.
fn identity(setup: &Setup, job: &Job) -> Identity {
    let flags = setup.flags;
    let (shard, shards) = flags.run.shard.unwrap_or((1, 1));
    let switch = |is_on: bool| if is_on { "on" } else { "off" }.to_owned();
    let sensitivity = job.probes.map_or(switch(false), |_| {
        format!("effort {}", flags.scores.probe_effort)
    });
    let mut identity = vec![
        ("model", setup.summary.fingerprint.clone()),
        ("chunk size", setup.corpus.chunk_size.to_string()),
        (
            CHUNKS_IN_IDENTITY,
            calibrate::chunks_fingerprint(&setup.corpus.chunks),
        ),
        ("shard", format!("{shard}/{shards}")),
        (
            "precision",
            if setup.arithmetic == Arithmetic::F32 {
                "f32"
            } else {
                "i16"
            }
            .to_owned(),
        ),
        (
            "RoPE setting",
            inputs::rope_overrides(&flags.rope).describe(),
        ),
        (
            "setting of --process-output",
            switch(job.model.head.weight.slot.is_some()),
        ),
        ("setting of perplexity", switch(job.perplexity)),
        ("setting of layer similarity", switch(job.similarity)),
        ("setting of LIM scores", switch(job.input_cosines)),
        ("setting of --sensitivity", sensitivity),
    ];
    if !job.model.is_causal {
        // Version 0.1.0 ran such a model as a causal one, so its sums must not be added to.
        identity.push(("attention mask", "both ways".into()));
    }
    // An output without a record of its chunks may have been given this run's already, which only a change in
    // its content shows.
    let is_unrecorded = setup.in_files.merged.provenance.runs.is_empty();
    if let Some(output) = setup.in_files.output.as_ref().filter(|_| is_unrecorded) {
        let is_alone = setup.in_files.added == 0;
        let fingerprint = if is_alone {
            output.fingerprint.clone()
        } else {
            setup.in_files.merged.fingerprint()
        };
        identity.push(("--in-file", fingerprint));
    }
    identity
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}
