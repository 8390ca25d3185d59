//! Data sets: files of records, or folders of such files or of texts.

mod cutter;
mod fields;
mod folder;
mod json;
mod parquet;
mod records;
mod splits;
mod table;
mod turns;

pub use cutter::{RecordCutter, RecordOptions, Remarks};
pub use folder::Dataset;
pub use turns::DatasetChunks;
