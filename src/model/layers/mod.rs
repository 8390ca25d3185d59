//! The operators that stages are made of. Each is bound from a plain description.

mod blend;
mod connection;
pub mod embedding;
mod ffn;
pub mod head;
pub mod layer;
mod layer_input;
mod mixer;
mod ngram;
pub mod norm;
pub mod rope;
mod sublayer;
