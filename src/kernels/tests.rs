//! Every kernel that this CPU has, and the twins of the others, against plain `f64` arithmetic.

use std::env::consts::ARCH;
use std::io::Write;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use super::math::Activation;
use super::*;

/// Repeatable values between -1 and 1.
fn noise(seed: usize, index: usize) -> f32 {
    let bits = xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed as u64);
    (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
}

fn matrix(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f32 + Sync) -> Matrix {
    Matrix::from_rows(rows, columns, |row, out| {
        out.iter_mut()
            .enumerate()
            .for_each(|(column, out)| *out = value(row, column));
    })
}

fn random(seed: usize, rows: usize, columns: usize) -> Matrix {
    matrix(rows, columns, |row, column| {
        noise(seed, row * columns + column)
    })
}

fn exact_dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

fn kernels() -> impl Iterator<Item = Kernel> {
    let available = Kernel::available();
    let names: &[&str] = if ARCH == "x86_64" {
        &["avx512-vnni", "avx512", "avx-vnni", "avx2"]
    } else {
        &["neon"]
    };
    for &name in names {
        if available.iter().all(|kernel| kernel.name() != name) {
            // The harness would capture `eprintln!`, and `.ci/run` collects these lines.
            let notice = format!("\nSKIPPED kernel {name} on {ARCH}: this CPU cannot run it\n");
            std::io::stderr().write_all(notice.as_bytes()).unwrap();
        }
    }
    available.into_iter().chain(Kernel::twins())
}

impl RowSource for Matrix {
    fn rows(&self) -> usize {
        self.rows()
    }

    fn decode(&self, rows: Range<usize>, out: &mut [f32], stride: usize) {
        for (index, row) in rows.enumerate() {
            out[index * stride..][..self.columns()].copy_from_slice(self.row(row));
        }
    }
}

fn operand(values: Matrix, arithmetic: Arithmetic) -> Result<Operand, usize> {
    let rows = values.rows();
    let blocks: Vec<_> = (0..rows)
        .step_by(SQUARES_BLOCK)
        .map(|row| row..rows.min(row + SQUARES_BLOCK))
        .collect();
    Operand::new(values, &blocks, arithmetic)
}

fn multiply(
    kernel: Kernel,
    operand: &Operand,
    weights: (&Matrix, Option<&Matrix>),
    finish: Finish,
) -> Result<Matrix, ProductError> {
    multiply_and_tell(kernel, operand, weights, finish).map(|(result, _)| result)
}

/// Also tells whether the product took Strassen's scheme.
fn multiply_and_tell(
    kernel: Kernel,
    operand: &Operand,
    (weights, up): (&Matrix, Option<&Matrix>),
    finish: Finish,
) -> Result<(Matrix, bool), ProductError> {
    let rows = operand.values().rows();
    let routes: Vec<_> = (0..rows as u32)
        .map(|row| Route {
            input: row,
            output: row,
            weight: 0.5,
        })
        .collect();
    let factor = |weights| Factor {
        weights,
        scale: 1.0,
        bias: None,
    };
    let up = up.map(|up| factor(up as &dyn RowSource));
    let parts = [Part {
        factor: factor(weights),
        up,
        routes: &routes,
        column: 0,
        exact: false,
    }];
    let mut result = matrix(rows, weights.rows(), |_, _| 1.0);
    let product = Product {
        kernel,
        operand,
        parts: &parts,
        finish,
        stop: &AtomicBool::new(false),
    };
    product.run(&mut result)?;
    Ok((result, !product.strassen_groups().is_empty()))
}

fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .unwrap()
        .install(work)
}

#[test]
fn products_match_f64_on_ragged_shapes() {
    for kernel in kernels() {
        for (rows, columns, width) in [(1, 1, 1), (7, 17, 33), (200, 113, 20), (13, 150, 1301)] {
            let (weights, up) = (random(1, columns, width), random(2, columns, width));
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
    let (kernel, all) = (Kernel::available()[0], rows(0..771));
    let routes: Vec<_> = (0..771)
        .map(|row| Route {
            input: row,
            output: row,
            weight: 1.0,
        })
        .collect();
    assert_eq!(
        strassen::Pairs::new(&all, &[&routes]).groups[0]
            .unpaired
            .len(),
        7
    );
    for (up, finish, threads) in [
        (None, Finish::Store, 1),
        (Some(&up), Finish::Activate(Activation::Silu), 3),
    ] {
        let (paired, took_strassen) = on_threads(threads, || {
            multiply_and_tell(kernel, &all, (&weights, up), finish).unwrap()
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
    let experts = [(2, 0..600), (3, 600..650), (4, 650..1199)].map(|(seed, rows)| {
        let routes: Vec<_> = rows
            .zip(0..)
            .map(|(input, output)| Route {
                input,
                output,
                weight: 0.5,
            })
            .collect();
        (random(seed, 512, 1024), routes)
    });
    let first_rows = |count: usize| {
        let parts = experts.each_ref().map(|(weights, routes)| {
            let (factor, routes) = (
                Factor {
                    weights,
                    scale: 1.0,
                    bias: None,
                },
                &routes[..count.min(routes.len())],
            );
            Part {
                factor,
                up: None,
                routes,
                column: 0,
                exact: false,
            }
        });
        let (kernel, stop) = (Kernel::available()[0], &AtomicBool::new(false));
        let product = Product {
            kernel,
            operand: &operand,
            parts: &parts,
            finish: Finish::Add,
            stop,
        };
        let mut result = matrix(600, 512, |_, _| 0.0);
        product.run(&mut result).unwrap();
        (
            product
                .strassen_groups()
                .iter()
                .map(|parts| parts.start)
                .collect::<Vec<_>>(),
            result,
        )
    };
    let [(groups, paired), (no_groups, plain)] =
        [600, 500].map(|count| on_threads(1, || first_rows(count)));
    assert_eq!((groups, no_groups), (vec![0, 2], vec![]));
    (0..500).for_each(|row| assert!(plain.row(row) == paired.row(row), "row {row}"));
}

#[test]
fn parallel_rows_do_not_overflow() {
    // Equal values all round the same way, which is the worst case for the bound on the norm.
    for width in [1, 2, 3, 1000, 18_432, 70_001] {
        for size in [1e-25, 1.0, 1e15] {
            let weights = matrix(1, width, |_, _| -1.0);
            let operand = operand(matrix(1, width, |_, _| size), Arithmetic::I16).unwrap();
            let found = multiply(
                Kernel::available()[0],
                &operand,
                (&weights, None),
                Finish::Store,
            )
            .unwrap();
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
            .filter(|&row| !operand.is_rounded(row))
            .collect::<Vec<_>>(),
        [3]
    );
    let found = multiply(
        Kernel::available()[0],
        &operand,
        (&weights, None),
        Finish::Store,
    )
    .unwrap();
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
    let (operand, kernel) = (
        operand(values, Arithmetic::I16).unwrap(),
        Kernel::available()[0],
    );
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
        // These have Laplace's distribution, whose tails are heavier than those of most trained weights.
        let values: Vec<_> = (0..width)
            .map(|index| noise(1, index).signum() * noise(2, index).abs().ln())
            .collect();
        let mut rounded = vec![0; width];
        let step = round_row(&values, &mut rounded).unwrap();
        assert!(
            !round::has_outlier_weights(&values, &rounded, step),
            "{width}"
        );
    }
}

#[test]
fn values_that_are_not_finite_are_found() {
    for arithmetic in [Arithmetic::I16, Arithmetic::F32] {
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
            let error = multiply(
                Kernel::available()[0],
                &clean,
                (&spoilt(), None),
                Finish::Store,
            )
            .err();
            assert_eq!(
                error,
                Some(ProductError::NonFiniteWeights {
                    part: 0,
                    in_up: false
                })
            );
        }
    }
}

#[test]
fn exp_is_as_exact_as_documented() {
    for x in (-60_000..80_000).map(|step| step as f32 / 1000.0) {
        assert!(
            (f64::from(math::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7,
            "{x}"
        );
    }
    assert!(math::exp(f32::NAN).is_nan());
}

struct RandomHeads;

impl RandomHeads {
    fn vector(kind: usize, row: usize, head: usize, len: usize) -> Vec<f32> {
        (0..len)
            .map(|index| noise(kind + 3 * head, row * len + index))
            .collect()
    }
}

impl HeadSource for RandomHeads {
    fn query(&self, row: usize, _: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(&Self::vector(0, row, head, out.len()));
    }

    fn key(&self, row: usize, _: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(&Self::vector(1, row, head, out.len()));
    }

    fn value(&self, row: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(&Self::vector(2, row, head, out.len()));
    }
}

#[test]
fn attention_matches_f64() {
    let plain = Attention {
        heads: 4,
        kv_heads: 2,
        key_len: 21,
        value_len: 19,
        is_causal: true,
        window: None,
        score_cap: None,
        sinks: None,
    };
    let dressed = Attention {
        window: Some(23),
        score_cap: Some(2.0),
        sinks: Some(&[0.5, -1.0, 9.0, 0.0]),
        ..plain
    };
    let both_ways = Attention {
        is_causal: false,
        ..dressed
    };
    let (sequences, stop) = ([0..1, 1..102, 102..119], &AtomicBool::new(false));
    for (attention, layout) in [
        (plain, HeadLayout::SideBySide),
        (dressed, HeadLayout::Stacked),
        (both_ways, HeadLayout::SideBySide),
    ] {
        let results: Vec<_> = kernels()
            .map(|k| {
                attention
                    .run(k, &sequences, &RandomHeads, layout, stop)
                    .unwrap()
            })
            .collect();
        let rows = sequences
            .iter()
            .flat_map(|sequence| sequence.clone().map(move |row| (sequence, row)));
        for ((sequence, row), head) in rows.flat_map(|row| (0..4).map(move |head| (row, head))) {
            let mut total = attention
                .sinks
                .map_or(0.0, |sinks| f64::from(sinks[head]).exp());
            let mut mixed = [0.0; 19];
            let end = if attention.is_causal {
                row + 1
            } else {
                sequence.end
            };
            for key in (sequence.start..end)
                .filter(|key| attention.window.is_none_or(|window| row < key + window))
            {
                let score = exact_dot(
                    &RandomHeads::vector(0, row, head, 21),
                    &RandomHeads::vector(1, key, head / 2, 21),
                );
                let weight = attention
                    .score_cap
                    .map_or(score, |_| 2.0 * (score / 2.0).tanh())
                    .exp();
                total += weight;
                for (mixed, value) in
                    mixed
                        .iter_mut()
                        .zip(RandomHeads::vector(2, key, head / 2, 19))
                {
                    *mixed += weight * f64::from(value);
                }
            }
            for result in &results {
                let found = match layout {
                    HeadLayout::SideBySide => &result.row(row)[head * 19..],
                    HeadLayout::Stacked => result.row(head * 119 + row),
                };
                for (&found, mixed) in found.iter().zip(mixed) {
                    assert!(
                        (f64::from(found) - mixed / total).abs() < 1e-5,
                        "row {row}, head {head}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_delta_rule_matches_f64() {
    const LEN: usize = 37;
    let vectors = matrix(30, 6 * LEN, |row, column| noise(row, column) / 4.0);
    let step = |row: usize, head: usize| {
        let [query, key, value] =
            [0, 1, 2].map(|kind| &vectors.row(row)[(3 * head + kind) * LEN..][..LEN]);
        DeltaStep {
            query,
            key,
            value,
            decay: noise(head + 99, row).abs(),
            rate: noise(head + 77, row).abs(),
        }
    };
    let sequences = [0..19, 19..30];
    let result = DeltaRule {
        heads: 2,
        head_len: LEN,
    }
    .run(&sequences, step, &AtomicBool::new(false))
    .unwrap();
    for (sequence, head, column) in
        (0..4 * LEN).map(|case| (&sequences[case % 2], case / 2 % 2, case / 4))
    {
        let mut state = [0.0; LEN];
        let read = |state: &[f64], with: &[f32]| {
            state
                .iter()
                .zip(with)
                .map(|(z, &x)| z * f64::from(x))
                .sum::<f64>()
        };
        for row in sequence.clone() {
            let DeltaStep {
                query,
                key,
                value,
                decay,
                rate,
            } = step(row, head);
            state.iter_mut().for_each(|z| *z *= f64::from(decay));
            let correction = f64::from(rate) * (f64::from(value[column]) - read(&state, key));
            state
                .iter_mut()
                .zip(key)
                .for_each(|(z, &key)| *z += f64::from(key) * correction);
            assert!(
                (f64::from(result.row(row)[head * LEN + column]) - read(&state, query)).abs()
                    < 1e-6
            );
        }
    }
}
