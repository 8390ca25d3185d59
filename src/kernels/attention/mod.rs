//! Attention in `f32`, with memory linear in the length of a sequence.
//!
//! For each query, over the keys `j` that it sees:
//!
//! ```text
//! score[j] = query . key[j], or cap * tanh(query . key[j] / cap), less slope * distance
//! out      = sum of exp(score[j]) * value[j] / (sum of exp(score[j]) + exp(sink))
//! ```
//!
//! The keys are those of tokens, and may also be those of pools of tokens.
//!
//! A task packs the keys and values of one KV head of one sequence. Blocks of queries then go
//! through both products with the kernel's tiles.

mod block;
mod run;
mod shape;

pub use shape::{AttentionShape, HeadLayout, HeadSource, PooledKeys};
