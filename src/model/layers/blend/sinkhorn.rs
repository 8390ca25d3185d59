//! Sinkhorn's iteration, which brings the sum of each row and column of a square matrix close to 1.
//!
//! ```text
//! M = softmax of each row + ε
//! then the columns, the rows, the columns and so on are divided by their sums + ε
//! ```

use crate::kernels::math;

/// Turns `matrix` from logits into M. The columns have `iterations` turns, and at least one.
#[inline(always)]
pub fn balance(matrix: &mut [f32], size: usize, iterations: usize, epsilon: f32) {
    for row in matrix.chunks_exact_mut(size) {
        let total = math::exponentiate(row, math::max(row));
        for value in row {
            *value = *value / total + epsilon;
        }
    }
    divide_columns(matrix, size, epsilon);
    for _ in 1..iterations {
        for row in matrix.chunks_exact_mut(size) {
            let total: f32 = row.iter().sum();
            math::scale(row, 1.0 / (total + epsilon));
        }
        divide_columns(matrix, size, epsilon);
    }
}

#[inline(always)]
fn divide_columns(matrix: &mut [f32], size: usize, epsilon: f32) {
    for column in 0..size {
        let total: f32 = (0..size).map(|row| matrix[row * size + column]).sum();
        let factor = 1.0 / (total + epsilon);
        for row in 0..size {
            matrix[row * size + column] *= factor;
        }
    }
}
