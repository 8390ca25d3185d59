//! Text files and data sets to chunks of token ids.

mod chat;
mod chunking;
mod corpus;
mod dataset;
mod documents;
mod encoding;
mod mixture;
mod reader;
mod source;
mod tokenizer;

pub use chat::{AnswerMarks, ChatTemplate, Conversation, TemplateTokens};
pub use chunking::{ChunkOptions, Chunks, chunks};
pub use corpus::{CalibrationData, Candidate, Corpus, DataRequest, Portion};
pub use documents::Marker;
pub use encoding::decode;
pub use mixture::Mixture;
pub use reader::{Prefix, Text};
pub use source::TextSource;
pub use tokenizer::Tokenizer;

/// Compiles a pattern that is part of the source.
fn regex(pattern: &str) -> regex::Regex {
    regex::Regex::new(pattern).expect("the pattern is valid")
}
