//! Loss and divergence from logits that come one tile of the vocabulary at a time.

use std::ops::Range;

use rayon::prelude::*;

use crate::kernels::{Matrix, math, vectorized};
use crate::model::{Halt, Head, Input, Pass, Sequences};
use crate::stats::RunningMean;

/// The rows that llama.cpp scores: the second half of each sequence, but for the last, which has no next token.
pub fn scored_rows(sequences: &Sequences) -> Vec<u32> {
    let scored = |rows: &Range<usize>| (rows.start + rows.len() / 2) as u32..rows.end as u32 - 1;
    sequences.ranges.iter().flat_map(scored).collect()
}

/// What is known of one row's distribution from the tiles so far.
#[derive(Clone, Copy)]
pub struct Prediction {
    top: f32,
    pub top_token: u32,
    /// The sum of e^(logit - top).
    mass: f64,
    next_token_logit: f32,
    /// The base's probabilities times how far its logits lie above these, in the units of the base's mass.
    excess: f64,
}

impl Prediction {
    const EMPTY: Self = Self {
        top: f32::MIN,
        top_token: 0,
        mass: 0.0,
        next_token_logit: 0.0,
        excess: 0.0,
    };

    /// Leaves e^(logit - top) in `logits`, and returns the factor by which the earlier mass shrank.
    #[inline(always)]
    fn add(&mut self, logits: &mut [f32], first_token: usize, next_token: Option<&u32>) -> f64 {
        let next =
            next_token.and_then(|&token| logits.get((token as usize).checked_sub(first_token)?));
        self.next_token_logit = next.copied().unwrap_or(self.next_token_logit);
        let (top, mut shrink) = (math::max(logits), 1.0);
        if top > self.top {
            self.top_token =
                (first_token + logits.iter().position(|&logit| logit == top).unwrap_or(0)) as u32;
            shrink = (f64::from(self.top) - f64::from(top)).exp();
            self.top = top;
        }
        self.mass = self.mass * shrink + f64::from(math::exponentiate(logits, self.top));
        shrink
    }

    fn log_total(&self) -> f64 {
        f64::from(self.top) + self.mass.ln()
    }

    pub fn loss(&self) -> f64 {
        self.log_total() - f64::from(self.next_token_logit)
    }

    /// KL(base || self).
    pub fn divergence(&self, base: &Self) -> f64 {
        self.excess / base.mass + self.log_total() - base.log_total()
    }
}

/// Some rows at the end of one model, ready for its head.
pub struct Scored<'a> {
    head: &'a Head,
    pub rows: Vec<u32>,
    batches: Vec<Input>,
    pub predictions: Vec<Prediction>,
}

impl<'a> Scored<'a> {
    pub fn new(
        head: &'a Head,
        pass: &Pass,
        residual: &Matrix,
        rows: Vec<u32>,
        batch_rows: usize,
    ) -> Self {
        let batches = rows
            .chunks(batch_rows.max(1))
            .map(|rows| head.input(pass, residual, rows.to_vec(), None))
            .collect();
        Self {
            head,
            batches,
            predictions: vec![Prediction::EMPTY; rows.len()],
            rows,
        }
    }

    /// The same rows in one batch, rounded to 8 bits in blocks of `block_len`.
    pub fn rounded(&self, pass: &Pass, residual: &Matrix, block_len: usize) -> Self {
        let batches = vec![
            self.head
                .input(pass, residual, self.rows.clone(), Some(block_len)),
        ];
        Self {
            head: self.head,
            rows: self.rows.clone(),
            batches,
            predictions: vec![Prediction::EMPTY; self.rows.len()],
        }
    }

    pub fn predict(&mut self, pass: &mut Pass) -> Result<(), Halt> {
        for tile in self.head.tiles() {
            self.add_tile(pass, &tile, None)?;
        }
        self.check(pass.sequences)
    }

    /// Starts a comparison on one tile. The rows must form one batch.
    pub fn base_tile(&mut self, pass: &mut Pass, tile: &Range<usize>) -> Result<BaseTile, Halt> {
        let logits = self.head.logits(pass, &self.batches[0], tile.clone())?;
        let mut weights = Matrix::new(logits.rows(), logits.columns());
        let (tokens, rows) = (&pass.sequences.tokens, &self.rows);
        let targets = weights
            .par_rows_mut(0..rows.len())
            .zip(&mut self.predictions)
            .enumerate();
        let shrinks = targets.map(|(index, (weights, prediction))| {
            weights.copy_from_slice(logits.row(index));
            vectorized(
                #[inline(always)]
                || prediction.add(weights, tile.start, tokens.get(rows[index] as usize + 1)),
            )
        });
        Ok(BaseTile {
            shrinks: shrinks.collect(),
            logits,
            weights,
        })
    }

    /// The rows repeat those of `base`, if there is one, any number of times.
    pub fn add_tile(
        &mut self,
        pass: &mut Pass,
        tile: &Range<usize>,
        base: Option<&BaseTile>,
    ) -> Result<(), Halt> {
        let mut first = 0;
        for input in &self.batches {
            let mut logits = self.head.logits(pass, input, tile.clone())?;
            let (tokens, rows) = (&pass.sequences.tokens, &self.rows);
            let targets = logits
                .par_rows_mut(0..input.rows())
                .zip(&mut self.predictions[first..]);
            targets
                .zip(first..rows.len())
                .for_each(|((logits, prediction), index)| {
                    vectorized(
                        #[inline(always)]
                        || {
                            if let Some(base) = base {
                                prediction.excess =
                                    base.add_excess(index, prediction.excess, logits);
                            }
                            prediction.add(
                                logits,
                                tile.start,
                                tokens.get(rows[index] as usize + 1),
                            );
                        },
                    );
                });
            first += input.rows();
        }
        Ok(())
    }

    /// Finite inputs and weights can still overflow in the logits.
    pub fn check(&self, sequences: &Sequences) -> Result<(), Halt> {
        let Some(index) = self
            .predictions
            .iter()
            .position(|found| !found.loss().is_finite())
        else {
            return Ok(());
        };
        let sequence = sequences.owners[self.rows[index] as usize] as usize;
        Err(Halt::NotFinite {
            tensor: self.head.weight.name.to_string(),
            in_weights: false,
            sequence,
        })
    }

    /// For each sequence, the mean of a value of its rows, which are given by their index here.
    pub fn means(&self, sequences: &Sequences, value: impl Fn(usize) -> f64) -> Vec<RunningMean> {
        let mut means = vec![RunningMean::default(); sequences.ranges.len()];
        for (index, &row) in self.rows.iter().enumerate() {
            means[sequences.owners[row as usize] as usize].add(value(index), 1.0);
        }
        means
    }
}

pub struct BaseTile {
    logits: Matrix,
    weights: Matrix,
    shrinks: Vec<f64>,
}

impl BaseTile {
    #[inline(always)]
    fn add_excess(&self, index: usize, excess: f64, logits: &[f32]) -> f64 {
        let row = index % self.shrinks.len();
        let terms = [self.weights.row(row), self.logits.row(row), logits];
        excess * self.shrinks[row]
            + f64::from(math::sum_of(terms, |[weight, base, own]| {
                weight * (base - own)
            }))
    }
}
