//! Strassen's scheme must give the bits of the plain product.

use std::ops::Range;

use super::support::{
    WORKSPACE, assert_same_bits, compute, fastest_with_strassen, matrix, multiply,
    multiply_and_tell, noise, on_threads, operand, part, random, routes,
};
use crate::kernels::tile::plain::OTHER_SHAPES;
use crate::kernels::*;

#[test]
fn strassen_gives_the_bits_of_the_plain_product() {
    // Some rows and one weight have two peaks whose sum overflows, and the last panel is ragged.
    let spiked = |seed, row: usize, column: usize| match (row % 300, column % 1026) {
        (7, 5) => 20.0,
        _ => noise(seed + row, column),
    };
    let weights = matrix(530, 2052, |row, column| spiked(0, row + 10, column));
    let up = matrix(530, 2052, |row, column| noise(row + 2000, column));
    let rows = |rows: Range<usize>| {
        operand(
            matrix(rows.len(), 2052, |row, column| {
                spiked(900, rows.start + row, column)
            }),
            Arithmetic::I16,
        )
        .unwrap()
    };
    let kernel = fastest_with_strassen();
    let all = rows(0..771);
    let all_routes = routes(0..771);
    let product = Product {
        compute: compute(kernel),
        operand: &all,
        parts: &[part(&weights, &all_routes)],
        finish: Finish::Store,
    };
    assert_eq!(product.strassen_groups()[0].unpaired.len(), 7);
    for (up, finish, threads) in [
        (None, Finish::Store, 1),
        (Some(&up), Finish::Activate(Activation::Silu), 40),
    ] {
        let (paired, took_strassen) = on_threads(threads, || {
            multiply_and_tell(compute(kernel), &all, (&weights, up), finish).unwrap()
        });
        assert!(took_strassen);
        for few in [0..20, 380..400, 760..771] {
            let plain = multiply(kernel, &rows(few.clone()), (&weights, up), finish).unwrap();
            few.enumerate()
                .for_each(|(index, row)| assert!(plain.row(index) == paired.row(row), "row {row}"));
        }
    }
}

#[test]
fn strassen_takes_each_expert_with_rows_of_its_own() {
    let operand = operand(random(1, 1200, 1024), Arithmetic::I16).unwrap();
    // The middle expert has too few rows, and all three add to the first rows of the result.
    let experts = [(2, 0..600), (3, 600..650), (4, 650..1199)]
        .map(|(seed, rows)| (random(seed, 512, 1024), routes(rows)));
    let first_rows = |count: usize| {
        let parts = experts
            .each_ref()
            .map(|(weights, routes)| part(weights, &routes[..count.min(routes.len())]));
        let product = Product {
            compute: compute(fastest_with_strassen()),
            operand: &operand,
            parts: &parts,
            finish: Finish::Add,
        };
        let mut result = matrix(600, 512, |_, _| 0.0);
        product.run(&mut result).unwrap();
        let groups = product.strassen_groups().into_iter();
        (Vec::from_iter(groups.map(|group| group.parts)), result)
    };
    let (groups, paired) = on_threads(1, || first_rows(600));
    let (no_groups, plain) = on_threads(1, || first_rows(500));
    assert_eq!(groups, [0..1, 2..3]);
    assert!(no_groups.is_empty());
    for row in 0..500 {
        assert!(plain.row(row) == paired.row(row), "row {row}");
    }
}

#[test]
fn strassen_gives_the_same_bits_with_any_shape_of_tile() {
    let weights = random(1, 520, 1028);
    let operand = operand(random(2, 515, 1028), Arithmetic::I16).unwrap();
    let result_of = |kernel| {
        let product =
            || multiply_and_tell(compute(kernel), &operand, (&weights, None), Finish::Store);
        let (result, took_strassen) = on_threads(1, product).unwrap();
        assert!(took_strassen);
        result
    };
    let expected = result_of(fastest_with_strassen());
    for kernel in OTHER_SHAPES {
        assert_same_bits(&result_of(kernel), &expected, kernel.name());
    }
}

#[test]
fn strassen_keeps_sums_only_for_the_rows_that_the_operand_has_reserved() {
    // Two experts send 1,100 routes from 600 rows.
    let weights = random(1, 512, 1024);
    let routes = [routes(0..550), routes(50..600)];
    let parts = routes.each_ref().map(|routes| part(&weights, routes));
    for (reserved_rows, expected_groups) in [(600, 1), (1099, 1), (1100, 2)] {
        let mut values = WORKSPACE.matrix_with_capacity(600, 1024, reserved_rows);
        values.update(0..600, |_, row| row.fill(1.0));
        let operand = operand(values, Arithmetic::I16).unwrap();
        let product = Product {
            compute: compute(fastest_with_strassen()),
            operand: &operand,
            parts: &parts,
            finish: Finish::Add,
        };
        let groups = product.strassen_groups();
        assert_eq!(groups.len(), expected_groups);
    }
}
