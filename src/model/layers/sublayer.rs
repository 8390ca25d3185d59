//! One step of the residual stream.
//!
//! ```text
//! x ← x + scale · post_norm(operator(norm(x)))
//! ```

use anyhow::Result;

use super::embedding::Embedding;
use super::ffn::FeedForward;
use super::layer_input::LayerInput;
use super::mixer::{self, interface::Mixer};
use super::norm::{Norm, Normed};
use crate::kernels::{Matrix, Operand, vectorized};
use crate::model::binder::Binder;
use crate::model::footprint::Footprint;
use crate::model::pass::halt::Halt;
use crate::model::pass::{Demand, Pass};
use crate::model::spec::{OperatorSpec, Reads, SublayerSpec};
use crate::model::stream::Batch;

pub struct Sublayer {
    pub width: usize,
    reads: Reads,
    pub norm: Option<Norm>,
    operator: Operator,
    join: Join,
}

enum Operator {
    Mixer(Box<dyn Mixer>),
    FeedForward(Box<FeedForward>),
    LayerInput(Box<LayerInput>),
}

/// How an operator's result joins the residual stream.
struct Join {
    post_norm: Option<Norm>,
    scale: f32,
}

impl Sublayer {
    pub fn bind(binder: &mut Binder, spec: &SublayerSpec, embedding: &Embedding) -> Result<Self> {
        let width = binder.width;
        let norm = Norm::bind_optional(binder, spec.norm, width)?;
        let operator = match &spec.operator {
            OperatorSpec::Mixer(spec) => Operator::Mixer(mixer::bind(binder, spec)?),
            OperatorSpec::FeedForward(spec) => {
                Operator::FeedForward(FeedForward::bind(binder, spec)?.into())
            }
            OperatorSpec::LayerInput(spec) => {
                Operator::LayerInput(LayerInput::bind(binder, *spec, embedding)?.into())
            }
        };
        let join = Join {
            post_norm: Norm::bind_optional(binder, spec.join.post_norm, width)?,
            scale: spec.join.scale,
        };
        Ok(Self {
            width,
            reads: spec.reads,
            norm,
            operator,
            join,
        })
    }

    pub fn is_mixer(&self) -> bool {
        matches!(self.operator, Operator::Mixer(_))
    }

    pub fn work(&self, context: usize) -> f64 {
        match &self.operator {
            Operator::Mixer(mixer) => mixer.work(context),
            Operator::FeedForward(ffn) => ffn.work(),
            Operator::LayerInput(input) => input.work(),
        }
    }

    /// Leaves out the state that [`Self::run`] returns.
    pub fn footprint(&self, context: usize) -> Footprint {
        let mut footprint = match &self.operator {
            Operator::Mixer(mixer) => mixer.footprint(context),
            Operator::FeedForward(ffn) => return ffn.footprint(),
            Operator::LayerInput(input) => input.footprint(),
        };
        // The batch's normed rows come on top.
        footprint.per_batch_row += Operand::row_bytes(self.width);
        footprint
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
        let residual = match self.reads {
            Reads::Latest => latest,
            Reads::LayerStart => layer_start,
        };
        let x = Normed {
            residual,
            norm: self.norm.as_ref(),
        };
        let state = match &self.operator {
            Operator::Mixer(mixer) => self.run_in_batches(pass, x, latest, |pass, x, batch| {
                mixer.run(pass, x, batch, shared)
            })?,
            Operator::LayerInput(input) => {
                self.run_in_batches(pass, x, latest, |pass, x, batch| {
                    input.run(pass, x, &batch.rows)
                })?
            }
            // Experts take the whole wave at once, so that each of them is read only once.
            Operator::FeedForward(ffn) => {
                let Some(mut state) = ffn.run(pass, x, demand)? else {
                    return Ok(None);
                };
                state.update(0..latest.rows(), |row, y| {
                    self.join.apply(y, latest.row(row))
                });
                state
            }
        };
        Ok(Some(state))
    }

    fn run_in_batches(
        &self,
        pass: &mut Pass,
        x: Normed,
        latest: &Matrix,
        mut operator: impl FnMut(&mut Pass, Matrix, &Batch) -> Result<Matrix, Halt>,
    ) -> Result<Matrix, Halt> {
        let mut state = pass.matrix(latest.rows(), self.width);
        for batch in pass.batches() {
            let normed = x.copy(pass.compute.workspace, &batch.rows); // (batch rows, width)
            let y = operator(pass, normed, &batch)?; // (batch rows, width)
            state.update(batch.rows.clone(), |row, values| {
                values.copy_from_slice(y.row(row));
                self.join.apply(values, latest.row(batch.rows.start + row));
            });
        }
        Ok(state)
    }
}

impl Join {
    /// Turns one row of the operator's result into that row of the stream after it.
    fn apply(&self, y: &mut [f32], residual: &[f32]) {
        if let Some(norm) = &self.post_norm {
            norm.apply(y);
        }
        let scale = self.scale;
        vectorized(
            #[inline(always)]
            || {
                for (y, residual) in y.iter_mut().zip(residual) {
                    *y = residual + scale * *y;
                }
            },
        );
    }
}
