//! The scans against their formulas, one column of the state at a time.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use super::support::{compute, fastest, matrix, noise};
use crate::kernels::*;

/// A head has one whole band and a part of another.
const LEN: usize = 37;
const STATE_LEN: usize = 11;
const SEQUENCES: [Range<usize>; 2] = [0..19, 19..30];

fn vectors() -> Matrix {
    matrix(30, 8 * LEN, |row, column| noise(row, column) / 4.0)
}

fn read(state: &[f64], with: &[f32]) -> f64 {
    state.iter().zip(with).map(|(z, &x)| z * f64::from(x)).sum()
}

/// `advance` takes one column of the state, a row, a head and the column's number. It gives the result.
#[track_caller]
fn assert_follows(
    result: &Matrix,
    state_len: usize,
    advance: impl Fn(&mut [f64], usize, usize, usize) -> f64,
) {
    for sequence in SEQUENCES {
        for place in 0..result.columns() {
            let mut state = vec![0.0; state_len];
            for row in sequence.clone() {
                let expected = advance(&mut state, row, place / LEN, place % LEN);
                let error = (f64::from(result.row(row)[place]) - expected).abs();
                assert!(error < 1e-6, "row {row}, column {place}: {error}");
            }
        }
    }
}

#[test]
fn the_delta_rule_matches_f64() {
    let vectors = vectors();
    let step = |row: usize, head: usize| {
        let vector = |kind: usize| &vectors.row(row)[(3 * head + kind) * LEN..][..LEN];
        DeltaStep {
            query: vector(0),
            key: vector(1),
            value: vector(2),
            decay: noise(head + 99, row).abs(),
            beta: noise(head + 77, row).abs(),
        }
    };
    let rule = DeltaRule {
        heads: 2,
        head_len: LEN,
    };
    let result = rule.run(compute(fastest()), &SEQUENCES, step).unwrap();
    assert_follows(&result, LEN, |state, row, head, column| {
        let step = step(row, head);
        state.iter_mut().for_each(|z| *z *= f64::from(step.decay));
        let surprise = f64::from(step.value[column]) - read(state, step.key);
        for (z, &key) in state.iter_mut().zip(step.key) {
            *z += f64::from(key) * f64::from(step.beta) * surprise;
        }
        read(state, step.query)
    });
}

#[test]
fn the_delta_rule_with_decays_by_channel_matches_f64() {
    let vectors = vectors();
    let decays = matrix(30, 2 * LEN, |row, column| noise(column + 99, row).abs());
    let step = |row: usize, head: usize| {
        let vector = |kind: usize| &vectors.row(row)[(3 * head + kind) * LEN..][..LEN];
        ChannelDeltaStep {
            query: vector(0),
            key: vector(1),
            value: vector(2),
            decays: &decays.row(row)[head * LEN..][..LEN],
            beta: noise(head + 77, row).abs(),
        }
    };
    let rule = ChannelDeltaRule {
        heads: 2,
        head_len: LEN,
    };
    let result = rule.run(compute(fastest()), &SEQUENCES, step).unwrap();
    assert_follows(&result, LEN, |state, row, head, column| {
        let step = step(row, head);
        for (z, &decay) in state.iter_mut().zip(step.decays) {
            *z *= f64::from(decay);
        }
        let surprise = f64::from(step.value[column]) - read(state, step.key);
        for (z, &key) in state.iter_mut().zip(step.key) {
            *z += f64::from(key) * f64::from(step.beta) * surprise;
        }
        read(state, step.query)
    });
}

#[test]
fn the_state_space_scan_matches_f64_and_can_be_stopped() {
    let vectors = vectors();
    let step = |row: usize, head: usize| {
        let vector = |kind: usize| &vectors.row(row)[(3 * head + kind) * LEN..][..LEN];
        StateSpaceStep {
            input: vector(0),
            b: &vector(1)[..STATE_LEN],
            c: &vector(2)[..STATE_LEN],
            dt: noise(head + 77, row).abs(),
            decay: noise(head + 99, row).abs(),
        }
    };
    let scan = StateSpaceScan {
        heads: 2,
        head_len: LEN,
        state_len: STATE_LEN,
    };
    let result = scan.run(compute(fastest()), &SEQUENCES, step).unwrap();
    assert_follows(&result, STATE_LEN, |state, row, head, column| {
        let step = step(row, head);
        let added = f64::from(step.dt) * f64::from(step.input[column]);
        for (z, &b) in state.iter_mut().zip(step.b) {
            *z = f64::from(step.decay) * *z + f64::from(b) * added;
        }
        read(state, step.c)
    });

    let stopped = Compute {
        stop: &AtomicBool::new(true),
        ..compute(fastest())
    };
    let no_step = |_, _| panic!("a task has started after the stop");
    assert!(scan.run(stopped, &SEQUENCES, no_step).is_none());
}

#[test]
fn the_selective_scan_matches_f64() {
    let vectors = vectors();
    let dt = matrix(30, LEN, |row, column| noise(column + 99, row).abs());
    let rates = |n: usize| {
        (0..LEN)
            .map(|column| -noise(n + 55, column).abs())
            .collect()
    };
    let a: Vec<Vec<f32>> = (0..STATE_LEN).map(rates).collect();
    let step = |row: usize| SelectiveStep {
        input: &vectors.row(row)[..LEN],
        dt: dt.row(row),
        b: &vectors.row(row)[LEN..][..STATE_LEN],
        c: &vectors.row(row)[2 * LEN..][..STATE_LEN],
    };
    let scan = SelectiveScan {
        channels: LEN,
        a: &a,
    };
    let result = scan.run(compute(fastest()), &SEQUENCES, step).unwrap();
    assert_follows(&result, STATE_LEN, |state, row, _, column| {
        let step = step(row);
        let dt = f64::from(step.dt[column]);
        for ((z, &b), a) in state.iter_mut().zip(step.b).zip(&a) {
            let added = f64::from(b) * dt * f64::from(step.input[column]);
            *z = (dt * f64::from(a[column])).exp() * *z + added;
        }
        read(state, step.c)
    });
}
