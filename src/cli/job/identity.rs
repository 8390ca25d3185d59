//! What makes a checkpoint this job's. Released files hold these names and values, so they must never change.

use super::setup::Setup;
use crate::cli::checkpoints::{CHUNKS_IN_IDENTITY, precision_name};
use crate::cli::in_files::InFiles;
use crate::cli::inputs;
use crate::engine::{Identity, UNSET};
use crate::imatrix::chunks_fingerprint;
use crate::jobs::Shard;

pub const OUTPUT_IN_IDENTITY: &str = "setting of --process-output";

pub fn identity(setup: &Setup) -> Identity {
    let request = setup.request();
    let Shard {
        corpus,
        number,
        count,
    } = &setup.shard;
    let switch = |is_on: bool| if is_on { "on" } else { "off" }.to_owned();
    let sensitivity = match request.probes {
        Some(_) => format!("effort {}", setup.flags.scores.probe_effort),
        None => switch(false),
    };
    let nextn = if setup.model.predictions.is_empty() {
        UNSET
    } else {
        "on"
    };
    let mut entries = vec![
        ("model", setup.summary.fingerprint.clone()),
        ("chunk size", corpus.chunk_size.to_string()),
        (CHUNKS_IN_IDENTITY, chunks_fingerprint(&corpus.chunks)),
        ("shard", format!("{number}/{count}")),
        ("precision", precision_name(setup.arithmetic).to_owned()),
        (
            "RoPE setting",
            inputs::rope_overrides(&setup.flags.rope).describe(),
        ),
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
    entries
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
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
