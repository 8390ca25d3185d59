//! How much a layer and its two halves turn the residual stream.
//!
//! ```text
//! layer = cos(start, end)     attention = cos(start, middle)     ffn = cos(middle, end)
//! ```
//!
//! Each is taken twice: on the stream itself, and after the norm that the stream meets next.

use rayon::prelude::*;

use super::cosine::{add_by_sequence, cosine};
use super::totals::LayerTotals;
use crate::kernels::{Matrix, Scratch, math, vectorized};
use crate::model::{Layer, Model, Norm, Observer, Sequences};

pub struct SimilarityObserver<'a> {
    model: &'a Model,
    layer: usize,
    rows: Vec<RowCosines>,
}

/// Each array holds the cosines across the layer, its attention and its FFN.
struct RowCosines {
    normed: [f32; 3],
    residual: [f32; 3],
}

impl<'a> SimilarityObserver<'a> {
    pub fn new(model: &'a Model, layer: usize) -> Self {
        Self {
            model,
            layer,
            rows: vec![],
        }
    }

    pub fn finish(self, sequences: &Sequences, totals: &mut LayerTotals) {
        for span in 0..3 {
            add_by_sequence(&mut totals.normed[span], sequences, |row| {
                self.rows[row].normed[span]
            });
            add_by_sequence(&mut totals.residual[span], sequences, |row| {
                self.rows[row].residual[span]
            });
        }
    }
}

impl Observer for SimilarityObserver<'_> {
    fn residuals(&mut self, states: &[&Matrix]) {
        // The start, the middle and the end come after this many sublayers.
        let places = [
            0,
            self.model.layers[self.layer].leading_mixers(),
            states.len() - 1,
        ];
        let norms = places.map(|place| norm_after(self.model, self.layer, place));
        let of_row = |row: usize| {
            let residuals = places.map(|place| states[place].row(row));
            let [start, middle, end] =
                [0, 1, 2].map(|index| normed(residuals[index], norms[index]));
            RowCosines {
                normed: cosines([&start, &middle, &end]),
                residual: cosines(residuals),
            }
        };
        self.rows = (0..states[0].rows())
            .into_par_iter()
            .with_min_len(16)
            .map(of_row)
            .collect();
    }
}

/// Finds the norm that the stream meets after the first `sublayers` of a layer.
fn norm_after(model: &Model, layer: usize, sublayers: usize) -> Option<&Norm> {
    let mut norms = model.layers[layer..].iter().flat_map(Layer::norms);
    norms.nth(sublayers).unwrap_or(Some(&model.head.norm))
}

fn normed(residual: &[f32], norm: Option<&Norm>) -> Scratch {
    let mut values = Scratch::new(residual.len());
    values.copy_from_slice(residual);
    if let Some(norm) = norm {
        norm.apply(&mut values);
    }
    values
}

fn cosines([start, middle, end]: [&[f32]; 3]) -> [f32; 3] {
    vectorized(
        #[inline(always)]
        || {
            let start_energy = f64::from(math::sum_of_squares(start));
            let middle_energy = f64::from(math::sum_of_squares(middle));
            let end_energy = f64::from(math::sum_of_squares(end));
            [
                cosine(math::dot(start, end).into(), start_energy, end_energy),
                cosine(math::dot(start, middle).into(), start_energy, middle_energy),
                cosine(math::dot(middle, end).into(), middle_energy, end_energy),
            ]
        },
    )
}
