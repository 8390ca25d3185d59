//! Where the main job starts: at the beginning, or at a checkpoint of this or an earlier release.

use anyhow::{Result, anyhow};

use super::Calibration;
use super::in_files::InFiles;
use super::setup::Setup;
use crate::atomic;
use crate::engine::{Identity, StoredCheckpoint, UNSET};
use crate::jobs::{self, Request, Restored, Shard, State, checkpoint_progress};
use crate::kernels::Arithmetic;
use crate::model::Model;
use crate::pipeline::Pipeline;
use crate::pipeline::running::{
    CHUNKS_IN_IDENTITY, PRECISION_IN_IDENTITY, Phase, ROPE_IN_IDENTITY,
};
use crate::recipe::shell_path;
use crate::text::Corpus;

const OUTPUT_IN_IDENTITY: &str = "setting of --process-output";

const LOST_WAVE: &str =
    "the unfinished wave in the checkpoint does not fit in this memory limit, so it starts again";

const LOST_PROBES: &str =
    "the checkpoint's probes were chosen by an earlier release, so they are measured again";

pub fn starting_state(
    pipeline: &mut Pipeline,
    setup: &Setup,
    [chunks, probes]: [&Phase; 2],
) -> Result<State> {
    let request = setup.request();
    let output = setup.job.output.path();
    let identity = identity(pipeline, setup)?;
    if !atomic::is_stream(output) {
        pipeline.keep_checkpoints(output, identity.clone(), &setup.model, checkpoint_progress);
    }
    let restore = |content, arrays| {
        let is_probing = checkpoint_progress(&content) >= request.chunks.len() as f64;
        let phase = if is_probing { probes } else { chunks };
        jobs::restore(content, arrays, &request, &phase.workspace, &phase.plan)
    };
    let restored = pipeline
        .resume(restore, |restored: &Restored| {
            describe(&restored.state, &request)
        })
        .map_err(|error| with_way_to_sums(error, setup, identity))?;
    let Some(restored) = restored else {
        return Ok(State::new(&request));
    };
    if restored.has_lost_wave {
        pipeline.warnings.push(LOST_WAVE.into());
    }
    if restored.has_lost_probes {
        pipeline.warnings.push(LOST_PROBES.into());
    }
    Ok(restored.state)
}

/// Stored checkpoints hold these names and values, so they must never change.
fn identity(pipeline: &Pipeline, setup: &Setup) -> Result<Identity> {
    let request = setup.request();
    let Shard {
        corpus,
        number,
        count,
    } = &setup.shard;
    let switch = |is_on: bool| if is_on { "on" } else { "off" }.to_owned();
    let sensitivity = match setup.job.scores.probe_effort {
        Some(effort) => format!("effort {effort}"),
        None => switch(false),
    };
    let nextn = if setup.model.predictions.is_empty() {
        UNSET
    } else {
        "on"
    };
    let mut entries = vec![
        ("chunk size", corpus.chunk_size.to_string()),
        ("shard", format!("{number}/{count}")),
        // This job spells the setting out even if nothing is overridden.
        (ROPE_IN_IDENTITY, setup.settings.overrides.rope.describe()),
        (OUTPUT_IN_IDENTITY, switch(setup.model.has_output_entry())),
        ("setting of perplexity", switch(request.perplexity)),
        ("setting of layer similarity", switch(request.similarity)),
        ("setting of LIM scores", switch(request.input_cosines)),
        ("setting of --sensitivity", sensitivity),
        ("setting of --nextn", nextn.to_owned()),
    ];
    if !setup.model.is_causal {
        // Version 0.1.0 ran such a model as a causal one, so its sums must not be added to.
        entries.push(("attention mask", "both ways".into()));
    }
    if let Some(fingerprint) = unrecorded_output(&setup.in_files) {
        entries.push(("--in-file", fingerprint));
    }
    pipeline.identity(&setup.model.gguf, corpus, entries)
}

/// An output without a record of its chunks may have been given this run's already, which only a change in its
/// content shows.
fn unrecorded_output(in_files: &InFiles) -> Option<String> {
    let output = in_files.output.as_ref()?;
    if !in_files.merged.provenance.runs.is_empty() {
        None
    } else if in_files.added == 0 {
        Some(output.fingerprint.clone())
    } else {
        Some(in_files.merged.fingerprint())
    }
}

/// If this model has a checkpoint of other chunks, says how to keep its work.
fn with_way_to_sums(error: anyhow::Error, setup: &Setup, mut identity: Identity) -> anyhow::Error {
    let [model, chunks] =
        ["model", CHUNKS_IN_IDENTITY].map(|name| Identity::from_iter(identity.remove_entry(name)));
    let stored = StoredCheckpoint::all_beside(setup.job.output.path());
    let has_other_chunks =
        |stored: &&StoredCheckpoint| stored.is_of(&model) && !stored.is_of(&chunks);
    match stored.iter().find(has_other_chunks) {
        Some(StoredCheckpoint { path, .. }) => anyhow!(
            "{error:#}. A new release may cut the same data differently. To write its finished chunks as an imatrix: \
             lim-imatrix -m {} --in-file {} -o finished.dat",
            shell_path(&setup.model.gguf.path().to_string_lossy()),
            shell_path(&path.to_string_lossy())
        ),
        None => error,
    }
}

fn describe(state: &State, request: &Request) -> String {
    let mut words = format!(
        "{} chunks of {} are done",
        state.findings.totals.chunks,
        request.chunks.len()
    );
    let (done, total) = state.probe_work(request);
    if state.findings.is_probing(request) && total > 0.0 {
        words += &format!(", and {:.0}% of the probing", 100.0 * done / total);
    }
    if let Some(stage) = state.stage() {
        words += &format!(", with a wave at layer {stage}");
    }
    words
}

/// The arithmetic that a checkpoint of this model and these chunks began with, on whatever CPU.
pub fn stored_arithmetic(
    pipeline: &Pipeline,
    job: &Calibration,
    model: &Model,
    corpus: &Corpus,
) -> Result<Option<Arithmetic>> {
    let stored = StoredCheckpoint::all_beside(job.output.path());
    if !pipeline.settings.resumes || stored.is_empty() {
        return Ok(None);
    }
    let mut identity = pipeline.identity(&model.gguf, corpus, [])?;
    identity.remove(ROPE_IN_IDENTITY);
    Ok([Arithmetic::I16, Arithmetic::I8]
        .into_iter()
        .find(|arithmetic| {
            identity.insert(PRECISION_IN_IDENTITY.into(), arithmetic.name().into());
            stored.iter().any(|checkpoint| checkpoint.is_of(&identity))
        }))
}

/// Whether the checkpoints were begun without an entry for the output matrix, whose sums cannot be made up.
pub fn checkpoint_lacks_output(job: &Calibration) -> bool {
    let without_entry = Identity::from([(OUTPUT_IN_IDENTITY.into(), "off".into())]);
    let stored = StoredCheckpoint::all_beside(job.output.path());
    !stored.is_empty() && stored.iter().all(|it| it.is_of(&without_entry))
}
