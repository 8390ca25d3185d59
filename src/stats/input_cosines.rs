//! The cosine between each input of a layer and the same input of the layer before.
//!
//! One layer's inputs are kept, in 16 bits, until the next layer has run.

use std::collections::BTreeMap;

use super::similarity::{add_by_sequence, cosine};
use super::totals::LayerTotals;
use crate::kernels::{Matrix, Workspace, parallel, round_row, vectorized};
use crate::model::{Input, Model, Observer, Sequences, Site};

/// One layer's inputs in 16 bits, one row per token. Scales are dropped: cosines ignore them.
pub type Traces = BTreeMap<Site, Matrix<i16>>;

pub struct InputCosineObserver<'a> {
    previous: &'a Traces,
    current: Traces,
    /// One cosine per token, for each site that the previous layer has too.
    cosines: BTreeMap<Site, Vec<f32>>,
}

/// The sites of a layer that have one input per token, with their widths rounded up to even.
pub fn traced_sites(model: &Model, layer: usize) -> BTreeMap<Site, usize> {
    let slots = model.slots[model.slots_of(layer)].iter();
    let slots = slots.filter(|slot| !slot.site.is_per_head());
    slots
        .map(|slot| (slot.site, slot.width.next_multiple_of(2)))
        .collect()
}

impl<'a> InputCosineObserver<'a> {
    pub fn new(
        model: &Model,
        layer: usize,
        rows: usize,
        previous: &'a Traces,
        workspace: &Workspace,
    ) -> Self {
        let sites = traced_sites(model, layer).into_iter();
        let current = sites.map(|(site, width)| (site, workspace.matrix(rows, width)));
        Self {
            previous,
            current: current.collect(),
            cosines: BTreeMap::new(),
        }
    }

    /// The most bytes that one token's traces take in any layer.
    pub fn row_bytes(model: &Model) -> usize {
        let of_layer = |layer| {
            let widths = traced_sites(model, layer).into_values();
            widths.map(Matrix::<i16>::row_bytes).sum::<usize>()
        };
        (0..model.layers.len()).map(of_layer).max().unwrap_or(0)
    }

    /// Returns the traces for the next layer.
    pub fn finish(self, sequences: &Sequences, totals: &mut LayerTotals) -> Traces {
        for (site, cosines) in self.cosines {
            let mean = totals.inputs.entry(site).or_default();
            add_by_sequence(mean, sequences, |row| cosines[row]);
        }
        self.current
    }
}

impl Observer for InputCosineObserver<'_> {
    fn input(&mut self, input: &Input) {
        let Some(current) = self.current.get_mut(&input.site) else {
            return;
        };
        let rows = input.token_rows();
        current.update(rows.clone(), |index, trace| {
            if let Some(values) = input.of_token(rows.start + index) {
                vectorized(
                    #[inline(always)]
                    || round_row(values, trace),
                );
            }
        });

        let previous = self.previous.get(&input.site);
        let Some(previous) = previous.filter(|previous| previous.columns() == current.columns())
        else {
            return;
        };
        let cosines = self.cosines.entry(input.site).or_default();
        cosines.resize(current.rows(), 0.0);
        parallel::update(&mut cosines[rows.clone()], 16, |index, result| {
            let row = rows.start + index;
            if input.of_token(row).is_some() {
                *result = rounded_cosine(previous.row(row), current.row(row));
            }
        });
    }
}

fn rounded_cosine(a: &[i16], b: &[i16]) -> f32 {
    vectorized(
        #[inline(always)]
        || cosine(dot(a, b), dot(a, a), dot(b, b)),
    )
}

/// Exact, since rows are rounded so that their dot products fit in 32 bits.
#[inline(always)]
fn dot(a: &[i16], b: &[i16]) -> f64 {
    let products = a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b));
    products.fold(0, i32::wrapping_add).into()
}
