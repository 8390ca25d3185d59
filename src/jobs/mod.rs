//! The jobs that the engine's driver runs: calibrating, probing and evaluating.

mod calibrate;
mod checkpoint;
mod evaluate;
mod probe;
mod request;
mod shard;
mod state;

pub use calibrate::export::{entry_names, to_imatrix};
pub use calibrate::job::{CalibrationJob, Listener, Setback};
pub use checkpoint::header::checkpoint_progress;
pub use checkpoint::read::{Restored, restore};
pub use checkpoint::write::StateSnapshot;
pub use evaluate::{Evaluation, EvaluationJob};
pub use probe::job::ProbeJob;
pub use probe::set::{ProbeResult, ProbeSet};
pub use request::Request;
pub use shard::Shard;
pub use state::{Findings, State};
