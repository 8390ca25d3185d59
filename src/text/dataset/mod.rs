//! Data sets: files of records, or folders of such files or of texts.

mod chunker;
mod fields;
mod folder;
mod interleave;
mod json;
mod parquet;
mod records;
mod splits;
mod table;

pub use chunker::{RecordChunker, RecordOptions, Remarks};
pub use folder::Dataset;
pub use interleave::DatasetChunks;
