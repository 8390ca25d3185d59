//! The operators that stages are made of. Each is bound from a plain description.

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

use crate::kernels::ThreadBytes;

/// An upper bound, which a test compares with the workspace's high-water mark.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub per_wave_row: usize,
    pub per_batch_row: usize,
    pub per_thread: ThreadBytes,
}

impl Footprint {
    /// This part is followed by another, which reuses its memory.
    pub fn then(self, other: Self) -> Self {
        Self {
            per_wave_row: self.per_wave_row.max(other.per_wave_row),
            per_batch_row: self.per_batch_row.max(other.per_batch_row),
            per_thread: self.per_thread.max(other.per_thread),
        }
    }
}
