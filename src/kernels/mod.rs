//! Arithmetic: matrix products, attention, the delta rule and elementwise functions.
//!
//! No result depends on the number of threads or on which rows are computed together.
#![allow(unsafe_code)]

mod activation;
mod attention;
mod compute;
mod gemm;
pub mod math;
mod matrix;
pub mod parallel;
mod pool;
mod scan;
mod scratch;
mod select;
mod self_check;
mod shared;
mod simd;
#[cfg(test)]
mod tests;
mod thread_bytes;
mod tile;
mod triangle;
mod workspace;

pub use activation::Activation;
pub use attention::*;
pub use compute::Compute;
pub use gemm::driver::Product;
pub use gemm::operand::{Operand, PrepareRow, SQUARES_BLOCK};
pub use gemm::part::{Factor, Finish, Part, ProductError, Route, RowSource};
pub use gemm::round::round_row;
pub use matrix::Matrix;
pub use scan::*;
pub use scratch::Scratch;
pub use simd::{prefetch, vectorized};
pub use thread_bytes::ThreadBytes;
pub use tile::kernel::{Arithmetic, Kernel, Tile};
pub use triangle::*;
pub use workspace::Workspace;
