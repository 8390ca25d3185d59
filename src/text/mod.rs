//! Text files and data sets to chunks of token ids.

mod chat;
mod chunking;
mod corpus;
mod data;
mod dataset;
mod documents;
mod encoding;
mod escapes;
mod joined;
mod line_ends;
mod mixture;
mod options;
mod prefixes;
mod reader;
mod sample;
mod separator;
mod source;
mod tokenizer;

pub use chat::{ChatTemplate, Conversation, TemplateTokens};
pub use chunking::{Chunks, chunks};
pub use corpus::{Corpus, Portion};
pub use data::{CalibrationData, DataRequest};
pub use encoding::decode;
pub use joined::{Prefix, Text};
pub use mixture::Mixture;
pub use options::ChunkOptions;
pub use sample::Candidate;
pub use separator::Marker;
pub use source::TextSource;
pub use tokenizer::Tokenizer;
