//! A tensor's name, shape, type and bytes.

use super::map::Span;
use crate::quant::GgmlType;

/// A tensor inside a mapped file.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// Sizes in ggml order, the row length first.
    pub shape: Vec<usize>,
    pub ty: GgmlType,
    pub data: Span,
}

impl Tensor {
    /// Counts the rows of all its matrices.
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }
}
