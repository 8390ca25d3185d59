//! Data sets: files of records, or folders of such files or of texts.

mod cutter;
mod files;
mod json;
mod parquet;
mod records;

pub use cutter::RecordCutter;
pub use files::Dataset;
pub use records::Records;
