//! How a caller describes a product: which weights, which rows, and where the results go.

use std::ops::Range;

use crate::kernels::activation::Activation;

/// A weight matrix in any storage. Row `r` gives column `r` of a product's result.
pub trait RowSource: Sync {
    fn rows(&self) -> usize;

    /// Writes `rows` to `out`, `width` values each and `stride` apart.
    fn decode(&self, rows: Range<usize>, out: &mut [f32], stride: usize);

    /// Tells the source that it has just decoded `rows`, so that it can let go of their pages.
    fn finished(&self, _rows: Range<usize>) {}
}

/// Sends one row of the operand to one row of the result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub input: u32,
    pub output: u32,
    /// Under [`Finish::Add`], the row is multiplied by this before it is added.
    pub weight: f32,
}

/// Weights whose product is multiplied by `scale` and then gets `bias`.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub weights: &'a dyn RowSource,
    pub scale: f32,
    pub bias: Option<&'a [f32]>,
}

/// One weight matrix, or a gate with its `up`, and the rows that go through it.
pub struct Part<'a> {
    pub factor: Factor<'a>,
    /// Under [`Finish::Activate`], the activated result is multiplied by the product with these.
    pub up: Option<Factor<'a>>,
    pub routes: &'a [Route],
    /// The part's results start at this column of the result.
    pub column: usize,
    /// If this is set, the part is multiplied in `f32`, whatever the operand's arithmetic.
    pub exact: bool,
}

impl Part<'_> {
    /// The weight matrices in this part, which share a panel equally.
    pub(super) fn factor_count(&self) -> usize {
        if self.up.is_some() { 2 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Store,
    Activate(Activation),
    /// Adds to the result, in the order of the parts.
    Add,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProductError {
    NonFiniteWeights { part: usize, in_up: bool },
    Stopped,
}
