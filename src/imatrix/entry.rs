//! One weight's entry: `sums[c] = Σ x[c]²` over the inputs `x` that the weight has seen.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

const NOT_FINITE: &str = "NaN or infinity";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Sums of squares, shaped `[expert][column]`. Copied on write.
    pub sums: Arc<Vec<f64>>,
    /// Sums of the inputs themselves, in the same shape, if every part of the entry had them.
    pub signed_sums: Option<Arc<Vec<f64>>>,
    /// The number of tokens for each expert. Dense and per-head weights have one count.
    pub counts: Vec<u64>,
}

impl Entry {
    pub fn new(sums: Vec<f64>, counts: Vec<u64>) -> Self {
        let sums = Arc::new(sums);
        Self {
            sums,
            signed_sums: None,
            counts,
        }
    }

    /// Makes an entry with one count, by changing both kinds of sums alike.
    pub(super) fn mapped(&self, count: u64, change: impl Fn(&[f64]) -> Vec<f64>) -> Self {
        let change = |sums: &Arc<Vec<f64>>| Arc::new(change(sums));
        Self {
            sums: change(&self.sums),
            signed_sums: self.signed_sums.as_ref().map(change),
            counts: vec![count],
        }
    }

    /// Adds up its heads of `width` columns.
    pub fn pooled(&self, width: usize, count: u64) -> Self {
        self.mapped(count, |sums| {
            let of_column = |column: usize| sums[column..].iter().step_by(width).sum();
            (0..width).map(of_column).collect()
        })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.sums[..]) * (1 + usize::from(self.signed_sums.is_some()))
    }

    pub fn sums_mut(&mut self) -> &mut Vec<f64> {
        Arc::make_mut(&mut self.sums)
    }

    /// Yields each expert's sums and count, to be changed.
    pub(super) fn blocks_mut(&mut self) -> impl Iterator<Item = (&mut [f64], &mut u64)> {
        let width = self.width();
        let sums = Arc::make_mut(&mut self.sums);
        sums.chunks_exact_mut(width).zip(&mut self.counts)
    }

    pub fn width(&self) -> usize {
        self.sums.len() / self.counts.len()
    }

    /// Yields each expert's sums and count.
    pub fn blocks(&self) -> impl Iterator<Item = (&[f64], u64)> {
        self.sums
            .chunks_exact(self.width())
            .zip(self.counts.iter().copied())
    }

    /// Names what makes the values unfit for a quantizer, in words that follow "holds".
    pub fn defect(&self) -> Option<&'static str> {
        let mut signed_sums = self.signed_sums.iter().flat_map(|sums| sums.iter());
        defect(&self.sums).or_else(|| {
            signed_sums
                .any(|sum| !sum.is_finite())
                .then_some(NOT_FINITE)
        })
    }

    pub(super) fn check_shape(&self, name: &str) -> Result<()> {
        let sums = self.sums.len();
        let counts = self.counts.len();
        ensure!(
            sums > 0 && sums.is_multiple_of(counts),
            "entry {name} has {sums} values for {counts} counts"
        );
        Ok(())
    }
}

fn defect(values: &[f64]) -> Option<&'static str> {
    if values.iter().any(|value| !value.is_finite()) {
        Some(NOT_FINITE)
    } else if values.iter().any(|&value| value < 0.0) {
        Some("a negative value")
    } else {
        None
    }
}

pub fn check_values(name: &str, values: &[f64]) -> Result<()> {
    match defect(values) {
        Some(defect) => bail!("entry {name} holds {defect}"),
        None => Ok(()),
    }
}
