//! ggml tensor types: their sizes, their decoders and codebooks, and which tensors get quantized.

mod bits;
mod codebook;
mod decoder;
mod encoders;
mod grids;
mod i_quants;
mod ik;
mod interleaved;
mod k_quants;
mod quantizable;
mod scaling;
mod simple;
mod types;

pub use codebook::{Codebook, GRID_RUN, GroupScale, Levels, PointGrid, SCALE_GROUP};
pub use decoder::{Decoder, StoredRows};
pub use encoders::MINUS;
pub use quantizable::{is_quantizable, is_quantizable_by_ik, is_quantizable_in};
pub use scaling::{BlockScales, MOST_GROUPS, Scaling};
pub use types::{Dialect, GgmlType};
