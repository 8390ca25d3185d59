//! A layer that predicts a further token (MTP, NextN). For each token t after the first of a sequence:
//!
//! ```text
//! u      = eh_proj · [enorm(embedding[token t]) ; hnorm(h[t − 1])]
//! h[t]   = layer(u)
//! logits = head · output_norm(h[t])          for token t + 1
//! ```
//!
//! The first such layer takes h from the model's last layer, and each further one from the one before it. So
//! each has one token fewer. Only the inputs of its weights are wanted, and no logits are made.

use anyhow::Result;

use super::binder::{Binder, WeightShape};
use super::footprint::Footprint;
use super::layers::embedding::Embedding;
use super::layers::layer::Layer;
use super::layers::norm::{Norm, Normed};
use super::pass::halt::Halt;
use super::pass::{Demand, Pass};
use super::site::Site;
use super::spec::PredictionSpec;
use super::stream::{Sequences, Stream};
use super::weight::Weight;
use crate::kernels::{Matrix, Operand, Product};

const OWN_TABLE: &str = "nextn.embed_tokens";
const OWN_HEAD: &str = "nextn.shared_head_head";

pub struct PredictionLayer {
    /// This many tokens at the start of each sequence have no row in this layer.
    depth: usize,
    table: Weight, // (vocabulary, width)
    embedding_norm: Norm,
    /// This is the last norm of the stage before, if the layer reads through it.
    earlier_norm: Option<Norm>,
    hidden_norm: Norm,
    projection: Weight, // (width, 2 · width)
    layer: Layer,
    pub(super) output_norm: Norm,
    /// Only a head of its own gets an entry here.
    head: Option<Weight>, // (vocabulary, width)
}

/// What a prediction layer takes from the rest of the model.
pub struct Trunk<'a> {
    pub embedding: &'a Embedding,
    pub output_norm: &'a Norm,
    pub earlier_predictions: &'a [PredictionLayer],
}

/// The tokens that have a row in a prediction layer.
struct LaterTokens {
    sequences: Sequences,
    /// Each row is this row of the stream.
    stream_rows: Vec<usize>,
}

impl PredictionLayer {
    pub(super) fn bind(binder: &mut Binder, spec: &PredictionSpec, trunk: Trunk) -> Result<Self> {
        let width = binder.width;
        let vocabulary_shape = WeightShape::new(width, binder.vocabulary);
        let mut table = trunk.embedding.tokens.clone();
        if binder.has_weight(OWN_TABLE) {
            table = binder.table(OWN_TABLE, vocabulary_shape)?;
        }
        let earlier_norm = trunk
            .earlier_predictions
            .last()
            .map_or(trunk.output_norm, |earlier| &earlier.output_norm);
        let projection_shape = WeightShape::new(2 * width, width);
        let mut prediction = Self {
            depth: trunk.earlier_predictions.len() + 1,
            table,
            embedding_norm: Norm::bind(binder, spec.embedding_norm, width)?,
            earlier_norm: spec.reads_normed.then(|| earlier_norm.clone()),
            hidden_norm: Norm::bind(binder, spec.hidden_norm, width)?,
            projection: binder.weight("nextn.eh_proj", Site::Prediction, projection_shape)?,
            layer: Layer::bind(binder, &spec.layer, trunk.embedding)?,
            output_norm: Norm::bind_optional(binder, spec.output_norm, width)?
                .unwrap_or(trunk.output_norm.clone()),
            head: None,
        };
        if binder.has_weight(OWN_HEAD) {
            prediction.head = Some(binder.weight(OWN_HEAD, Site::Global, vocabulary_shape)?);
        }
        Ok(prediction)
    }

    /// Counts the multiply-adds for one token in a sequence of `context`.
    pub fn work(&self, context: usize) -> f64 {
        self.projection.work() + self.layer.work(context)
    }

    pub fn footprint(&self, context: usize) -> Footprint {
        let row_bytes = Matrix::<f32>::row_bytes(self.table.width);
        let joining = Footprint {
            per_wave_row: 0,
            per_batch_row: Operand::row_bytes(self.projection.width) + row_bytes,
            per_thread: Product::thread_bytes(self.projection.width),
        };
        let mut footprint = joining.then(self.layer.footprint(context));
        // The layer has a stream of its own.
        footprint.per_wave_row += row_bytes;
        footprint
    }

    /// Returns the new residual, if that was demanded. Rows that the layer does not have are as they were.
    pub fn run(
        &self,
        pass: &mut Pass,
        residual: &Matrix,
        demand: Demand,
    ) -> Result<Option<Matrix>, Halt> {
        let later = LaterTokens::of(pass.sequences, self.depth);
        if later.stream_rows.is_empty() {
            return Ok(None);
        }
        let mut own_pass = Pass {
            compute: pass.compute,
            batch_rows: pass.batch_rows,
            sequences: &later.sequences,
            observer: &mut *pass.observer,
            viewpoint: pass.viewpoint,
        };
        let outcome = self.run_on(&mut own_pass, residual, &later.stream_rows, demand);
        let number_outside = |sequence: usize| {
            let first_row = later.sequences.ranges[sequence].start;
            pass.sequences.owners[later.stream_rows[first_row]] as usize
        };
        let result = outcome.map_err(|halt| halt.renumbered(number_outside))?;
        let Some(result) = result.filter(|_| demand == Demand::Result) else {
            return Ok(None);
        };
        Ok(Some(pass.matrix_from_rows(
            residual.rows(),
            residual.columns(),
            |row, out| match later.stream_rows.binary_search(&row) {
                Ok(own_row) => out.copy_from_slice(result.row(own_row)),
                Err(_) => out.copy_from_slice(residual.row(row)),
            },
        )))
    }

    /// `pass` holds only the layer's own rows.
    fn run_on(
        &self,
        pass: &mut Pass,
        residual: &Matrix,
        stream_rows: &[usize],
        demand: Demand,
    ) -> Result<Option<Matrix>, Halt> {
        let mut stream = Stream {
            residual: self.join(pass, residual, stream_rows)?,
            shared: vec![],
        };
        let demand = if self.head.is_some() {
            Demand::Result
        } else {
            demand
        };
        let result = self.layer.run(pass, &mut stream, demand)?;
        drop(stream);
        if let (Some(head), Some(result)) = (&self.head, &result) {
            let normed = Normed {
                residual: result,
                norm: Some(&self.output_norm),
            };
            for batch in pass.batches() {
                let values = normed.copy(pass.compute.workspace, &batch.rows);
                pass.input(head, values, &batch.rows)?;
            }
        }
        Ok(result)
    }

    /// Computes the u of the formula.
    fn join(
        &self,
        pass: &mut Pass,
        residual: &Matrix,
        stream_rows: &[usize],
    ) -> Result<Matrix, Halt> {
        let width = self.table.width;
        let tokens = &pass.sequences.tokens;
        let mut joined = pass.matrix(tokens.len(), width); // (rows, width)
        for batch in pass.batches() {
            let rows = batch.rows;
            let embeddings = pass.look_up(&self.table, 0..width, rows.clone(), |row| {
                tokens[row] as usize
            });
            let pairs = pass.matrix_from_rows(rows.len(), 2 * width, |row, pair| {
                let (embedding, hidden) = pair.split_at_mut(width);
                self.embedding_norm.write(embeddings.row(row), embedding);
                hidden.copy_from_slice(residual.row(stream_rows[rows.start + row] - 1));
                if let Some(norm) = &self.earlier_norm {
                    norm.apply(hidden);
                }
                self.hidden_norm.apply(hidden);
            });
            drop(embeddings);
            let pairs = pass.input(&self.projection, pairs, &rows)?; // (batch rows, 2 · width)
            let projected = pass.project(&pairs, [&self.projection])?; // (batch rows, width)
            joined.update(rows, |row, values| {
                values.copy_from_slice(projected.row(row))
            });
        }
        Ok(joined)
    }
}

impl LaterTokens {
    /// Leaves out the first `depth` tokens of each sequence, and any sequence that has no others. Positions
    /// then count from 0 again, which changes nothing, as RoPE depends only on distances.
    fn of(all: &Sequences, depth: usize) -> Self {
        let ranges = all
            .ranges
            .iter()
            .map(|rows| rows.start + depth..rows.end)
            .filter(|rows| !rows.is_empty());
        Self {
            sequences: Sequences::new(ranges.clone().map(|rows| &all.tokens[rows])),
            stream_rows: ranges.flatten().collect(),
        }
    }
}
