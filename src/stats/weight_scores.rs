//! Scores from the weights alone.
//!
//! ```text
//! ZD            = the share of a layer's weights w with w > mean + standard deviation
//! spectral norm = √(largest eigenvalue of WᵀW)
//! ```

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use xxhash_rust::xxh3::xxh3_64;

use crate::gguf::{Pager, Tensor, layer_of};
use crate::kernels::{Scratch, math, parallel, vectorized};
use crate::model::{Halt, Model};
use crate::quant::{Decoder, StoredRows, is_quantizable};

/// Parts of a matrix's rows. The number is fixed, so that sums do not depend on the threads.
const PARTS: usize = 32;
/// Rows between two calls to the pager and two checks of the stop flag.
const ROWS_AT_ONCE: usize = 128;
/// Threads that share a matrix, which then stays in their caches between Lanczos steps.
const THREADS_PER_MATRIX: usize = 8;
const LANCZOS_STEPS: usize = 60;
const TOLERANCE: f64 = 1e-5;

pub struct WeightScores {
    /// One per layer.
    pub zd: Vec<f64>,
    /// By tensor index. For a stack of experts or heads, the largest of their norms.
    pub spectral_norms: HashMap<usize, f64>,
}

/// One stored matrix, decoded again on each pass so that it takes no memory.
struct StoredMatrix<'a> {
    /// The tensor's index in the file.
    index: usize,
    tensor: &'a Tensor,
    decoder: Decoder,
    rows: Range<usize>,
    pager: &'a Pager,
    /// Once set, passes end early and their results are discarded.
    stop: &'a AtomicBool,
}

/// The results of the first passes over a matrix.
struct Summary {
    spectral_norm: f64,
    /// `[Σ w, Σ w²]` for each part of the rows.
    moments: Vec<[f64; 2]>,
}

/// One row of the symmetric tridiagonal matrix that Lanczos iteration builds.
struct LanczosStep {
    /// The diagonal element.
    alpha: f64,
    /// The off-diagonal element, shared with the row before.
    beta: f64,
}

impl WeightScores {
    /// Finishes one layer before the next, so that a model larger than memory is read only once.
    pub fn compute(model: &Model, stop: &AtomicBool) -> Result<Self, Halt> {
        let mut scores = Self {
            zd: vec![0.0; model.layers.len()],
            spectral_norms: HashMap::new(),
        };
        for (layer, matrices) in matrices_by_layer(model, stop) {
            let summaries = map_matrices(&matrices, StoredMatrix::summary);
            for (matrix, summary) in matrices.iter().zip(&summaries) {
                let largest = scores.spectral_norms.entry(matrix.index).or_default();
                *largest = largest.max(summary.spectral_norm);
            }
            if let Some(layer) = layer {
                scores.zd[layer] = zd(&matrices, &summaries);
            }
        }
        model.check_unchanged()?;
        if stop.load(Ordering::Relaxed) {
            return Err(Halt::Stopped);
        }
        Ok(scores)
    }
}

fn matrices_by_layer<'a>(
    model: &'a Model,
    stop: &'a AtomicBool,
) -> BTreeMap<Option<usize>, Vec<StoredMatrix<'a>>> {
    let mut by_layer = BTreeMap::<_, Vec<_>>::new();
    for (index, tensor) in model.used_tensors() {
        if let Ok(decoder) = Decoder::new(tensor.ty)
            && is_quantizable(&tensor.name, &tensor.shape)
        {
            let rows = tensor.shape[1];
            let matrices = (0..tensor.shape[2..].iter().product()).map(|matrix| StoredMatrix {
                index,
                tensor,
                decoder,
                rows: matrix * rows..(matrix + 1) * rows,
                pager: &model.pager,
                stop,
            });
            let layer = layer_of(&tensor.name);
            by_layer.entry(layer).or_default().extend(matrices);
        }
    }
    by_layer
}

/// Works on a few matrices at once, and lists the results in their order.
fn map_matrices<'a, T: Send + Sync>(
    matrices: &[StoredMatrix<'a>],
    work: impl Fn(&StoredMatrix<'a>) -> T + Sync,
) -> Vec<T> {
    let results: Vec<_> = matrices.iter().map(|_| OnceLock::new()).collect();
    let teams = vec![(); parallel::threads().div_ceil(THREADS_PER_MATRIX)];
    parallel::for_each_with(teams, matrices.len(), |(), index| {
        results[index].get_or_init(|| work(&matrices[index]));
    });
    results.into_iter().flat_map(OnceLock::into_inner).collect()
}

fn zd(matrices: &[StoredMatrix], summaries: &[Summary]) -> f64 {
    let sizes = matrices.iter().map(|it| it.rows.len() * it.width());
    let count = sizes.sum::<usize>().max(1) as f64;
    let parts = || summaries.iter().flat_map(|summary| &summary.moments);
    let [mean, mean_square] =
        [0, 1].map(|power| parts().map(|sums| sums[power]).sum::<f64>() / count);
    let threshold = (mean + (mean_square - mean * mean).max(0.0).sqrt()) as f32;
    let above = map_matrices(matrices, |matrix| {
        matrix.fold(
            || 0,
            #[inline(always)]
            |above, row| *above += row.iter().filter(|&&weight| weight > threshold).count(),
        )
    });
    above.iter().flatten().sum::<usize>() as f64 / count
}

impl StoredMatrix<'_> {
    fn width(&self) -> usize {
        self.tensor.shape[0]
    }

    fn summary(&self) -> Summary {
        Summary {
            moments: self.fold(
                || [0.0; 2],
                #[inline(always)]
                |[sum, squares], row| {
                    *sum += f64::from(math::sum(row));
                    *squares += f64::from(math::sum_of_squares(row));
                },
            ),
            spectral_norm: self.spectral_norm(),
        }
    }

    /// Folds the decoded rows, with one result for each part of them.
    fn fold<T: Send>(
        &self,
        start: impl Fn() -> T + Sync,
        add: impl Fn(&mut T, &[f32]) + Sync,
    ) -> Vec<T> {
        if self.stop.load(Ordering::Relaxed) {
            return vec![];
        }
        let part_len = self.rows.len().div_ceil(PARTS);
        let width = self.width();
        let stored = StoredRows::new(self.decoder, self.tensor.data.bytes(), width);
        let fold_part = |part_start: usize| {
            let part_end = self.rows.end.min(part_start + part_len);
            let mut total = start();
            let mut values = Scratch::new(width);
            for first in (part_start..part_end).step_by(ROWS_AT_ONCE) {
                if self.stop.load(Ordering::Relaxed) {
                    break;
                }
                let rows = first..part_end.min(first + ROWS_AT_ONCE);
                for row in rows.clone() {
                    vectorized(
                        #[inline(always)]
                        || {
                            stored.decode(row..row + 1, 0..width, &mut values);
                            add(&mut total, &values);
                        },
                    );
                }
                self.pager
                    .touched(&self.tensor.data, stored.byte_range(rows));
            }
            total
        };
        parallel::map(self.rows.clone().step_by(part_len), fold_part)
    }

    /// Adds `WᵀW · vector` to `result`.
    fn add_gram_product(&self, vector: &[f32], result: &mut [f32]) {
        let parts = self.fold(
            || vec![0.0; self.width()],
            #[inline(always)]
            |sum, row| math::add_scaled(sum, row, math::dot(row, vector)),
        );
        for part in parts {
            math::add_scaled(result, &part, 1.0);
        }
    }

    /// Runs Lanczos iteration on `WᵀW`, from a fixed vector of noise.
    fn spectral_norm(&self) -> f64 {
        let width = self.width();
        let noise = |index: usize| xxh3_64(&(index as u64).to_le_bytes()) as i32 as f32 / 2e9;
        let mut vector: Vec<f32> = (0..width).map(noise).collect();
        let length = math::sum_of_squares(&vector).sqrt();
        math::scale(&mut vector, length.recip());

        let mut previous = vec![0.0; width];
        let mut steps = vec![];
        let mut beta = 0.0;
        let mut eigenvalue = 0.0;
        for _ in 0..LANCZOS_STEPS.min(width) {
            // next = WᵀW · vector − beta · previous − alpha · vector
            let mut next: Vec<f32> = previous.iter().map(|value| -beta * value).collect();
            self.add_gram_product(&vector, &mut next);
            let alpha = math::dot(&next, &vector);
            math::add_scaled(&mut next, &vector, -alpha);
            steps.push(LanczosStep {
                alpha: alpha.into(),
                beta: beta.into(),
            });
            beta = math::sum_of_squares(&next).sqrt();

            let before = std::mem::replace(&mut eigenvalue, largest_eigenvalue(&steps));
            if !eigenvalue.is_finite() {
                return 0.0;
            }
            if (eigenvalue - before).min(beta.into()) <= TOLERANCE * eigenvalue {
                break;
            }
            math::scale(&mut next, beta.recip());
            previous = std::mem::replace(&mut vector, next);
        }
        eigenvalue.sqrt()
    }
}

/// Bisects: x lies above all eigenvalues of T if every LDLᵀ pivot of T − x·I is negative.
fn largest_eigenvalue(steps: &[LanczosStep]) -> f64 {
    let mut low = 0.0;
    let mut high: f64 = steps.iter().map(|step| step.alpha + 2.0 * step.beta).sum();
    for _ in 0..60 {
        let bound = (low + high) / 2.0;
        let mut pivot = -1.0;
        let is_above = steps.iter().all(|LanczosStep { alpha, beta }| {
            pivot = alpha - bound - beta * beta / pivot;
            pivot < 0.0
        });
        if is_above {
            high = bound;
        } else {
            low = bound;
        }
    }
    high
}
