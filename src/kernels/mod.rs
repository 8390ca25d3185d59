//! Arithmetic: matrix products, attention, the delta rule and elementwise functions.
//!
//! No result depends on the number of threads or on which rows are computed together.
#![allow(unsafe_code)]

mod attention;
mod buffer;
mod delta;
pub mod math;
mod matrix;
mod operand;
mod pack;
mod panel;
mod product;
mod round;
mod shared;
mod simd;
mod strassen;
#[cfg(test)]
mod tests;
mod tile;

pub use attention::{Attention, HeadLayout, HeadSource};
pub use buffer::{Scratch, limit_pool};
pub use delta::{DeltaRule, DeltaStep};
pub use matrix::Matrix;
pub use operand::{Operand, SQUARES_BLOCK};
pub use pack::RowSource;
pub use product::{Factor, Finish, Part, Product, ProductError, Route};
pub use round::round_row;
pub use simd::{prefetch, vectorized};
pub use tile::{Arithmetic, Kernel, Tile};
