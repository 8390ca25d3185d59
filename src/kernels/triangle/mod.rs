//! Symmetric and triangular matrices: sums of outer products, their factors, and rounding with such a factor.

mod cholesky;
mod feedback;
mod gram;
mod storage;

pub use cholesky::{cholesky, cholesky_bytes};
pub use feedback::{ColumnValues, ErrorPanel, PANEL_ROWS};
pub use gram::{add_gram, gram_bytes, gram_scratch_bytes};
pub use storage::Triangle;
