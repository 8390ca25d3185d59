//! ggml tensor types: their sizes and their decoders.

mod types;

pub use types::{Dialect, GgmlType};
