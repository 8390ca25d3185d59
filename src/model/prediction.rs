//! A layer for multi-token prediction (MTP, NextN). For each token t after the first of a sequence:
//!
//! ```text
//! u      = eh_proj · [enorm(embedding[token t]) ; hnorm(h[t − 1])]
//! h[t]   = layer(u)
//! logits = head · output_norm(h[t])          for token t + 1
//! ```
//!
//! The first such layer takes h from the model's last layer, and each further one from the one before it. So
//! each has one token fewer. With several residual streams, each has its own h and u.
//!
//! Only the inputs of its weights are wanted, and no logits are made.

use anyhow::Result;

use super::layers::embedding::Embedding;
use super::spec::PredictionSpec;
use super::{
    Binder, Demand, Footprint, Halt, Head, Layer, Norm, Pass, Sequences, Shape, Site, Stream,
    Weight,
};
use crate::kernels::Matrix;

const OWN_TABLE: &str = "nextn.embed_tokens";
const OWN_HEAD: &str = "nextn.shared_head_head";

pub struct PredictionLayer {
    /// Tokens at the start of each sequence that this layer skips: 1 in the first such layer.
    depth: usize,
    streams: usize,
    table: Weight, // (vocabulary, width)
    embedding_norm: Norm,
    /// The previous stage's final norm, if this layer reads its output.
    earlier_norm: Option<Norm>,
    hidden_norm: Norm,
    projection: Weight, // (width, 2 · width)
    layer: Layer,
    pub(super) output_norm: Norm,
    /// The layer's own head, if it has one. A head that is shared with the model is not recorded here.
    head: Option<Head>,
}

/// What a prediction layer takes from the rest of the model.
pub struct Trunk<'a> {
    pub embedding: &'a Embedding,
    pub head: &'a Head,
    pub earlier_predictions: &'a [PredictionLayer],
}

/// The tokens that have a row in a prediction layer.
struct LaterTokens {
    sequences: Sequences,
    /// For each row, its row in the model's stream.
    stream_rows: Vec<usize>,
}

impl PredictionLayer {
    pub(super) fn bind(binder: &mut Binder, spec: &PredictionSpec, trunk: Trunk) -> Result<Self> {
        let width = binder.width;
        let vocabulary_shape = Shape::new(width, binder.vocabulary);
        let mut table = trunk.embedding.tokens.clone();
        if binder.has_weight(OWN_TABLE) {
            table = binder.table(OWN_TABLE, vocabulary_shape)?;
            table = binder.give_entry(table, Site::Table);
        }
        let earlier_norm = trunk
            .earlier_predictions
            .last()
            .map_or(&trunk.head.norm, |earlier| &earlier.output_norm);
        let projection_shape = Shape::new(2 * width, width);
        let mut prediction = Self {
            depth: trunk.earlier_predictions.len() + 1,
            streams: trunk.embedding.streams,
            table,
            embedding_norm: Norm::bind(binder, spec.embedding_norm, width)?,
            earlier_norm: spec.reads_normed.then(|| earlier_norm.clone()),
            hidden_norm: Norm::bind(binder, spec.hidden_norm, width)?,
            projection: binder.weight("nextn.eh_proj", Site::Prediction, projection_shape)?,
            layer: Layer::bind(binder, &spec.layer, trunk.embedding)?,
            output_norm: Norm::bind_optional(binder, spec.output_norm, width)?
                .unwrap_or(trunk.head.norm.clone()),
            head: None,
        };
        if binder.has_weight(OWN_HEAD) {
            let weight = binder.weight(OWN_HEAD, Site::Global, vocabulary_shape)?;
            prediction.head = Some(trunk.head.with(prediction.output_norm.clone(), weight));
        }
        Ok(prediction)
    }

    /// Counts the multiply-adds for one token in a sequence of `context`.
    pub fn work(&self, context: usize) -> f64 {
        self.streams as f64 * self.projection.work() + self.layer.work(context)
    }

    pub fn footprint(&self, context: usize) -> Footprint {
        let row_bytes = Matrix::<f32>::row_bytes(self.table.width);
        let joining = Footprint::of_products(self.projection.width, 2 * row_bytes);
        let mut footprint = joining.then(self.layer.footprint(context));
        // The layer has a residual of its own.
        footprint.per_wave_row += Matrix::<f32>::row_bytes(self.streams * self.table.width);
        footprint
    }

    /// Returns the new residual, if it is demanded. The rows of skipped tokens are copied unchanged.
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
            head.show_inputs(pass, result)?;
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
        let mut joined = pass.matrix(tokens.len(), self.streams * width);
        for batch in pass.batches() {
            let rows = batch.rows;
            let embeddings = pass.look_up(&self.table, 0..width, rows.clone(), |row| {
                tokens[row] as usize
            });
            // The quantizers demand an imatrix entry for any table but `token_embd`. Ones weigh its columns equally.
            if self.table.site == Some(Site::Table) {
                let ones = pass.matrix_from_rows(rows.len(), width, |_, out| out.fill(1.0));
                pass.input(&self.table, ones, &rows)?;
            }
            for stream in 0..self.streams {
                let columns = stream * width..(stream + 1) * width;
                let pairs = pass.matrix_from_rows(rows.len(), 2 * width, |row, pair| {
                    let before = residual.row(stream_rows[rows.start + row] - 1);
                    self.write_pair(embeddings.row(row), &before[columns.clone()], pair);
                });
                let pairs = pass.input(&self.projection, pairs, &rows)?; // (batch rows, 2 · width)
                let projected = pass.project(&pairs, [&self.projection])?; // (batch rows, width)
                joined.update(rows.clone(), |row, values| {
                    values[columns.clone()].copy_from_slice(projected.row(row))
                });
            }
        }
        Ok(joined)
    }

    fn write_pair(&self, embedding: &[f32], hidden: &[f32], pair: &mut [f32]) {
        let (first, second) = pair.split_at_mut(embedding.len());
        self.embedding_norm.write(embedding, first);
        second.copy_from_slice(hidden);
        if let Some(norm) = &self.earlier_norm {
            norm.apply(second);
        }
        self.hidden_norm.apply(second);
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
