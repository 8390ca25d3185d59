//! Cosine similarity of the residual stream across a layer, its attention and its FFN.
//!
//! ```text
//! layer = cos(start, end)     attention = cos(start, middle)     ffn = cos(middle, end)
//! ```
//!
//! Each is taken twice: on the stream itself, and after the next norm that the stream meets.
//!
//! Several streams count as their sum. A half that a layer lacks has no cosine. Of two parallel
//! halves, each is taken as if it were the only one, so ffn = cos(start, start + end − middle).

use super::RunningMean;
use super::totals::LayerTotals;
use crate::kernels::{Scratch, math, parallel, vectorized};
use crate::model::{Layer, Model, Norm, Observer, ResidualState, Sequences};

pub struct SimilarityObserver<'a> {
    width: usize,
    /// The number of sublayers before the start, the middle and the end.
    places: [usize; 3],
    /// The next norm after each of those places.
    norms: [Option<&'a Norm>; 3],
    has_parallel_halves: bool,
    rows: Vec<RowCosines>,
}

/// One token's cosines across the layer, its attention and its FFN.
#[derive(Clone, Default)]
struct RowCosines {
    normed: [f32; 3],
    residual: [f32; 3],
}

impl<'a> SimilarityObserver<'a> {
    pub fn new(model: &'a Model, index: usize) -> Self {
        let layer = &model.layers[index];
        let places = [0, layer.leading_mixers(), layer.norms().count()];
        Self {
            width: model.head.weight.width,
            places,
            norms: places.map(|place| norm_after(model, index, place)),
            has_parallel_halves: layer.has_parallel_halves(),
            rows: vec![],
        }
    }

    pub fn finish(self, sequences: &Sequences, totals: &mut LayerTotals) {
        let [start, middle, end] = self.places;
        let is_there = [true, start < middle, middle < end];
        for span in (0..3).filter(|&span| is_there[span]) {
            add_by_sequence(&mut totals.normed[span], sequences, |row| {
                self.rows[row].normed[span]
            });
            add_by_sequence(&mut totals.residual[span], sequences, |row| {
                self.rows[row].residual[span]
            });
        }
    }

    fn cosines_of(&self, states: &[ResidualState], row: usize) -> RowCosines {
        let [start, middle, end] = self.places.map(|place| {
            let mut sum = Scratch::new(self.width);
            states[place].write_sum(row, &mut sum);
            sum
        });
        if self.has_parallel_halves {
            return self.parallel_cosines([&start, &middle, &end]);
        }
        let residuals = [&start[..], &middle, &end];
        let [start, middle, end] =
            [0, 1, 2].map(|index| normed(residuals[index], self.norms[index]));
        RowCosines {
            normed: serial_cosines([&start, &middle, &end]),
            residual: serial_cosines(residuals),
        }
    }

    fn parallel_cosines(&self, [start, middle, end]: [&[f32]; 3]) -> RowCosines {
        let mut after_ffn = Scratch::new(self.width);
        for (index, value) in after_ffn.iter_mut().enumerate() {
            *value = start[index] + (end[index] - middle[index]);
        }
        let [attention_norm, ffn_norm, next_norm] = self.norms;
        let spans = [
            (attention_norm, end),
            (attention_norm, middle),
            (ffn_norm, &after_ffn),
        ];
        RowCosines {
            normed: spans
                .map(|(norm, after)| cosine_of(&normed(start, norm), &normed(after, next_norm))),
            residual: spans.map(|(_, after)| cosine_of(start, after)),
        }
    }
}

impl Observer for SimilarityObserver<'_> {
    fn residuals(&mut self, states: &[ResidualState]) {
        let mut rows = vec![RowCosines::default(); states[0].streams.rows()];
        parallel::update(&mut rows, 4, |row, cosines| {
            *cosines = self.cosines_of(states, row);
        });
        self.rows = rows;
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

fn serial_cosines(start_middle_and_end: [&[f32]; 3]) -> [f32; 3] {
    let dots = vectorized(
        #[inline(always)]
        || math::dots_among(start_middle_and_end),
    );
    let [start, middle, end, start_middle, start_end, middle_end] = dots.map(f64::from);
    [
        cosine(start_end, start, end),
        cosine(start_middle, start, middle),
        cosine(middle_end, middle, end),
    ]
}

fn cosine_of(a: &[f32], b: &[f32]) -> f32 {
    vectorized(
        #[inline(always)]
        || {
            let energy_a = math::sum_of_squares(a);
            let energy_b = math::sum_of_squares(b);
            cosine(math::dot(a, b).into(), energy_a.into(), energy_b.into())
        },
    )
}

/// Computes `a·b / √(a·a × b·b)`, which counts as zero if either vector is zero.
pub fn cosine(dot: f64, energy_a: f64, energy_b: f64) -> f32 {
    let cosine = dot / (energy_a * energy_b).sqrt();
    if cosine.is_finite() {
        cosine as f32
    } else {
        0.0
    }
}

/// Adds each sequence's mean as one sample, weighted by its tokens.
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
