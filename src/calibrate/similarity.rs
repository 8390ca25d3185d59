//! Cosines across a layer and its two halves, on normed inputs and on the residual stream.

use rayon::prelude::*;

use super::LayerTotals;
use crate::kernels::{Matrix, Scratch, math, vectorized};
use crate::model::{Model, Residuals, Sequences};
use crate::stats::RunningMean;

pub fn observe(
    model: &Model,
    layer: usize,
    sequences: &Sequences,
    start: &Matrix,
    after: &Residuals,
    totals: &mut LayerTotals,
) {
    let block = &model.blocks[layer];
    let (norms, width) = (
        [&block.mixer_norm, block.ffn_norm(), model.norm_after(layer)],
        start.columns(),
    );
    let of_row = |row: usize| {
        let residuals = [start, &after.middle, &after.end].map(|matrix| matrix.row(row));
        let mut normed = [(); 3].map(|()| Scratch::new(width));
        for ((norm, residual), normed) in norms.iter().zip(residuals).zip(&mut normed) {
            norm.write(residual, normed);
        }
        [
            cosines(normed.each_ref().map(|row| &row[..])),
            cosines(residuals),
        ]
    };
    let rows: Vec<_> = (0..sequences.rows())
        .into_par_iter()
        .with_min_len(16)
        .map(of_row)
        .collect();
    for (kind, means) in [&mut totals.normed, &mut totals.residual]
        .into_iter()
        .enumerate()
    {
        for (span, mean) in means.iter_mut().enumerate() {
            add_by_sequence(mean, sequences, |row| rows[row][kind][span]);
        }
    }
}

/// Adds each sequence's mean, weighted by its tokens.
pub fn add_by_sequence(
    mean: &mut RunningMean,
    sequences: &Sequences,
    of_row: impl Fn(usize) -> f32,
) {
    for rows in &sequences.ranges {
        let total: f64 = rows.clone().map(|row| f64::from(of_row(row))).sum();
        mean.add(total / rows.len() as f64, rows.len() as f64);
    }
}

/// Zero if either vector is zero.
pub fn cosine(dot: f64, energies: [f64; 2]) -> f32 {
    let cosine = dot / (energies[0] * energies[1]).sqrt();
    if cosine.is_finite() {
        cosine as f32
    } else {
        0.0
    }
}

fn cosines([start, middle, end]: [&[f32]; 3]) -> [f32; 3] {
    let (dots, [start, middle, end]) = vectorized(
        #[inline(always)]
        || {
            let energies = [
                math::sum_of_squares(start),
                math::sum_of_squares(middle),
                math::sum_of_squares(end),
            ];
            (
                [
                    math::dot(start, end),
                    math::dot(start, middle),
                    math::dot(middle, end),
                ],
                energies.map(f64::from),
            )
        },
    );
    let energies = [[start, end], [start, middle], [middle, end]];
    std::array::from_fn(|span| cosine(dots[span].into(), energies[span]))
}
