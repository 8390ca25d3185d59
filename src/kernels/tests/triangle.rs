//! Outer products, their factor and error feedback, against the formulas in `f64`.

use super::support::{WORKSPACE, compute, exact_dot, fastest, kernels, matrix, noise};
use crate::kernels::*;

/// Neighbouring columns are alike, and their sizes span six powers of ten.
fn inputs(rows: usize, width: usize) -> Matrix {
    matrix(rows, width, |row, column| {
        let value = noise(1, row * width + column) + noise(2, row * width + column / 4);
        value * 10_f32.powi(column as i32 % 7 - 3)
    })
}

fn add(compute: Compute, sums: &mut Triangle, inputs: &Matrix) {
    add_gram(compute, sums, &Vec::from_iter(inputs.iter_rows()), 50);
}

fn zeros(size: usize) -> Triangle {
    Triangle::from_rows(&WORKSPACE, size, |_, row| row.fill(0.0))
}

fn damped_hessian(width: usize) -> Triangle {
    let mut hessian = zeros(width);
    add(compute(fastest()), &mut hessian, &inputs(100, width));
    hessian.update(|_, row| row[0] *= 1.1);
    hessian
}

/// Compares each entry with `expected`, in units of the geometric mean of its two diagonal entries.
fn assert_close(found: &Triangle, tolerance: f64, expected: impl Fn(usize, usize) -> f64) {
    let roots: Vec<_> = (0..found.size())
        .map(|index| expected(index, index).sqrt())
        .collect();
    for row in 0..found.size() {
        for (column, &value) in (row..).zip(found.row(row)) {
            let error = (f64::from(value) - expected(row, column)).abs();
            assert!(
                error <= tolerance * roots[row] * roots[column],
                "{row}, {column}: {value}"
            );
        }
    }
}

#[test]
fn outer_products_add_up_in_any_shape() {
    for (rows, width) in [(1, 1), (7, 33), (64, 300)] {
        let inputs = inputs(rows, width);
        let columns = matrix(width, rows, |column, row| inputs.row(row)[column]);
        // Each arithmetic would miss the tolerance of the next.
        for (arithmetic, tolerance) in Arithmetic::ALL.into_iter().zip([1e-2, 1e-4, 1e-6]) {
            for kernel in kernels() {
                let compute = Compute {
                    arithmetic,
                    ..compute(kernel)
                };
                let mut sums = zeros(width);
                add(compute, &mut sums, &inputs);
                add(compute, &mut sums, &inputs);
                assert_close(&sums, tolerance, |a, b| {
                    2.0 * exact_dot(columns.row(a), columns.row(b))
                });
            }
        }
    }
}

#[test]
fn the_factor_gives_the_matrix_back() {
    for size in [1, 96, 97, 230] {
        for kernel in kernels() {
            let factor = cholesky(compute(kernel), damped_hessian(size)).unwrap();
            let columns = matrix(size, size, |column, row| {
                if row <= column {
                    factor.symmetric_at(row, column)
                } else {
                    0.0
                }
            });
            assert_close(&damped_hessian(size), 1e-5, |a, b| {
                exact_dot(columns.row(a), columns.row(b))
            });
        }
    }
}

#[test]
fn a_matrix_that_is_not_positive_definite_has_no_factor() {
    let mut hessian = damped_hessian(200);
    hessian.update(|index, row| row[0] *= if index == 150 { 0.01 } else { 1.0 });
    assert!(cholesky(compute(fastest()), hessian).is_none());
    assert!(cholesky(compute(fastest()), zeros(10)).is_none());
}

/// If a run's errors were minus its aims, its part of U·e would be zero. The width takes several rounds.
#[test]
fn each_run_aims_to_cancel_the_errors_before_it() {
    const WIDTH: usize = 1192;
    let factor = Triangle::from_rows(&WORKSPACE, WIDTH, |index, row| {
        row.iter_mut()
            .enumerate()
            .for_each(|(offset, value)| *value = 0.1 * noise(index, offset));
        row[0] += 1.0;
    });
    let errors = matrix(PANEL_ROWS, WIDTH, |lane, column| {
        noise(3, lane * WIDTH + column)
    });
    let probes = inputs(101, WIDTH);
    let mut expected_energy = 0.0;
    for probe in probes.iter_rows() {
        expected_energy += errors
            .iter_rows()
            .map(|row| exact_dot(probe, row).powi(2))
            .sum::<f64>();
    }
    for (kernel, run_len) in kernels().flat_map(|kernel| [(kernel, 1), (kernel, 8)]) {
        let mut panel = ErrorPanel::new(compute(kernel), WIDTH);
        let mut next_end = WIDTH;
        panel.round_all(&factor, run_len, &mut |first, aims: &mut [ColumnValues]| {
            assert_eq!(first + run_len, next_end);
            next_end = first;
            for lane in [0, 21, 42, PANEL_ROWS - 1] {
                let mut ideal = errors.row(lane).to_vec();
                for (column, aims) in (first..).zip(&*aims) {
                    ideal[column] = -aims[lane];
                }
                for row in first..first + run_len {
                    assert!(
                        exact_dot(factor.row(row), &ideal[row..]).abs() < 1e-4,
                        "{} at {row}",
                        kernel.name()
                    );
                }
            }
            for (column, values) in (first..).zip(aims) {
                *values = std::array::from_fn(|lane| errors.row(lane)[column]);
            }
        });
        assert_eq!(next_end, 0);
        assert!((panel.energy(&probes) / expected_energy - 1.0).abs() < 1e-4);
    }
}
