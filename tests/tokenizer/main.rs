//! Tokenizers, calibration text and chunks.

mod chunking;
mod ids;
mod oracle;
mod properties;
mod samples;
mod text;
mod vocabularies;
