//! The jobs that the engine's driver runs: calibrating, probing, evaluating and refining.

mod calibrate;
mod checkpoint;
mod copies;
mod evaluate;
mod plain;
mod probe;
mod refine;
mod request;
mod shard;
mod state;

pub use calibrate::balancing::{Balances, BalancingJob};
pub use calibrate::export::{entry_names, to_imatrix};
pub use calibrate::job::{CalibrationJob, Listener, Setback};
pub use checkpoint::StateSnapshot;
pub use checkpoint::checkpoint_progress;
pub use checkpoint::read::{Restored, restore};
pub use checkpoint::salvage::imatrix_from_checkpoint;
pub use copies::origin::{BASE_KEY, check_made_from, names_its_base};
pub use copies::pairs::TensorPair;
pub use copies::{Overrides, open_each_once};
pub use evaluate::{EvaluationJob, EvaluationRequest, EvaluationState, ModelRun};
pub use plain::PlainQuantizer;
pub use probe::job::ProbeJob;
pub use probe::set::{ProbeResult, ProbeSet};
pub use refine::destinations::Destinations;
pub use refine::job::RefineJob;
pub use refine::judge::{Judge, NoVerdict, publish};
pub use refine::request::{RefineRequest, Refinement};
pub use refine::split::ChunkSplit;
pub use refine::state::{Kept, Outcomes, RefineSnapshot, RefineState, RefineWave, Verdict};
pub use request::Request;
pub use shard::Shard;
pub use state::{Findings, State};
