//! The plain product, its fallbacks to `f32`, and its checks.

use std::sync::atomic::AtomicBool;

use super::support::{
    assert_same_bits, compute, exact_dot, fastest, fastest_with_strassen, kernels, matrix,
    multiply, multiply_and_tell, noise, operand, part, random, routes,
};
use crate::kernels::tile::plain::{OTHER_SHAPES, PORTABLE};
use crate::kernels::*;

#[test]
fn products_match_f64_on_ragged_shapes() {
    for kernel in kernels() {
        for (rows, columns, width) in [
            (1, 1, 1),
            (7, 17, 33),
            (200, 113, 20),
            (13, 150, 1301),
            (3, 260, 2051),
        ] {
            let weights = random(1, columns, width);
            let up = random(2, columns, width);
            for (arithmetic, precision) in [(Arithmetic::I16, 1e-5), (Arithmetic::F32, 1e-7)] {
                let operand = operand(random(3, rows, width), arithmetic).unwrap();
                let [stored, added, gated] = [
                    (None, Finish::Store),
                    (None, Finish::Add),
                    (Some(&up), Finish::Activate(Activation::Silu)),
                ]
                .map(|(up, finish)| multiply(kernel, &operand, (&weights, up), finish).unwrap());
                let tolerance = 2.0 * precision * (width + 2) as f64;
                for (row, column) in
                    (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column)))
                {
                    let [gate, up] = [&weights, &up]
                        .map(|w| exact_dot(operand.values().row(row), w.row(column)));
                    let error = |found: &Matrix, expected: f64| {
                        (f64::from(found.row(row)[column]) - expected).abs()
                    };
                    let case = (kernel.name(), arithmetic, width, row, column);
                    assert!(error(&stored, gate) < tolerance, "{case:?}");
                    assert!(error(&added, 1.0 + 0.5 * gate) < tolerance, "{case:?}");
                    let allowed = 1.2 * tolerance * (1.0 + gate.abs() + up.abs());
                    assert!(
                        error(&gated, up * gate / (1.0 + (-gate).exp())) < allowed,
                        "{case:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn in_f32_no_product_multiplies_integers() {
    // In 16 bits, this shape would take Strassen's scheme.
    let operand = operand(random(1, 512, 1024), Arithmetic::F32).unwrap();
    let weights = random(2, 512, 1024);
    let kernel = fastest_with_strassen().floats_only();
    let found = multiply(kernel, &operand, (&weights, None), Finish::Store).unwrap();
    let expected = exact_dot(operand.values().row(511), weights.row(511));
    assert!((f64::from(found.row(511)[511]) - expected).abs() < 1e-4);
}

#[test]
fn parallel_rows_do_not_overflow() {
    // Equal values all round the same way, which is the worst case for the bound on the norm.
    for width in [1, 2, 3, 1000, 18_432, 70_001] {
        for size in [1e-25, 1.0, 1e15] {
            let weights = matrix(1, width, |_, _| -1.0);
            let operand = operand(matrix(1, width, |_, _| size), Arithmetic::I16).unwrap();
            let found = multiply(fastest(), &operand, (&weights, None), Finish::Store).unwrap();
            assert!(
                (found.row(0)[0] / size / width as f32 + 1.0).abs() < 0.01,
                "{width} x {size}"
            );
        }
    }
}

#[test]
fn a_huge_outlier_does_not_drown_the_other_channels() {
    let weights = matrix(
        20,
        512,
        |row, column| if column == 7 { 0.0 } else { noise(row, column) },
    );
    let values = matrix(8, 512, |row, column| {
        if (row, column) == (3, 7) {
            1e6
        } else {
            noise(row + 50, column)
        }
    });
    let operand = operand(values, Arithmetic::I16).unwrap();
    assert_eq!(
        (0..8)
            .filter(|&row| operand.has_outliers(row))
            .collect::<Vec<_>>(),
        [3]
    );
    let found = multiply(fastest(), &operand, (&weights, None), Finish::Store).unwrap();
    for (column, &found) in found.row(3).iter().enumerate() {
        assert!(
            (f64::from(found) - exact_dot(operand.values().row(3), weights.row(column))).abs()
                < 1e-4
        );
    }
}

#[test]
fn outlier_weights_send_their_own_strip_to_f32_and_no_other() {
    // Weight 40 is in the third strip, and meets an input so small that rounding would erase it.
    let weights = |outlier| {
        matrix(150, 512, move |row, column| {
            if (row, column) == (40, 7) {
                outlier
            } else {
                noise(row, column)
            }
        })
    };
    let values = matrix(8, 512, |row, column| {
        noise(row + 200, column) * if column == 7 { 1e-5 } else { 1.0 }
    });
    let operand = operand(values, Arithmetic::I16).unwrap();
    let kernel = fastest();
    let [ordinary, found] = [0.5, 1e5].map(|outlier| {
        multiply(kernel, &operand, (&weights(outlier), None), Finish::Store).unwrap()
    });
    let gate = random(9, 150, 512);
    let silu = Finish::Activate(Activation::Silu);
    let gated = multiply(kernel, &operand, (&gate, Some(&weights(1e5))), silu).unwrap();
    for row in 0..8 {
        let [up, gate] = [&weights(1e5), &gate]
            .map(|weights| exact_dot(operand.values().row(row), weights.row(40)));
        assert!((f64::from(found.row(row)[40]) - up).abs() < 1e-4);
        assert!((f64::from(gated.row(row)[40]) - up * gate / (1.0 + (-gate).exp())).abs() < 1e-3);
        assert!(
            found.row(row)[..32] == ordinary.row(row)[..32]
                && found.row(row)[48..] == ordinary.row(row)[48..]
        );
    }
}

#[test]
fn ordinary_weights_have_no_outliers_in_rows_of_any_length() {
    for width in [12, 576, 7168, 53_248] {
        // Laplace's distribution has heavier tails than most trained weights.
        let values: Vec<_> = (0..width)
            .map(|index| noise(1, index).signum() * noise(2, index).abs().ln())
            .collect();
        let decode = |out: &mut [f32]| out.copy_from_slice(&values);
        let (mut spare, mut words) = (vec![0.0; width], vec![0; width / 2]);
        let step = Arithmetic::I16.round_weights(decode, &[], &mut spare, &mut words);
        assert!(step.is_ok(), "{width}");
    }
}

#[test]
fn values_that_are_not_finite_are_found() {
    for arithmetic in Arithmetic::ALL {
        for bad in [f32::NAN, f32::INFINITY, -1e30] {
            let spoilt = || {
                matrix(
                    70,
                    37,
                    |row, column| if row >= 41 && column == 36 { bad } else { 1.0 },
                )
            };
            assert_eq!(operand(spoilt(), arithmetic).err(), Some(41));
            let clean = operand(random(1, 3, 37), arithmetic).unwrap();
            let error = multiply(fastest(), &clean, (&spoilt(), None), Finish::Store).err();
            assert_eq!(
                error,
                Some(ProductError::NonFiniteWeights("weights".into(), 0))
            );
        }
    }
}

#[test]
fn the_shape_of_a_tile_does_not_change_the_bits() {
    // The outliers lie in the first and second halves of 32 rows, and of 16. Input row 3 has one
    // too.
    let spiked = |seed: usize, rows: usize, spiked_rows: [usize; 2]| {
        matrix(rows, 1201, |row, column| {
            if spiked_rows.contains(&row) && column == 7 {
                1e5
            } else {
                noise(seed + row, column)
            }
        })
    };
    let gate = spiked(0, 150, [40, 147]);
    let up = spiked(200, 150, [3, 93]);
    let cases = [
        (None, Finish::Store),
        (None, Finish::Add),
        (Some(&up), Finish::Activate(Activation::Silu)),
    ];
    for arithmetic in Arithmetic::ALL {
        let operand = operand(spiked(400, 21, [3, 3]), arithmetic).unwrap();
        for (up, finish) in cases {
            let expected = multiply(PORTABLE, &operand, (&gate, up), finish).unwrap();
            for kernel in OTHER_SHAPES {
                let found = multiply(kernel, &operand, (&gate, up), finish).unwrap();
                assert_same_bits(&found, &expected, kernel.name());
            }
        }
    }
}

#[test]
#[should_panic(expected = "the columns of two parts overlap")]
fn parts_that_overlap_are_refused() {
    let weights = random(1, 20, 8);
    let routes = routes(0..3);
    let shifted = Part {
        columns: 19..39,
        ..part(&weights, &routes)
    };
    let product = Product {
        compute: compute(fastest()),
        operand: &operand(random(2, 3, 8), Arithmetic::I16).unwrap(),
        parts: &[part(&weights, &routes), shifted],
        finish: Finish::Store,
    };
    let _ = product.run(&mut random(3, 3, 40));
}

#[test]
#[should_panic(expected = "two routes have the same output")]
fn parts_that_store_to_the_same_row_are_refused() {
    let weights = random(1, 20, 8);
    let routes = routes(0..5);
    let product = Product {
        compute: compute(fastest()),
        operand: &operand(random(2, 5, 8), Arithmetic::I16).unwrap(),
        parts: &[part(&weights, &routes[2..]), part(&weights, &routes[..3])],
        finish: Finish::Store,
    };
    let _ = product.run(&mut random(3, 5, 20));
}

#[test]
fn every_kernel_gives_the_same_integer_sums() {
    // The depths end at each place in a group of four words, and the last takes several rounds.
    for width in [1, 3, 5, 8, 2300] {
        let weights = random(1, 37, width);
        let operand = operand(random(2, 15, width), Arithmetic::I16).unwrap();
        let expected = multiply(PORTABLE, &operand, (&weights, None), Finish::Store).unwrap();
        for kernel in kernels() {
            let found = multiply(kernel, &operand, (&weights, None), Finish::Store).unwrap();
            assert_same_bits(&found, &expected, kernel.name());
        }
    }
}

#[test]
fn a_stopped_product_says_so() {
    let stopped = Compute {
        stop: &AtomicBool::new(true),
        ..compute(fastest())
    };
    let operand = operand(random(1, 3, 8), Arithmetic::I16).unwrap();
    let outcome = multiply_and_tell(stopped, &operand, (&random(2, 5, 8), None), Finish::Store);
    assert_eq!(outcome.err(), Some(ProductError::Stopped));
}
