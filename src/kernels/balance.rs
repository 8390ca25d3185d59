//! Makes rows easy to round to 8 bits, by two changes that cancel in a product.
//!
//! ```text
//! x · w = R(x / s) · R(w ∘ s) / block       sₖ = ±√((aₖ + median a / 10) / (bₖ + median b / 10))
//! ```
//!
//! a and b are the root mean squares of the input's and the weights' columns, so both sides end up equally
//! uneven. The signs are fixed and random. R is a Hadamard transform in blocks, which spreads what is left of an
//! outlier over its block.

use super::hadamard::LEAST_BLOCK;

/// The longest row whose sum of products of ±127 fits in 32 bits. The sum of its own integers is exact in `f32`.
const MOST_WIDTH: usize = 1 << 17;

/// Whether rows of this width can be multiplied in 8 bits.
pub fn suits(width: usize) -> bool {
    (1..=MOST_WIDTH).contains(&width) && width.is_multiple_of(LEAST_BLOCK)
}

/// Gives the factors s for these mean squares of the columns, which must be positive.
pub fn factors(input_squares: &[f32], weight_squares: &[f32]) -> Vec<f32> {
    let pairs = padded_roots(input_squares).zip(padded_roots(weight_squares));
    let factor = |(column, (a, b)): (usize, (f32, f32))| sign(column) * (a / b).sqrt();
    pairs.enumerate().map(factor).collect()
}

/// ±1 by a hash of the column.
fn sign(column: usize) -> f32 {
    let bits = (column as u32 + 1).wrapping_mul(0x9E37_79B9);
    let bits = (bits ^ (bits >> 15)).wrapping_mul(0x85EB_CA6B);
    if bits >> 31 == 0 { 1.0 } else { -1.0 }
}

/// The padding keeps a column that is faint in the sample from being magnified without bound.
fn padded_roots(squares: &[f32]) -> impl Iterator<Item = f32> {
    let mut sorted = squares.to_vec();
    let (_, median, _) = sorted.select_nth_unstable_by(squares.len() / 2, f32::total_cmp);
    let padding = median.sqrt() / 10.0;
    squares.iter().map(move |square| square.sqrt() + padding)
}
