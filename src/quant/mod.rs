//! ggml tensor types: their sizes and their decoders.

mod bits;
mod decoder;
mod grids;
mod i_quants;
mod k_quants;
mod simple;
mod types;

pub use decoder::Decoder;
pub use types::{Dialect, GgmlType};
