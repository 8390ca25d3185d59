//! One weight's entry: `sums[c] = Σ x[c]²` over the inputs `x` that the weight has seen.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Sums of squares, shaped `[expert][column]`. Copied on write.
    pub sums: Arc<Vec<f64>>,
    /// The number of tokens for each expert. Dense and per-head weights have one count.
    pub counts: Vec<u64>,
}

impl Entry {
    pub fn new(sums: Vec<f64>, counts: Vec<u64>) -> Self {
        let sums = Arc::new(sums);
        Self { sums, counts }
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
        defect(&self.sums)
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
        Some("NaN or infinity")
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
