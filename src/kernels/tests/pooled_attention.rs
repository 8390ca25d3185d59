//! Attention over a window and over pools against its formula, one query at a time.

use std::ops::Range;

use super::support::{
    RandomHeads, assert_same_bits, causal_attention, compute, exact_dot, kernels, matrix,
};
use crate::kernels::tile::plain::{OTHER_SHAPES, PORTABLE};
use crate::kernels::*;

const LEN: usize = 21;
const WINDOW: usize = 9;
const SINKS: [f32; 4] = [0.5, -1.0, 9.0, 0.0];
/// The first has no pool, and the second has more short pools than any strip holds.
const SEQUENCES: [Range<usize>; 3] = [0..2, 2..153, 153..220];
const POOL_LENS: [usize; 2] = [4, 64];

fn pool_vector(pool: usize) -> Vec<f32> {
    RandomHeads::vector(1, pool, 7, LEN)
}

fn attend(kernel: Kernel, pool_len: usize) -> Matrix {
    let shape = AttentionShape {
        window: Some(WINDOW),
        sinks: Some(&SINKS),
        ..causal_attention(LEN, LEN)
    };
    let count = SEQUENCES.iter().map(|rows| rows.len() / pool_len).sum();
    let vectors = &matrix(count, LEN, |pool, column| pool_vector(pool)[column]);
    let pools = Some(PooledKeys { pool_len, vectors });
    shape
        .run_with_pools(
            compute(kernel),
            &SEQUENCES,
            &RandomHeads,
            pools,
            HeadLayout::SideBySide,
        )
        .unwrap()
}

fn exact_attention(row: usize, head: usize, tokens: Range<usize>, pools: Range<usize>) -> Vec<f64> {
    let query = RandomHeads::vector(0, row, head, LEN);
    let of_token = |token| [1, 2].map(|kind| RandomHeads::vector(kind, token, head / 2, LEN));
    let of_pool = |pool| [pool_vector(pool), pool_vector(pool)];
    let mut total = f64::from(SINKS[head]).exp();
    let mut mixed = [0.0; LEN];
    for [key, value] in tokens.map(of_token).chain(pools.map(of_pool)) {
        let weight = exact_dot(&query, &key).exp();
        total += weight;
        for (mixed, value) in mixed.iter_mut().zip(value) {
            *mixed += weight * f64::from(value);
        }
    }
    mixed.iter().map(|mixed| mixed / total).collect()
}

#[test]
fn attention_with_pools_matches_f64() {
    for pool_len in POOL_LENS {
        let results: Vec<_> = kernels().map(|kernel| attend(kernel, pool_len)).collect();
        let mut first_pool = 0;
        for sequence in SEQUENCES {
            for (row, head) in sequence
                .clone()
                .flat_map(|row| (0..4).map(move |head| (row, head)))
            {
                let seen = row + 1 - sequence.start;
                let tokens = row + 1 - seen.min(WINDOW)..row + 1;
                let expected =
                    exact_attention(row, head, tokens, first_pool..first_pool + seen / pool_len);
                for result in &results {
                    for (&found, expected) in result.row(row)[head * LEN..].iter().zip(&expected) {
                        assert!(
                            (f64::from(found) - expected).abs() < 1e-5,
                            "row {row}, head {head}"
                        );
                    }
                }
            }
            first_pool += sequence.len() / pool_len;
        }
    }
}

#[test]
fn the_shape_of_a_tile_does_not_change_the_bits_with_pools() {
    for pool_len in POOL_LENS {
        let expected = attend(PORTABLE, pool_len);
        for kernel in OTHER_SHAPES {
            assert_same_bits(&attend(kernel, pool_len), &expected, kernel.name());
        }
    }
}
