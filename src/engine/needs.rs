//! What a job asks of memory and time, however it is cut into waves.

use crate::model::{Footprint, Model};

/// Each row has a few small records outside the workspace: its token, owner, routes and prediction.
const RECORD_BYTES_PER_ROW: usize = 128;

#[derive(Clone, Debug)]
pub struct Needs {
    pub footprint: Footprint,
    /// This counts the multiply-adds for one token.
    pub work: f64,
    /// No sequence has more tokens than this.
    pub context: usize,
    pub tokens: usize,
    /// Whether all chunks must be in one wave.
    pub is_one_wave: bool,
    pub model_bytes: usize,
    /// This counts the values in all tensors.
    pub weights: f64,
    pub layers: usize,
    /// This memory does not depend on the size of a wave, and holds things such as sums.
    pub fixed_bytes: usize,
    /// This is more such memory, but taken from the workspace.
    pub fixed_workspace_bytes: usize,
    /// A row of a wave of chunks takes this much more than one of probes.
    pub chunk_row_bytes: usize,
    pub probes: usize,
    /// Each probe has this many rows, and so have the clean sequences that go with any wave of probes.
    pub probe_rows: usize,
    /// This is the longest stored row. Each thread reads many before it can let go of them.
    pub stored_row_bytes: usize,
}

impl Needs {
    /// Covers the forward pass alone.
    pub fn of_model(model: &Model, tokens: usize) -> Self {
        let tensors = model.gguf.tensors();
        let mut footprint = model.footprint();
        footprint.per_wave_row += RECORD_BYTES_PER_ROW;
        let row_sizes = tensors
            .iter()
            .filter_map(|tensor| tensor.ty.row_bytes(*tensor.shape.first()?));
        Self {
            footprint,
            work: model.work(),
            context: model.context,
            tokens,
            is_one_wave: false,
            model_bytes: model.gguf.file_bytes() as usize,
            weights: tensors
                .iter()
                .map(|tensor| tensor.shape.iter().product::<usize>() as f64)
                .sum(),
            layers: model.layers.len(),
            fixed_bytes: 0,
            fixed_workspace_bytes: 0,
            chunk_row_bytes: 0,
            probes: 0,
            probe_rows: 0,
            stored_row_bytes: row_sizes.max().unwrap_or(0),
        }
    }

    pub(super) fn least_chunk_rows(&self) -> usize {
        if self.is_one_wave {
            self.tokens
        } else {
            self.context
        }
    }

    /// No wave can be smaller than its chunks allow, or than one probe with its clean sequences.
    pub(super) fn least_rows(&self) -> usize {
        self.least_chunk_rows().max(2 * self.probe_rows)
    }

    /// No wave can be larger than all chunks, or than all probes.
    pub(super) fn most_rows(&self) -> usize {
        self.tokens.max((1 + self.probes) * self.probe_rows)
    }

    pub(super) fn bytes_per_chunk_row(&self) -> usize {
        self.footprint.per_wave_row + self.chunk_row_bytes
    }

    pub(super) fn least_wave_bytes(&self) -> usize {
        let of_probes = self.least_rows() * self.footprint.per_wave_row;
        of_probes.max(self.least_chunk_rows() * self.bytes_per_chunk_row())
    }

    pub(super) fn batch_bytes(&self, rows: usize) -> usize {
        rows * self.footprint.per_batch_row
    }
}
