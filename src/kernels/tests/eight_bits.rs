//! The 8-bit product.

use super::support::{
    assert_same_bits, blocks, compute, exact_dot, fastest, kernels, matrix, multiply, noise, random,
};
use crate::kernels::tile::plain::PORTABLE;
use crate::kernels::*;

/// Rounds `values` to 8 bits, for inputs with these mean squares and weights with even ones.
fn in_8_bits(values: Matrix, input_squares: &[f32]) -> Operand {
    let width = values.columns();
    let balance = BalancedRows::new(0, balance::factors(input_squares, &vec![1.0; width]));
    let compute = Compute {
        arithmetic: Arithmetic::I8,
        ..compute(fastest())
    };
    let blocks = blocks(values.rows(), SQUARES_BLOCK);
    Operand::balanced(compute, values, &blocks, &|_, _| {}, vec![balance]).unwrap()
}

/// The root mean square of the errors, as a share of that of the exact results.
fn relative_error(operand: &Operand, weights: &Matrix) -> f64 {
    let found = multiply(fastest(), operand, (weights, None), Finish::Store).unwrap();
    let (mut error, mut energy) = (0.0, 0.0);
    for row in 0..found.rows() {
        for (column, &value) in found.row(row).iter().enumerate() {
            let exact = exact_dot(operand.values().row(row), weights.row(column));
            error += (f64::from(value) - exact).powi(2);
            energy += exact * exact;
        }
    }
    (error / energy).sqrt()
}

#[test]
fn the_error_is_that_of_8_bits_in_blocks_of_every_length() {
    for width in [32, 96, 576, 640, 2304] {
        let operand = in_8_bits(random(1, 20, width), &vec![1.0; width]);
        let error = relative_error(&operand, &random(2, 50, width));
        assert!((4e-3..1.3e-2).contains(&error), "{width}: {error}");
    }
}

#[test]
fn balancing_keeps_loud_columns_from_drowning_the_others() {
    // The weights do not hear the loud columns, so those only add to the step.
    let size = |column: usize| if column.is_multiple_of(64) { 40.0 } else { 1.0 };
    let weights = matrix(50, 512, |row, column| noise(row, column) / size(column));
    let error_with = |squares: Vec<f32>| {
        let values = matrix(20, 512, |row, column| {
            noise(row + 50, column) * size(column)
        });
        relative_error(&in_8_bits(values, &squares), &weights)
    };
    let balanced = error_with((0..512).map(|column| size(column) * size(column)).collect());
    let unbalanced = error_with(vec![1.0; 512]);
    assert!(
        balanced < 0.02 && unbalanced > 2.0 * balanced,
        "{balanced}, {unbalanced}"
    );
}

#[test]
fn rows_with_a_huge_value_stay_in_f32() {
    let spiked = |seed: usize, spiked_column| {
        matrix(16, 512, move |row, column| match column {
            7 | 8 => 1e6 * f32::from(column == spiked_column),
            _ => noise(seed + row, column),
        })
    };
    for (input_column, weight_column) in [(7, 0), (0, 8)] {
        let operand = in_8_bits(spiked(0, input_column), &[1.0; 512]);
        assert!(relative_error(&operand, &spiked(20, weight_column)) < 1e-5);
    }
}

#[test]
fn every_kernel_gives_the_same_bits() {
    // The last width takes several rounds.
    for width in [32, 96, 4352] {
        let operand = in_8_bits(random(1, 15, width), &vec![1.0; width]);
        let weights = random(2, 37, width);
        let product = |kernel| multiply(kernel, &operand, (&weights, None), Finish::Store).unwrap();
        let expected = product(PORTABLE);
        for kernel in kernels() {
            assert_same_bits(&product(kernel), &expected, kernel.name());
        }
    }
}

#[test]
fn every_kernel_rotates_by_the_hadamard_matrix() {
    for width in [32, 96, 192, 384, 1024] {
        let values: Vec<_> = (0..width).map(|column| noise(1, column)).collect();
        let rotated_by = |kernel: Kernel| {
            let mut row = values.clone();
            let peak = hadamard::transform(kernel.instructions(), &mut row);
            (row, peak)
        };
        let (row, peak) = rotated_by(PORTABLE);
        assert_eq!(peak, math::max_magnitude(&row));
        let len = hadamard::block_len(width);
        for (column, &found) in row.iter().enumerate() {
            let sign = |other: usize| 1.0 - 2.0 * ((column & other).count_ones() % 2) as f32;
            let signs: Vec<_> = (0..len).map(sign).collect();
            let expected = exact_dot(&values[column / len * len..], &signs);
            assert!((f64::from(found) - expected).abs() < 1e-4);
        }
        assert!(kernels().all(|kernel| rotated_by(kernel) == (row.clone(), peak)));
    }
}

#[test]
fn weights_that_are_not_finite_are_found() {
    let operand = in_8_bits(random(1, 3, 64), &[1.0; 64]);
    let weights = matrix(5, 64, |row, column| {
        if (row, column) == (4, 9) {
            f32::NAN
        } else {
            1.0
        }
    });
    assert!(multiply(fastest(), &operand, (&weights, None), Finish::Store).is_err());
}
