//! What a job asks of memory and time, however it is cut into waves.

use crate::kernels::{Matrix, Spill};
use crate::model::{Footprint, Model};

/// Each row has a few small records outside the workspace: its token, owner, routes and prediction.
const RECORD_BYTES_PER_ROW: usize = 128;
/// The same for each expert that it is routed to.
const RECORD_BYTES_PER_CHOICE: usize = 64;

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
    /// Whether the wave's matrices may lie in files, since there is no smaller wave.
    pub may_spill: bool,
    /// Bytes per row of a wave that stay in memory even then.
    pub record_bytes: usize,
    /// Bytes per row of the stream's widest matrix.
    pub stream_row_bytes: usize,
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
            may_spill: false,
            record_bytes: RECORD_BYTES_PER_ROW
                + RECORD_BYTES_PER_CHOICE * model.experts_per_token(),
            stream_row_bytes: model
                .stream_widths()
                .map(Matrix::<f32>::row_bytes)
                .max()
                .unwrap_or(0),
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

    /// The needs with the wave's matrices in files.
    pub(super) fn spilled(&self) -> Self {
        let mut needs = self.clone();
        needs.footprint.per_wave_row = self.record_bytes;
        // A product writes a whole batch before any of it is released.
        needs.footprint.per_batch_row += self.stream_row_bytes;
        needs.footprint.per_thread.scratch += Spill::BYTES_PER_THREAD;
        needs.fixed_bytes += Spill::SHARED_BYTES;
        needs
    }

    pub(super) fn wave_bytes(&self, rows: usize) -> usize {
        rows * self.footprint.per_wave_row
    }

    pub(super) fn batch_bytes(&self, rows: usize) -> usize {
        rows * self.footprint.per_batch_row
    }
}
