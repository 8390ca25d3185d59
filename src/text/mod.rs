//! Text files to chunks of token ids.

mod chunking;
mod corpus;
mod encoding;
mod escapes;
mod joined;
mod line_ends;
mod reader;
mod separator;
mod source;
mod tokenizer;

pub use chunking::{ChunkOptions, Chunks, chunks};
pub use corpus::Corpus;
pub use joined::{Prefix, Text};
pub use source::TextSource;
pub use tokenizer::Tokenizer;
