//! The delta rule against its formula, one column of the state at a time.

use super::support::{compute, fastest, matrix, noise};
use crate::kernels::scan::{DeltaRule, DeltaStep};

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
            beta: noise(head + 77, row).abs(),
        }
    };
    let sequences = [0..19, 19..30];
    let rule = DeltaRule {
        heads: 2,
        head_len: LEN,
    };
    let result = rule.run(compute(fastest()), &sequences, step).unwrap();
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
                beta,
            } = step(row, head);
            state.iter_mut().for_each(|z| *z *= f64::from(decay));
            let correction = f64::from(beta) * (f64::from(value[column]) - read(&state, key));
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
