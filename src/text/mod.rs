//! Text files to chunks of token ids.

mod chunking;
mod encoding;
mod escapes;
mod source;
mod tokenizer;

pub use chunking::{ChunkOptions, Chunks, chunks};
pub use source::{Prefix, Text, TextSource};
pub use tokenizer::Tokenizer;
