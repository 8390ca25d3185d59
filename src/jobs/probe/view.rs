//! The probes' hooks into the pass, for one stage.
//!
//! As an observer it sums the squares of the clean rows. As a viewpoint it shows each probe's rows their
//! tensors coarsened, with those squares as the importance. The clean rows come first in the stream, so the
//! squares are complete by the time that a probe's rows need them, and no probe depends on a shard's chunks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::coarse::{QuantError, coarsen};
use super::rows::ProbeRows;
use crate::model::{Alteration, Input, Model, Observer, Viewpoint, Weight};
use crate::stats::SquaresObserver;

pub struct ProbeView<'a> {
    layout: &'a ProbeRows<'a>,
    /// The errors of the tensors in earlier stages.
    earlier: &'a BTreeMap<usize, QuantError>,
    squares: Mutex<SquaresObserver<'a>>,
    /// The matrices so far, in the order of their first use. Each counts once, however often it is read.
    coarsened: Mutex<Vec<Arc<MatrixError>>>,
}

/// What coarsening has done to one matrix of a weight.
struct MatrixError {
    /// The tensor, the matrix and the weight's first row.
    key: [usize; 3],
    rows: RowErrors,
}

/// Each row has its error and energy as two `f32`. They are kept apart so that their sum does not depend
/// on threads.
enum RowErrors {
    All(Vec<AtomicU64>),
    /// A table can have hundreds of millions of rows, of which few are looked up.
    LookedUp(Mutex<BTreeMap<usize, u64>>),
}

struct Coarsening {
    stream_rows: Range<usize>,
    /// One value per column, or none.
    importance: Vec<f32>,
    quant_errors: Arc<MatrixError>,
}

impl<'a> ProbeView<'a> {
    pub fn new(
        model: &'a Model,
        stage: usize,
        layout: &'a ProbeRows,
        earlier: &'a BTreeMap<usize, QuantError>,
    ) -> Self {
        let squares = SquaresObserver::of_first_rows(model, stage, layout.clean.rows());
        Self {
            layout,
            earlier,
            squares: Mutex::new(squares),
            coarsened: Mutex::default(),
        }
    }

    /// Gives each tensor's quantization error, with what this stage has done so far.
    pub fn quant_errors(&self) -> BTreeMap<usize, QuantError> {
        let mut by_tensor = self.earlier.clone();
        for matrix in lock(&self.coarsened).iter() {
            let [tensor, ..] = matrix.key;
            // Many layers may look up the same tokens in one table.
            let is_table = matches!(matrix.rows, RowErrors::LookedUp(_));
            if !(is_table && self.earlier.contains_key(&tensor)) {
                *by_tensor.entry(tensor).or_default() += matrix.rows.total();
            }
        }
        by_tensor
    }

    fn errors_of(&self, weight: &Weight, matrix: usize) -> Arc<MatrixError> {
        let key = [weight.tensor, matrix, weight.first_row];
        let mut coarsened = lock(&self.coarsened);
        if let Some(known) = coarsened.iter().find(|known| known.key == key) {
            return Arc::clone(known);
        }
        let rows = match weight.site {
            Some(_) => RowErrors::All((0..weight.rows).map(|_| AtomicU64::new(0)).collect()),
            None => RowErrors::LookedUp(Mutex::default()),
        };
        let quant_errors = Arc::new(MatrixError { key, rows });
        coarsened.push(Arc::clone(&quant_errors));
        quant_errors
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the run")
}

impl Observer for &ProbeView<'_> {
    fn input(&mut self, input: &Input) {
        lock(&self.squares).input(input);
    }
}

impl Viewpoint for ProbeView<'_> {
    fn alteration(&self, weight: &Weight, matrix: usize) -> Option<Box<dyn Alteration + '_>> {
        Some(Box::new(Coarsening {
            stream_rows: self.layout.rows_probing(weight.tensor)?,
            importance: lock(&self.squares)
                .importance(weight, matrix)
                .unwrap_or_default(),
            quant_errors: self.errors_of(weight, matrix),
        }))
    }

    /// A flipped near tie would add noise that has nothing to do with the size of the probed error.
    fn routed_like(&self, row: usize) -> usize {
        self.layout.clean_twin(row)
    }
}

impl Alteration for Coarsening {
    fn stream_rows(&self) -> Range<usize> {
        self.stream_rows.clone()
    }

    fn apply(&self, row: usize, first_column: usize, values: &mut [f32]) {
        let importance = self.importance.get(first_column..).unwrap_or_default();
        let QuantError { error, energy } = coarsen(values, importance);
        let bits = bytemuck::cast([error as f32, energy as f32]);
        match &self.quant_errors.rows {
            RowErrors::All(rows) => rows[row].store(bits, Ordering::Relaxed),
            RowErrors::LookedUp(rows) => drop(lock(rows).insert(row, bits)),
        }
    }
}

impl RowErrors {
    fn total(&self) -> QuantError {
        let rows: Vec<u64> = match self {
            Self::All(rows) => rows.iter().map(|row| row.load(Ordering::Relaxed)).collect(),
            Self::LookedUp(rows) => lock(rows).values().copied().collect(),
        };
        let mut total = QuantError::default();
        for row in rows {
            let [error, energy]: [f32; 2] = bytemuck::cast(row);
            total += QuantError {
                error: error.into(),
                energy: energy.into(),
            };
        }
        total
    }
}
