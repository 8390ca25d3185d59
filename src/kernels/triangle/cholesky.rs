//! Factors a symmetric matrix as H = Uᵀ·U, in `f32`, one band of rows at a time.
//!
//! nalgebra factors the block on the diagonal. The rest of the band follows by substitution, and
//! its outer products are then subtracted from all later rows. That is nearly all of the work, and
//! runs in the tiles.

use nalgebra::DMatrix;

use super::Triangle;
use super::gram::{PackedColumns, gram_bytes};
use crate::kernels::{Arithmetic, Compute, parallel, vectorized};

/// Rows in a band. The result's bits depend on it, so it is the same for any number of threads.
const BAND_ROWS: usize = 96;
/// Columns whose sums the substitution keeps in registers.
const PIECE_COLUMNS: usize = 64;

/// Turns H into U, and any extra columns C into U⁻ᵀ·C. Gives `None` if H is not positive definite, and after a stop.
pub fn cholesky(compute: Compute, mut matrix: Triangle) -> Option<Triangle> {
    let mut rows = matrix.rows_mut();
    let mut later = &mut rows[..];
    while !later.is_empty() {
        let band = later.split_off_mut(..BAND_ROWS.min(later.len()))?;
        let len = band.len();
        let block = DMatrix::from_fn(len, len, |row, column| {
            f64::from(band[row.min(column)][row.abs_diff(column)])
        });
        let lower = block.cholesky()?.unpack();

        let mut rests = vec![]; // (len, later rows)
        for (index, row) in band.iter_mut().enumerate() {
            let (in_block, rest) = row.split_at_mut(len - index);
            for (column, value) in (index..).zip(in_block) {
                *value = lower[(column, index)] as f32;
            }
            rests.push(rest);
        }
        if !rests[0].is_empty() {
            substitute(&lower, &mut rests);
            let rests: Vec<&[f32]> = rests.iter().map(|rest| &**rest).collect();
            PackedColumns::new(compute, Arithmetic::F32, &rests).add_to(later, -1.0);
        }
        if compute.is_stopped() {
            return None;
        }
    }
    Some(matrix)
}

/// The most workspace bytes that [`cholesky`] takes, besides the matrix.
pub fn cholesky_bytes(size: usize) -> usize {
    gram_bytes(size, BAND_ROWS)
}

/// Replaces `rows` by lower⁻¹ · rows.
fn substitute(lower: &DMatrix<f64>, rows: &mut [&mut [f32]]) {
    let len = rows.len();
    let factors: Vec<f32> = lower
        .transpose()
        .iter()
        .map(|&value| value as f32)
        .collect(); // (len, len)
    let mut pieces: Vec<Vec<&mut [f32]>> = vec![];
    pieces.resize_with(rows[0].len().div_ceil(PIECE_COLUMNS), Vec::new);
    for row in rows {
        for (piece, part) in pieces.iter_mut().zip(row.chunks_mut(PIECE_COLUMNS)) {
            piece.push(part);
        }
    }
    parallel::for_each(pieces, |piece| {
        let mut solved = [[0.0; PIECE_COLUMNS]; BAND_ROWS];
        for (solved, part) in solved.iter_mut().zip(&piece) {
            solved[..part.len()].copy_from_slice(part);
        }
        vectorized(
            #[inline(always)]
            || {
                for (index, factors) in factors.chunks_exact(len).enumerate() {
                    let mut values = solved[index];
                    for (earlier, factor) in solved[..index].iter().zip(factors) {
                        for (value, earlier) in values.iter_mut().zip(earlier) {
                            *value -= factor * earlier;
                        }
                    }
                    for value in &mut values {
                        *value /= factors[index];
                    }
                    solved[index] = values;
                }
            },
        );
        for (solved, part) in solved.iter().zip(piece) {
            part.copy_from_slice(&solved[..part.len()]);
        }
    });
}
