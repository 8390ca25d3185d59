//! ggml tensor types: their sizes, their decoders, and which tensors get quantized.

mod bits;
mod decoder;
mod grids;
mod i_quants;
mod ik;
mod interleaved;
mod k_quants;
mod quantizable;
mod rows;
mod simple;
mod types;

pub use decoder::Decoder;
pub use quantizable::{is_quantizable, is_quantizable_by_ik};
pub use rows::StoredRows;
pub use types::{Dialect, GgmlType};
