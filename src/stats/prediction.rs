//! Loss and divergence from logits that come one tile of the vocabulary at a time.
//!
//! ```text
//! log_total  = ln Σ exp(logit)
//! loss       = log_total − logit[next token]
//! KL(p ‖ q)  = Σ p · (logit_p − logit_q) + log_total_q − log_total_p
//! ```

use std::ops::Range;

use super::RunningMean;
use crate::kernels::{Matrix, math, vectorized};
use crate::model::{Halt, Head, Input, Pass, Sequences};

/// Lists the rows that llama.cpp scores: the second half of each sequence, without the last token.
pub fn scored_rows(sequences: &Sequences) -> Vec<u32> {
    let scored = |rows: &Range<usize>| (rows.start + rows.len() / 2) as u32..rows.end as u32 - 1;
    sequences.ranges.iter().flat_map(scored).collect()
}

/// One row's online softmax over the tiles so far.
#[derive(Clone, Copy)]
pub struct Prediction {
    top_logit: f32,
    pub top_token: u32,
    /// Σ exp(logit − top_logit).
    mass: f64,
    next_token_logit: f32,
    /// Σ p · (logit_p − logit_q) for the base p, times the base's `mass`.
    excess: f64,
}

impl Prediction {
    const EMPTY: Self = Self {
        top_logit: f32::MIN,
        top_token: 0,
        mass: 0.0,
        next_token_logit: 0.0,
        excess: 0.0,
    };

    /// Leaves exp(logit − top_logit) in `logits`. Returns the factor that rescaled the earlier
    /// mass.
    #[inline(always)]
    fn add_tile(
        &mut self,
        logits: &mut [f32],
        first_token: usize,
        next_token: Option<usize>,
    ) -> f64 {
        let tile = first_token..first_token + logits.len();
        if let Some(token) = next_token.filter(|token| tile.contains(token)) {
            self.next_token_logit = logits[token - tile.start];
        }
        let top_logit = math::max(logits);
        let mut shrink = 1.0;
        if top_logit > self.top_logit {
            let place = logits.iter().position(|&it| it == top_logit).unwrap_or(0);
            shrink = (f64::from(self.top_logit) - f64::from(top_logit)).exp();
            self.top_token = (tile.start + place) as u32;
            self.top_logit = top_logit;
        }
        self.mass = self.mass * shrink + f64::from(math::exponentiate(logits, self.top_logit));
        shrink
    }

    fn log_total(&self) -> f64 {
        f64::from(self.top_logit) + self.mass.ln()
    }

    pub fn loss(&self) -> f64 {
        self.log_total() - f64::from(self.next_token_logit)
    }

    /// Gives KL(base ‖ self).
    pub fn divergence(&self, base: &Self) -> f64 {
        self.excess / base.mass + self.log_total() - base.log_total()
    }
}

/// The head's predictions for some rows of one model's final residual stream.
pub struct Predictions<'a> {
    head: &'a Head,
    /// Indices into the residual stream.
    rows: Vec<u32>,
    batches: Vec<Input>,
    /// One for each of `rows`.
    pub by_row: Vec<Prediction>,
}

/// The base model's logits for one span of the vocabulary, for others to be compared with.
pub struct BaseSpan {
    logits: Matrix, // (rows, span)
    /// exp(logit − top_logit), with the top logit as it was after their own tile.
    weights: Matrix, // (rows, span)
    shrinks: Vec<f64>, // (rows, tiles)
    tiles: usize,
}

impl<'a> Predictions<'a> {
    /// Prepares the head's input in batches of the pass's size.
    pub fn in_batches(
        head: &'a Head,
        pass: &Pass,
        residual: &Matrix,
        rows: Vec<u32>,
    ) -> Result<Self, Halt> {
        let mut batches = vec![];
        for batch in rows.chunks(pass.batch_rows) {
            batches.push(head.input(pass, residual, batch, &|_| {})?);
        }
        Ok(Self::new(head, rows, batches))
    }

    /// Prepares the head's input in one batch, as a base needs. `adjust` edits each normed row.
    pub fn at_once(
        head: &'a Head,
        pass: &Pass,
        residual: &Matrix,
        rows: Vec<u32>,
        adjust: &(dyn Fn(&mut [f32]) + Sync),
    ) -> Result<Self, Halt> {
        let batches = vec![head.input(pass, residual, &rows, adjust)?];
        Ok(Self::new(head, rows, batches))
    }

    fn new(head: &'a Head, rows: Vec<u32>, batches: Vec<Input>) -> Self {
        Self {
            head,
            by_row: vec![Prediction::EMPTY; rows.len()],
            rows,
            batches,
        }
    }

    /// Adds the whole vocabulary, with no base to compare with.
    pub fn add_all_spans(&mut self, pass: &Pass) -> Result<(), Halt> {
        for span in self.head.spans() {
            self.add_span(pass, &span, None)?;
        }
        self.check_finite(pass.sequences)
    }

    /// Adds one span, and returns it for others to compare with. Needs [`Self::at_once`].
    pub fn add_base_span(&mut self, pass: &Pass, span: &Range<usize>) -> Result<BaseSpan, Halt> {
        let logits = self.head.logits(pass, &self.batches[0], span.clone())?;
        let mut weights = pass.matrix(logits.rows(), logits.columns());
        let sequences = pass.sequences;
        let tiles = Head::tiles(span.len()).count();
        let mut shrinks = vec![0.0; self.rows.len() * tiles];
        let by_row = self.by_row.iter_mut().zip(shrinks.chunks_exact_mut(tiles));
        let mut records: Vec<_> = by_row.collect();
        weights.update_with(&mut records, |index, weights, (prediction, shrinks)| {
            weights.copy_from_slice(logits.row(index));
            let next_token = next_token(sequences, self.rows[index]);
            for (shrink, tile) in shrinks.iter_mut().zip(Head::tiles(span.len())) {
                let first_token = span.start + tile.start;
                *shrink = vectorized(
                    #[inline(always)]
                    || prediction.add_tile(&mut weights[tile], first_token, next_token),
                );
            }
        });
        Ok(BaseSpan {
            logits,
            weights,
            shrinks,
            tiles,
        })
    }

    /// Adds one span. With a `base` of n rows, row i is compared with its row i mod n.
    pub fn add_span(
        &mut self,
        pass: &Pass,
        span: &Range<usize>,
        base: Option<&BaseSpan>,
    ) -> Result<(), Halt> {
        let sequences = pass.sequences;
        let mut first = 0;
        for input in &self.batches {
            let mut logits = self.head.logits(pass, input, span.clone())?; // (batch rows, span)
            let predictions = &mut self.by_row[first..][..input.rows()];
            logits.update_with(predictions, |row, logits, prediction| {
                let index = first + row;
                let next_token = next_token(sequences, self.rows[index]);
                vectorized(
                    #[inline(always)]
                    || {
                        if let Some(base) = base {
                            prediction.excess = base.add_excess(index, prediction.excess, logits);
                        }
                        for tile in Head::tiles(span.len()) {
                            let first_token = span.start + tile.start;
                            prediction.add_tile(&mut logits[tile], first_token, next_token);
                        }
                    },
                );
            });
            first += input.rows();
        }
        Ok(())
    }

    /// Finite inputs and weights can still overflow in the logits.
    pub fn check_finite(&self, sequences: &Sequences) -> Result<(), Halt> {
        match self.by_row.iter().position(|row| !row.loss().is_finite()) {
            None => Ok(()),
            Some(index) => Err(Halt::NotFinite {
                tensor: self.head.weight.name.to_string(),
                in_weights: false,
                sequence: sequences.owners[self.rows[index] as usize] as usize,
            }),
        }
    }

    /// Averages a value over the rows of each sequence. `value` takes an index into [`Self::by_row`].
    pub fn means(&self, sequences: &Sequences, value: impl Fn(usize) -> f64) -> Vec<RunningMean> {
        let mut means = vec![RunningMean::default(); sequences.ranges.len()];
        for (index, &row) in self.rows.iter().enumerate() {
            means[sequences.owners[row as usize] as usize].add(value(index), 1.0);
        }
        means
    }
}

fn next_token(sequences: &Sequences, row: u32) -> Option<usize> {
    Some(*sequences.tokens.get(row as usize + 1)? as usize)
}

impl BaseSpan {
    #[inline(always)]
    fn add_excess(&self, index: usize, mut excess: f64, logits: &[f32]) -> f64 {
        let row = index % self.logits.rows();
        let shrinks = &self.shrinks[row * self.tiles..];
        for (tile, shrink) in Head::tiles(logits.len()).zip(shrinks) {
            let terms = [self.weights.row(row), self.logits.row(row), logits];
            let terms = terms.map(|values| &values[tile.clone()]);
            let in_tile = math::sum_of(terms, |[weight, base, own]| weight * (base - own));
            excess = excess * shrink + f64::from(in_tile);
        }
        excess
    }
}
