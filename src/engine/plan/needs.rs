//! What a job asks of memory and time, however it is cut into waves.

use crate::model::{Footprint, Model};

/// Each row has a few small records outside the workspace: its token, owner, routes and prediction.
const RECORD_BYTES_PER_ROW: usize = 128;

#[derive(Clone, Debug)]
pub struct Needs {
    pub footprint: Footprint,
    /// Multiply-adds per row.
    pub work: f64,
    /// How many times as fast as in 16 bits those are. Decoding the weights is no faster.
    pub speedup: usize,
    /// Tokens in the longest sequence.
    pub context: usize,
    /// Rows of the whole job, and so of its largest possible wave.
    pub rows: usize,
    /// Rows of the smallest possible wave.
    pub least_rows: usize,
    /// Rows below which a wave wastes work, for reasons of the job's own.
    pub efficient_rows: usize,
    /// The smallest wave in words, for the error when it does not fit.
    pub least_wave: &'static str,
    /// What the user can do then.
    pub remedy: &'static str,
    pub model_bytes: usize,
    /// Values in all tensors.
    pub weights: f64,
    pub layers: usize,
    /// Heap bytes that do not grow with the wave, such as sums.
    pub fixed_bytes: usize,
    /// Workspace bytes that do not grow with the wave.
    pub fixed_workspace_bytes: usize,
    /// Bytes of the longest stored row of weights.
    pub stored_row_bytes: usize,
}

impl Needs {
    /// The needs of a plain forward pass over chunks with so many `rows` in all.
    pub fn of_model(model: &Model, rows: usize) -> Self {
        let tensors = model.gguf.tensors();
        let mut footprint = model.footprint();
        footprint.per_wave_row += RECORD_BYTES_PER_ROW;
        let row_sizes = tensors
            .iter()
            .filter_map(|tensor| tensor.ty.row_bytes(*tensor.shape.first()?));
        Self {
            footprint,
            work: model.work(),
            speedup: 1,
            context: model.context,
            rows,
            least_rows: model.context,
            efficient_rows: 0,
            least_wave: "one chunk",
            remedy: "a smaller -c needs less",
            model_bytes: model.gguf.file_bytes() as usize,
            weights: tensors
                .iter()
                .map(|tensor| tensor.shape.iter().product::<usize>() as f64)
                .sum(),
            layers: model.layers.len(),
            fixed_bytes: 0,
            fixed_workspace_bytes: 0,
            stored_row_bytes: row_sizes.max().unwrap_or(0),
        }
    }

    pub(super) fn wave_bytes(&self, rows: usize) -> usize {
        rows * self.footprint.per_wave_row
    }

    pub(super) fn batch_bytes(&self, rows: usize) -> usize {
        rows * self.footprint.per_batch_row
    }
}
