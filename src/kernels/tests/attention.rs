//! Attention against its formula, one query at a time.

use std::ops::Range;

use super::support::{
    RandomHeads, assert_same_bits, causal_attention, compute, exact_dot, kernels,
};
use crate::kernels::tile::plain::{OTHER_SHAPES, PORTABLE};
use crate::kernels::*;

/// The plain shape, then one with every option, and then that one without causality.
fn variants(plain: AttentionShape<'static>) -> [(AttentionShape<'static>, HeadLayout); 3] {
    let dressed = AttentionShape {
        window: Some(23),
        score_cap: Some(2.0),
        piece_len: Some(37),
        slopes: Some(&[0.5, 0.0, 0.01, 0.125]),
        sinks: Some(&[0.5, -1.0, 9.0, 0.0]),
        ..plain
    };
    let both_ways = AttentionShape {
        is_causal: false,
        ..dressed
    };
    [
        (plain, HeadLayout::SideBySide),
        (dressed, HeadLayout::Stacked),
        (both_ways, HeadLayout::SideBySide),
    ]
}

fn exact_attention(
    shape: &AttentionShape,
    sequence: &Range<usize>,
    row: usize,
    head: usize,
) -> Vec<f64> {
    let kv_head = head / (shape.heads / shape.kv_heads);
    let query = RandomHeads::vector(0, row, head, shape.key_len);
    let end = if shape.is_causal {
        row + 1
    } else {
        sequence.end
    };
    let is_in_window = |key: &usize| shape.window.is_none_or(|window| row < key + window);
    let position = row - sequence.start;
    let start = sequence.start + shape.piece_len.map_or(0, |len| position / len * len);
    let mut total = shape
        .sinks
        .map_or(0.0, |sinks| f64::from(sinks[head]).exp());
    let mut mixed = vec![0.0; shape.value_len];
    for key in (start..end).filter(is_in_window) {
        let mut score = exact_dot(&query, &RandomHeads::vector(1, key, kv_head, shape.key_len));
        if let Some(cap) = shape.score_cap.map(f64::from) {
            score = cap * (score / cap).tanh();
        }
        if let Some(slopes) = shape.slopes {
            score -= f64::from(slopes[head]) * key.abs_diff(row) as f64;
        }
        total += score.exp();
        let value = RandomHeads::vector(2, key, kv_head, shape.value_len);
        for (mixed, value) in mixed.iter_mut().zip(value) {
            *mixed += score.exp() * f64::from(value);
        }
    }
    mixed.iter().map(|mixed| mixed / total).collect()
}

#[test]
fn attention_matches_f64() {
    assert_near_f64(Arithmetic::I16, 1e-5);
}

/// A score is off by about |query| · |key| / 100,000.
#[test]
fn attention_with_16_bit_scores_matches_f64() {
    assert_near_f64(Arithmetic::I8, 3e-4);
}

fn assert_near_f64(arithmetic: Arithmetic, tolerance: f64) {
    let sequences = [0..1, 1..102, 102..119];
    for (shape, layout) in variants(causal_attention(21, 19)) {
        let results: Vec<_> = kernels()
            .map(|kernel| {
                let compute = Compute {
                    arithmetic,
                    ..compute(kernel)
                };
                shape
                    .run(compute, &sequences, &RandomHeads, layout)
                    .unwrap()
            })
            .collect();
        let rows = sequences
            .iter()
            .flat_map(|sequence| sequence.clone().map(move |row| (sequence, row)));
        for ((sequence, row), head) in rows.flat_map(|row| (0..4).map(move |head| (row, head))) {
            let expected = exact_attention(&shape, sequence, row, head);
            for result in &results {
                let found = match layout {
                    HeadLayout::SideBySide => &result.row(row)[head * 19..],
                    HeadLayout::Stacked => result.row(head * 119 + row),
                };
                for (&found, expected) in found.iter().zip(&expected) {
                    assert!(
                        (f64::from(found) - expected).abs() < tolerance,
                        "row {row}, head {head}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_shape_of_a_tile_does_not_change_the_bits() {
    // The long sequence reaches a second group of keys and a second group of values.
    let sequences = [0..5, 5..305];
    for (shape, layout) in variants(causal_attention(130, 140)) {
        let result_of = |kernel| {
            shape
                .run(compute(kernel), &sequences, &RandomHeads, layout)
                .unwrap()
        };
        let expected = result_of(PORTABLE);
        for kernel in OTHER_SHAPES {
            assert_same_bits(&result_of(kernel), &expected, kernel.name());
        }
    }
}
