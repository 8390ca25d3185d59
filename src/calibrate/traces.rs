//! Keeps one layer's inputs, in 16 bits, to compare them with the next layer's.

use std::collections::BTreeMap;
use std::ops::Range;

use rayon::prelude::*;

use super::LayerTotals;
use super::similarity::{add_by_sequence, cosine};
use crate::kernels::{Matrix, round_row, vectorized};
use crate::model::{Model, Sequences, Site};

/// Rows of `i16` pairs. Their scale is dropped, as a cosine has no use for it.
pub type Traces = BTreeMap<Site, Matrix>;

/// The inputs of one layer, as they come in.
pub struct Tracer<'a> {
    previous: &'a Traces,
    rows: usize,
    current: Traces,
    cosines: BTreeMap<Site, Vec<f32>>,
}

/// The sites of a layer that have one input per token, and their widths in pairs.
pub fn traced_sites(model: &Model, layer: usize) -> BTreeMap<Site, usize> {
    let slots = model
        .slots
        .iter()
        .filter(|slot| slot.layer == layer && slot.site != Site::Heads);
    slots
        .map(|slot| (slot.site, slot.width.div_ceil(2)))
        .collect()
}

/// The memory for one row's traces in two layers.
pub fn row_bytes(model: &Model) -> usize {
    let of_layer = |layer| {
        traced_sites(model, layer)
            .into_values()
            .map(Matrix::row_bytes)
            .sum::<usize>()
    };
    2 * (0..model.blocks.len()).map(of_layer).max().unwrap_or(0)
}

impl<'a> Tracer<'a> {
    pub fn new(model: &Model, layer: usize, rows: usize, previous: &'a Traces) -> Self {
        let current = traced_sites(model, layer)
            .into_iter()
            .map(|(site, pairs)| (site, Matrix::new(rows, pairs)));
        Self {
            previous,
            rows,
            current: current.collect(),
            cosines: BTreeMap::new(),
        }
    }

    pub fn add<'r>(
        &mut self,
        site: Site,
        rows: Range<usize>,
        input: &(dyn Fn(usize) -> Option<&'r [f32]> + Sync),
    ) {
        let Some(current) = self.current.get_mut(&site) else {
            return;
        };
        let previous = self
            .previous
            .get(&site)
            .filter(|previous| previous.columns() == current.columns());
        let mut unused = vec![];
        let cosines = if previous.is_some() {
            self.cosines.entry(site).or_default()
        } else {
            &mut unused
        };
        cosines.resize(self.rows, 0.0);
        let targets = current
            .par_rows_mut(rows.clone())
            .zip(&mut cosines[rows.clone()])
            .zip(rows);
        targets.for_each(|((trace, result), row)| {
            let Some(values) = input(row) else { return };
            let trace: &mut [i16] = bytemuck::cast_slice_mut(trace);
            vectorized(
                #[inline(always)]
                || {
                    // The product that follows reports a row that is not finite.
                    if let (Some(_), Some(previous)) = (round_row(values, trace), previous) {
                        let before = bytemuck::cast_slice(previous.row(row));
                        *result =
                            cosine(dot(before, trace), [dot(before, before), dot(trace, trace)]);
                    }
                },
            );
        });
    }

    pub fn finish(self, sequences: &Sequences, totals: &mut LayerTotals) -> Traces {
        for (site, cosines) in self.cosines {
            add_by_sequence(totals.inputs.entry(site).or_default(), sequences, |row| {
                cosines[row]
            });
        }
        self.current
    }
}

/// Exact, since rounded rows are scaled for their products to fit in 32 bits.
#[inline(always)]
fn dot(a: &[i16], b: &[i16]) -> f64 {
    a.iter()
        .zip(b)
        .fold(0_i32, |sum, (&a, &b)| {
            sum.wrapping_add(i32::from(a) * i32::from(b))
        })
        .into()
}
