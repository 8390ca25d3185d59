//! The operators of the forward pass. Each is bound from a description in `spec/`.

pub mod embedding;
mod ffn;
pub mod head;
pub mod layer;
mod mixer;
mod ngram;
pub mod norm;
mod per_layer_input;
mod residual;
pub mod rope;

use crate::kernels::{Operand, Product, ThreadBytes};

/// An upper bound on the workspace that a part of the model takes, from which waves are planned.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// Bytes per row of a wave.
    pub per_wave_row: usize,
    /// Bytes per row of a batch.
    pub per_batch_row: usize,
    pub per_thread: ThreadBytes,
}

impl Footprint {
    /// Bounds an operator that multiplies one input at a time, of at most `widest_input` channels, and holds
    /// `other_bytes` per row of a batch besides.
    pub(super) fn of_products(widest_input: usize, other_bytes: usize) -> Self {
        Self {
            per_wave_row: 0,
            per_batch_row: Operand::row_bytes(widest_input) + other_bytes,
            per_thread: Product::thread_bytes(widest_input),
        }
    }

    /// Combines two parts that run one after the other, and so reuse the same memory.
    pub fn then(self, other: Self) -> Self {
        Self {
            per_wave_row: self.per_wave_row.max(other.per_wave_row),
            per_batch_row: self.per_batch_row.max(other.per_batch_row),
            per_thread: self.per_thread.max(other.per_thread),
        }
    }
}
