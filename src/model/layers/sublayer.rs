//! One step of the residual stream.
//!
//! ```text
//! x ← x + scale · post_norm(operator(norm(x)))
//! ```
//!
//! With several streams, a [`Connection`] says what is read, and what takes the place of the sum.

use anyhow::Result;

use super::connection::{Connection, Tap};
use super::embedding::Embedding;
use super::ffn::FeedForward;
use super::layer_input::LayerInput;
use super::mixer::{self, interface::Mixer};
use super::ngram::Ngram;
use super::norm::{Norm, Normed};
use crate::kernels::{Matrix, Operand};
use crate::model::binder::Binder;
use crate::model::footprint::Footprint;
use crate::model::pass::halt::Halt;
use crate::model::pass::{Demand, Pass};
use crate::model::spec::{OperatorSpec, SublayerSpec};
use crate::model::stream::Batch;

pub struct Sublayer {
    /// This is the width of the operator's input and result.
    width: usize,
    /// This counts the values of all streams.
    pub residual_width: usize,
    pub connection: Connection,
    pub norm: Option<Norm>,
    operator: Operator,
    join: Join,
}

enum Operator {
    Mixer(Box<dyn Mixer>),
    FeedForward(Box<FeedForward>),
    LayerInput(Box<LayerInput>),
    Ngram(Box<Ngram>),
}

/// How an operator's result joins the residual stream.
struct Join {
    post_norm: Option<Norm>,
    scale: f32,
}

impl Sublayer {
    pub fn bind(binder: &mut Binder, spec: &SublayerSpec, embedding: &Embedding) -> Result<Self> {
        let width = match spec.operator {
            OperatorSpec::Ngram(_) => embedding.residual_width(),
            _ => binder.width,
        };
        let connection = Connection::bind(binder, spec, embedding.streams)?;
        let norm = Norm::bind_optional(binder, spec.norm, width)?;
        let operator = match &spec.operator {
            OperatorSpec::Mixer(spec) => Operator::Mixer(mixer::bind(binder, spec)?),
            OperatorSpec::FeedForward(spec) => {
                Operator::FeedForward(FeedForward::bind(binder, spec)?.into())
            }
            OperatorSpec::LayerInput(spec) => {
                Operator::LayerInput(LayerInput::bind(binder, *spec, embedding)?.into())
            }
            OperatorSpec::Ngram(spec) => {
                Operator::Ngram(Ngram::bind(binder, spec, embedding.streams)?.into())
            }
        };
        let join = Join {
            post_norm: Norm::bind_optional(binder, spec.join.post_norm, width)?,
            scale: spec.join.scale,
        };
        Ok(Self {
            width,
            residual_width: embedding.residual_width(),
            connection,
            norm,
            operator,
            join,
        })
    }

    /// Whether it brings other tokens into a token's stream.
    pub fn is_mixer(&self) -> bool {
        matches!(self.operator, Operator::Mixer(_) | Operator::Ngram(_))
    }

    pub fn work(&self, context: usize) -> f64 {
        let operator = match &self.operator {
            Operator::Mixer(mixer) => mixer.work(context),
            Operator::FeedForward(ffn) => ffn.work(),
            Operator::LayerInput(input) => input.work(),
            Operator::Ngram(ngram) => ngram.work(),
        };
        operator + self.connection.work()
    }

    /// Leaves out the state that [`Self::run`] returns.
    pub fn footprint(&self, context: usize) -> Footprint {
        let mut footprint = match &self.operator {
            Operator::Mixer(mixer) => mixer.footprint(context),
            Operator::FeedForward(ffn) => ffn.footprint(),
            Operator::LayerInput(input) => input.footprint(),
            Operator::Ngram(ngram) => ngram.footprint(),
        };
        if !matches!(self.operator, Operator::FeedForward(_)) {
            // The batch's normed rows come on top.
            footprint.per_batch_row += Operand::row_bytes(self.width);
        } else if self.residual_width > self.width {
            // The result is too narrow to become the state.
            footprint.per_wave_row += Matrix::<f32>::row_bytes(self.width);
        }
        self.connection.footprint_around(footprint)
    }

    /// Returns the state of the stream that follows `latest`. With [`Demand::InputsOnly`] there may be none.
    pub fn run(
        &self,
        pass: &mut Pass,
        layer_start: &Matrix,
        latest: &Matrix,
        shared: &mut [Matrix],
        demand: Demand,
    ) -> Result<Option<Matrix>, Halt> {
        let tap = self.connection.open(pass, layer_start, latest, shared)?;
        let state = match &self.operator {
            Operator::Mixer(mixer) => {
                self.run_in_batches(pass, &tap, latest, |pass, x, batch| {
                    mixer.run(pass, x, batch, shared)
                })?
            }
            Operator::LayerInput(input) => {
                self.run_in_batches(pass, &tap, latest, |pass, x, batch| {
                    input.run(pass, x, &batch.rows)
                })?
            }
            Operator::Ngram(ngram) => {
                self.run_in_batches(pass, &tap, latest, |pass, x, batch| {
                    ngram.run(pass, x, batch)
                })?
            }
            // Experts take the whole wave at once, so that each of them is read only once.
            Operator::FeedForward(ffn) => {
                let Some(y) = ffn.run(pass, self.normed(&tap), layer_start, demand)? else {
                    return Ok(None);
                };
                let mut state = self.widened(pass, y);
                state.update(0..latest.rows(), |row, values| {
                    self.join(&tap, row, values, latest)
                });
                state
            }
        };
        Ok(Some(state))
    }

    fn normed<'a>(&'a self, tap: &'a Tap) -> Normed<'a> {
        Normed {
            residual: tap.x(),
            norm: self.norm.as_ref(),
        }
    }

    fn run_in_batches(
        &self,
        pass: &mut Pass,
        tap: &Tap,
        latest: &Matrix,
        mut operator: impl FnMut(&mut Pass, Normed, &Batch) -> Result<Matrix, Halt>,
    ) -> Result<Matrix, Halt> {
        let mut state = pass.matrix(latest.rows(), self.residual_width);
        for batch in pass.batches() {
            let y = operator(pass, self.normed(tap), &batch)?; // (batch rows, width)
            state.update(batch.rows.clone(), |row, values| {
                values[..self.width].copy_from_slice(y.row(row));
                self.join(tap, batch.rows.start + row, values, latest);
            });
        }
        Ok(state)
    }

    /// Gives each row of `y` room for all streams.
    fn widened(&self, pass: &Pass, y: Matrix) -> Matrix {
        if self.residual_width == self.width {
            return y;
        }
        pass.matrix_from_rows(y.rows(), self.residual_width, |row, out| {
            out[..self.width].copy_from_slice(y.row(row));
        })
    }

    /// Turns one row of the operator's result, at the start of `values`, into that row of the next state.
    fn join(&self, tap: &Tap, row: usize, values: &mut [f32], latest: &Matrix) {
        if let Some(norm) = &self.join.post_norm {
            norm.apply(&mut values[..self.width]);
        }
        tap.join(row, values, self.join.scale, latest.row(row));
    }
}
