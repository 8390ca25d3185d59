//! The source of all large buffers, which counts how much is in use.

use bytemuck::Pod;

use super::matrix::Matrix;
use super::pool::{Buffer, PAGE_BYTES, Pool};

/// A handle that is cheap to clone. Buffers return to the workspace when they are dropped.
#[derive(Clone)]
pub struct Workspace {
    pool: Pool,
}

impl Default for Workspace {
    fn default() -> Self {
        Self::new(256 << 20)
    }
}

impl Workspace {
    /// Memory comes in pages, so a matrix under 64 KiB may take up to this much more than
    /// [`Matrix::row_bytes`] says.
    pub const MATRIX_SLACK_BYTES: usize = PAGE_BYTES;

    /// Idle buffers are kept only while they and the buffers in use fit in `idle_limit_bytes`
    /// together. A request is never refused.
    pub fn new(idle_limit_bytes: usize) -> Self {
        Self {
            pool: Pool::new(idle_limit_bytes),
        }
    }

    /// The most bytes that were in use at once, as rounded up by the pool. Idle buffers do not
    /// count.
    pub fn high_water_mark(&self) -> usize {
        self.pool.most_used_bytes()
    }

    /// Gives all idle buffers back to the system.
    pub fn release_idle(&self) {
        self.pool.release_idle();
    }

    /// The content is unspecified until it is written.
    pub fn matrix<T: Pod + Send + Sync>(&self, rows: usize, columns: usize) -> Matrix<T> {
        self.matrix_with_capacity(rows, columns, rows)
    }

    /// Reserves memory for `capacity` rows, so that matrices of varying height reuse one buffer.
    pub fn matrix_with_capacity<T: Pod + Send + Sync>(
        &self,
        rows: usize,
        columns: usize,
        capacity: usize,
    ) -> Matrix<T> {
        Matrix::in_pool(&self.pool, rows, columns, rows.max(capacity))
    }

    /// Fills the rows in parallel. `fill` gets each row with its index.
    #[track_caller]
    pub fn matrix_from_rows(
        &self,
        rows: usize,
        columns: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Matrix {
        let mut matrix = self.matrix(rows, columns);
        matrix.update(0..rows, fill);
        matrix
    }

    pub(super) fn buffer<T: Pod>(&self, len: usize) -> Buffer<T> {
        self.pool.take(len)
    }
}
