//! The numerical core: matrix products, attention, scans, triangular matrices and elementwise
//! functions, with the memory and the threads that they run on.
//!
//! No result depends on the number of threads or on which rows are computed together.
#![allow(unsafe_code)]

mod activation;
mod arithmetic;
mod attention;
pub mod balance;
mod gemm;
mod hadamard;
pub mod math;
mod matrix;
pub mod parallel;
mod scan;
mod scratch;
mod select;
mod shared;
mod simd;
mod spill;
#[cfg(test)]
mod tests;
mod tile;
mod triangle;
mod workspace;

use std::sync::atomic::{AtomicBool, Ordering};

pub use activation::Activation;
pub use arithmetic::{Arithmetic, round_row};
pub use attention::*;
pub use gemm::*;
pub use matrix::Matrix;
pub use scan::*;
pub use scratch::Scratch;
pub use simd::{prefetch, vectorized};
pub use spill::Spill;
pub use tile::{Kernel, Tile};
pub use triangle::*;
pub use workspace::{ThreadBytes, Workspace};

/// What every operator needs besides its inputs.
#[derive(Clone, Copy)]
pub struct Compute<'a> {
    pub kernel: Kernel,
    /// The arithmetic of weight products and Hessians. All else is in `f32`, but for attention's scores.
    pub arithmetic: Arithmetic,
    pub workspace: &'a Workspace,
    /// A request to stop, after which operators return early with incomplete results.
    pub stop: &'a AtomicBool,
}

impl Compute<'_> {
    pub fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}
