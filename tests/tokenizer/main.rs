//! Tokenizers, calibration text and chunks.

mod chunking;
mod ids;
mod oracle;
mod pieces;
mod properties;
mod samples;
mod text;
mod vocabularies;
