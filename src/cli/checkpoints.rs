//! What all long jobs say about their checkpoints.

use crate::engine::{Checkpoints, Snapshot, StoredCheckpoint};
use crate::kernels::Arithmetic;

/// A checkpoint holds the fingerprint of its chunks under this name.
pub const CHUNKS_IN_IDENTITY: &str = "text or choice of chunks";
pub const REWRITTEN_MODEL: &str = "the model's file has been written or copied since the checkpoint; its keys and \
    samples of its weights are the same, but if any weight was changed, start again without --resume";

/// A checkpoint's identity holds this name.
pub fn precision_name(arithmetic: Arithmetic) -> &'static str {
    match arithmetic {
        Arithmetic::F32 => "f32",
        Arithmetic::I16 => "i16",
    }
}

/// Writes a checkpoint, and says how that went. `flags` are those that would get the job going again.
pub fn keep(checkpoints: &mut Checkpoints, snapshot: &dyn Snapshot, flags: &str) -> String {
    match checkpoints.save(snapshot) {
        Ok(path) => format!(
            "the same command with {flags} goes on from {}",
            path.display()
        ),
        Err(error) => format!("{error:#}"),
    }
}

/// Says how to go on from each checkpoint that a run without `--resume` finds.
pub fn warnings_about_kept(checkpoints: &Checkpoints) -> Vec<String> {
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
