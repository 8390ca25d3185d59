//! The importance matrix, its merging and its two file formats.

mod comparison;
mod dat;
mod entry;
mod files;
mod fingerprint;
mod fit;
mod format;
mod gguf;
mod layout;
mod matrix;
mod merge;
mod messages;
mod model_id;
mod provenance;
mod scores;
mod statistics;
mod stored;
#[cfg(test)]
mod tests;

pub use comparison::{Comparison, EntryDifference, ExpertCoverage};
pub use entry::Entry;
pub use fingerprint::{chunk_digest, chunks_fingerprint, model_fingerprint, model_id};
pub use fit::Fitting;
pub use format::Format;
pub use matrix::{Imatrix, Unchecked};
pub use messages::{abridged, printable};
pub use model_id::{Kinship, ModelId};
pub use provenance::{Provenance, RunRecord};
pub use scores::StoredScores;
pub use statistics::{LayerAverages, Statistics, layer_averages};
