//! Scores from the weights alone: ZD and the spectral norm.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;

use crate::gguf::{Tensor, layer_of};
use crate::kernels::{Scratch, math, vectorized};
use crate::model::{Halt, Model, Pager};
use crate::quant::Decoder;

/// A matrix's rows are cut into this many parts, whatever the number of threads, so that sums repeat exactly.
const PARTS: usize = 32;
const LANCZOS_STEPS: usize = 60;
const TOLERANCE: f64 = 1e-5;

pub struct WeightScores {
    /// For each layer, the share of its matrices' weights that lie more than one deviation above their mean.
    pub zd: Vec<f64>,
    /// By position in the file. Of experts or heads, the largest among them.
    pub spectral_norms: HashMap<usize, f64>,
}

/// One stored matrix, decoded anew on each trip so that it takes no memory.
struct Stored<'a> {
    tensor: &'a Tensor,
    decoder: Decoder,
    rows: Range<usize>,
    pager: &'a Pager,
    /// Once this is set, trips end early and their results mean nothing.
    stop: &'a AtomicBool,
}

impl WeightScores {
    pub fn compute(
        model: &Model,
        is_scored: impl Fn(&Tensor) -> bool,
        stop: &AtomicBool,
    ) -> Result<Self, Halt> {
        let (mut by_layer, mut spectral_norms) = (Vec::new(), HashMap::new());
        by_layer.resize_with(model.blocks.len(), Vec::new);
        for (index, tensor) in model.used_tensors().filter(|(_, tensor)| is_scored(tensor)) {
            let Ok(decoder) = Decoder::new(tensor.ty) else {
                continue;
            };
            let (rows, mut largest) = (tensor.shape[1], 0.0_f64);
            for matrix in 0..tensor.shape[2..].iter().product() {
                if stop.load(Ordering::Relaxed) {
                    return Err(Halt::Stopped);
                }
                let stored = Stored {
                    tensor,
                    decoder,
                    rows: matrix * rows..(matrix + 1) * rows,
                    pager: &model.pager,
                    stop,
                };
                largest = largest.max(stored.spectral_norm());
                layer_of(&tensor.name).into_iter().for_each(|layer| {
                    by_layer[layer].push(Stored {
                        rows: stored.rows.clone(),
                        ..stored
                    })
                });
            }
            spectral_norms.insert(index, largest);
        }
        let zd = by_layer.iter().map(|matrices| zd(matrices)).collect();
        Halt::if_changed(model)?;
        if stop.load(Ordering::Relaxed) {
            return Err(Halt::Stopped);
        }
        Ok(Self { zd, spectral_norms })
    }
}

fn zd(matrices: &[Stored]) -> f64 {
    let sum = |of_row: &(dyn Fn(&[f32]) -> f32 + Sync)| -> f64 {
        let add = |total: &mut f64, row: &[f32]| *total += f64::from(of_row(row));
        matrices
            .iter()
            .flat_map(|matrix| matrix.fold(|| 0.0, add))
            .sum()
    };
    let count = matrices
        .iter()
        .map(|matrix| matrix.rows.len() * matrix.tensor.shape[0])
        .sum::<usize>()
        .max(1) as f64;
    let mean = sum(&math::sum) / count;
    let deviation = (sum(&math::sum_of_squares) / count - mean * mean)
        .max(0.0)
        .sqrt();
    let threshold = (mean + deviation) as f32;
    sum(&|row| row.iter().filter(|&&weight| weight > threshold).count() as f32) / count
}

impl Stored<'_> {
    /// One result per part of the rows.
    fn fold<T: Send>(
        &self,
        start: impl Fn() -> T + Sync,
        add: impl Fn(&mut T, &[f32]) + Sync,
    ) -> Vec<T> {
        let (width, part_len) = (self.tensor.shape[0], self.rows.len().div_ceil(PARTS));
        let row_bytes = self
            .tensor
            .ty
            .row_bytes(width)
            .expect("the reader has checked the shape");
        let fold_part = |first: usize| {
            let (mut total, mut values) = (start(), Scratch::new(width));
            let end = self.rows.end.min(first + part_len);
            for first in (first..end)
                .step_by(128)
                .take_while(|_| !self.stop.load(Ordering::Relaxed))
            {
                let bytes = first * row_bytes..end.min(first + 128) * row_bytes;
                for row in self.tensor.data.bytes()[bytes.clone()].chunks_exact(row_bytes) {
                    vectorized(
                        #[inline(always)]
                        || {
                            self.decoder.decode(row, &mut values);
                            add(&mut total, &values);
                        },
                    );
                }
                self.pager.touched(&self.tensor.data, bytes);
            }
            total
        };
        self.rows
            .clone()
            .into_par_iter()
            .step_by(part_len)
            .map(fold_part)
            .collect()
    }

    /// Lanczos iteration on the matrix times its transpose, whose largest eigenvalue is the norm squared.
    fn spectral_norm(&self) -> f64 {
        let width = self.tensor.shape[0];
        let noise = |index: usize| {
            xxhash_rust::xxh3::xxh3_64(&(index as u64).to_le_bytes()) as i32 as f32 / 2e9
        };
        let mut vector: Vec<f32> = (0..width).map(noise).collect();
        let length = math::sum_of_squares(&vector).sqrt();
        math::scale(&mut vector, length.recip());
        let (mut previous, mut steps, mut estimate) =
            (vec![0.0; width], Vec::<(f64, f64)>::new(), 0.0);
        let mut coupling = 0.0;
        for _ in 0..LANCZOS_STEPS.min(width) {
            let mut next: Vec<f32> = previous.iter().map(|value| -coupling * value).collect();
            let parts = self.fold(
                || vec![0.0; width],
                #[inline(always)]
                |sum, row| math::add_scaled(sum, row, math::dot(row, &vector)),
            );
            parts
                .iter()
                .for_each(|part| math::add_scaled(&mut next, part, 1.0));
            let diagonal = math::dot(&next, &vector);
            math::add_scaled(&mut next, &vector, -diagonal);
            steps.push((diagonal.into(), coupling.into()));
            coupling = math::sum_of_squares(&next).sqrt();
            let before = std::mem::replace(&mut estimate, largest_eigenvalue(&steps));
            if !estimate.is_finite()
                || (estimate - before).min(coupling.into()) <= TOLERANCE * estimate
            {
                break;
            }
            math::scale(&mut next, coupling.recip());
            previous = std::mem::replace(&mut vector, next);
        }
        if estimate.is_finite() {
            estimate.sqrt()
        } else {
            0.0
        }
    }
}

/// Of the symmetric tridiagonal matrix with these diagonal values, each coupled to the one before. By bisection:
/// a bound lies above all eigenvalues when every pivot of the matrix less that bound is negative.
fn largest_eigenvalue(steps: &[(f64, f64)]) -> f64 {
    let (mut low, mut high) = (
        0.0,
        steps
            .iter()
            .map(|(diagonal, coupling)| diagonal + 2.0 * coupling)
            .sum::<f64>(),
    );
    for _ in 0..60 {
        let (bound, mut pivot) = ((low + high) / 2.0, -1.0);
        let is_above = steps.iter().all(|(diagonal, coupling)| {
            pivot = diagonal - bound - coupling * coupling / pivot;
            pivot < 0.0
        });
        *(if is_above { &mut high } else { &mut low }) = bound;
    }
    high
}
