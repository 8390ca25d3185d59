//! Some sequences on their way through one stage. Operators do all their products through a [`Pass`].
//!
//! A weight can only be multiplied with an [`Input`] of its own site, and a pass shows each input to
//! the observer as it makes it. So no operator can forget to have one recorded.

mod deferred;
mod input;
mod observer;
mod product;
mod viewpoint;

pub use self::deferred::{KeptInputs, Without};
pub use self::input::*;
pub use self::observer::*;
pub use self::product::Multiplication;
pub use self::viewpoint::*;
use super::stream::{Batch, Sequences};
use crate::gguf::FileChanged;
use crate::kernels::{AttentionShape, Compute, HeadLayout, HeadSource, Matrix};

pub struct Pass<'a> {
    pub compute: Compute<'a>,
    /// The most rows that go through a mixer or a dense FFN at once. No result depends on it.
    pub batch_rows: usize,
    pub sequences: &'a Sequences,
    pub observer: &'a mut dyn Observer,
    pub viewpoint: &'a dyn Viewpoint,
}

/// How much of a layer's work is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    Result,
    /// Nothing reads the result, so the work may end once the observer has seen the last input.
    InputsOnly,
}

/// Why a pass has ended early.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Halt {
    /// The stop flag was set.
    Stopped,
    /// NaN or infinity in a tensor's weights, or else in its input.
    NotFinite {
        tensor: String,
        in_weights: bool,
        sequence: usize,
    },
    /// The model's file has changed since it was opened.
    Changed(FileChanged),
    /// An error outside the pass, such as a failed write.
    Failed(String),
}

impl Halt {
    pub fn failed(error: anyhow::Error) -> Self {
        Self::Failed(format!("{error:#}"))
    }

    /// Maps the sequence's index within the pass to its number in the job.
    pub fn renumbered(mut self, number: impl FnOnce(usize) -> usize) -> Self {
        if let Self::NotFinite { sequence, .. } = &mut self {
            *sequence = number(*sequence);
        }
        self
    }
}

impl Pass<'_> {
    /// The same pass with another observer.
    pub fn observed_by<'a>(&'a self, observer: &'a mut dyn Observer) -> Pass<'a> {
        Pass { observer, ..*self }
    }

    pub(super) fn batches(&self) -> Vec<Batch> {
        self.sequences.batches(self.batch_rows)
    }

    /// Takes a matrix whose content is unspecified until it is written.
    pub fn matrix(&self, rows: usize, columns: usize) -> Matrix {
        self.compute.workspace.matrix(rows, columns)
    }

    /// Takes a matrix and fills its rows in parallel.
    pub fn matrix_from_rows(
        &self,
        rows: usize,
        columns: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Matrix {
        self.compute.workspace.matrix_from_rows(rows, columns, fill)
    }

    /// Takes a matrix with a row for each row of the wave. Its content is unspecified until it is written.
    pub fn wave_matrix(&self, columns: usize) -> Result<Matrix, Halt> {
        let matrix = self
            .compute
            .workspace
            .wave_matrix(self.sequences.rows(), columns);
        matrix.map_err(Halt::failed)
    }

    /// Takes such a matrix and fills its rows in parallel.
    pub fn wave_from_rows(
        &self,
        columns: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Result<Matrix, Halt> {
        let mut matrix = self.wave_matrix(columns)?;
        matrix.update(0..matrix.rows(), fill);
        Ok(matrix)
    }

    pub(super) fn wave_of_zeros(&self, columns: usize) -> Result<Matrix, Halt> {
        self.wave_from_rows(columns, |_, row| row.fill(0.0))
    }

    /// Runs attention within each sequence of the batch.
    pub(super) fn attend(
        &self,
        shape: AttentionShape,
        batch: &Batch,
        source: &impl HeadSource,
        layout: HeadLayout,
    ) -> Result<Matrix, Halt> {
        shape
            .run(self.compute, &batch.sequences, source, layout)
            .ok_or(Halt::Stopped)
    }
}
