//! A layer: a list of sublayers, each of which adds to the residual stream.
//!
//! ```text
//! x ← x + scale · post_norm(operator(norm(x)))
//! ```
//!
//! With several streams, a [`Connection`] replaces the plain read and the plain sum.

use anyhow::Result;

use super::embedding::Embedding;
use super::ffn::FeedForward;
use super::mixer;
use super::mixer::Mixer;
use super::ngram::Ngram;
use super::per_layer_input::PerLayerInput;
use super::residual::{AttnRes, Branch, Connection};
use crate::kernels::{Matrix, Operand, math};
use crate::model::spec::{LayerSpec, OperatorSpec, SublayerSpec};
use crate::model::{
    Batch, Binder, Demand, Footprint, Halt, Norm, Normed, Pass, ResidualState, Site, Stream, Weight,
};

pub struct Layer {
    sublayers: Vec<Sublayer>,
    output_scale: Option<f32>,
    output_attn_res: Option<AttnRes>,
}

/// A matrix whose product, times `scale`, is added to the residual stream.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub weight: &'a Weight,
    pub scale: f32,
    /// How many of its matrices each token goes through.
    pub uses: usize,
}

impl Layer {
    pub(crate) fn bind(
        binder: &mut Binder,
        spec: &LayerSpec,
        embedding: &Embedding,
    ) -> Result<Self> {
        let mut sublayers = vec![];
        for sublayer in &spec.sublayers {
            sublayers.push(Sublayer::bind(binder, sublayer, embedding)?);
        }
        let mut output_scale = None;
        if let Some(tensor) = spec.output_scale {
            output_scale = Some(binder.vector(tensor, 1)?[0]);
        }
        let mut output_attn_res = None;
        if let Some(attn_res) = spec.output_attn_res {
            output_attn_res = Some(binder.globally(|binder| AttnRes::bind(binder, attn_res))?);
        }
        Ok(Self {
            sublayers,
            output_scale,
            output_attn_res,
        })
    }

    /// Counts the mixers at the start of the layer, which are scored as its attention half. The rest is its FFN half.
    pub fn leading_mixers(&self) -> usize {
        self.sublayers
            .iter()
            .take_while(|sublayer| sublayer.is_mixer())
            .count()
    }

    /// Whether the layer has both halves, and they run in parallel.
    pub fn has_parallel_halves(&self) -> bool {
        let mixers = self.leading_mixers();
        let second_half = self.sublayers.get(mixers);
        mixers > 0
            && second_half.is_some_and(|first| matches!(first.connection, Connection::LayerStart))
    }

    /// Lists the norm in front of each sublayer.
    pub fn norms(&self) -> impl Iterator<Item = Option<&Norm>> {
        self.sublayers.iter().map(|sublayer| sublayer.norm.as_ref())
    }

    /// Counts the multiply-adds for one token in a sequence of `context`. Those in `f32` count twice.
    pub fn work(&self, context: usize) -> f64 {
        self.sublayers
            .iter()
            .map(|sublayer| sublayer.work(context))
            .sum()
    }

    pub fn footprint(&self, context: usize) -> Footprint {
        let mut footprint = Footprint::default();
        let mut states = 0;
        for sublayer in &self.sublayers {
            // Every sublayer's output is kept for the observer.
            states += Matrix::<f32>::row_bytes(sublayer.residual_width);
            let mut own = sublayer.footprint(context);
            own.per_wave_row += states;
            footprint = footprint.then(own);
        }
        if let Some(attn_res) = &self.output_attn_res {
            footprint.per_wave_row = footprint.per_wave_row.max(states + attn_res.row_bytes());
        }
        footprint
    }

    /// Returns the new residual, if it is demanded. The stream keeps the old one, so that a stopped layer can run
    /// again.
    pub fn run(
        &self,
        pass: &mut Pass,
        stream: &mut Stream,
        demand: Demand,
    ) -> Result<Option<Matrix>, Halt> {
        let start = &stream.residual; // (rows, width)
        let mut states: Vec<Matrix> = vec![]; // each (rows, width)
        for (index, sublayer) in self.sublayers.iter().enumerate() {
            let is_last = index + 1 == self.sublayers.len();
            let demand = if is_last { demand } else { Demand::Result };
            let latest = states.last().unwrap_or(start);
            match sublayer.run(pass, start, latest, &mut stream.shared, demand)? {
                Some(state) => states.push(state),
                None => return Ok(None),
            }
        }
        if let Some(end) = states.last_mut() {
            self.scale_output(end);
        }
        self.show_states(pass, stream, &states);
        states
            .pop()
            .map(|end| self.read_output(pass, end, &mut stream.shared))
            .transpose()
    }

    pub fn sublayer_count(&self) -> usize {
        self.sublayers.len()
    }

    /// Does one part of [`Self::run`]. `residuals` are those at the layer's start, and after the sublayer before.
    pub fn run_sublayer(
        &self,
        index: usize,
        pass: &mut Pass,
        [start, latest]: [&Matrix; 2],
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let after = self.sublayers[index].run(pass, start, latest, shared, Demand::Result)?;
        Ok(after.expect("the result is demanded"))
    }

    /// Turns the residual after the last sublayer into the layer's result.
    pub fn finish(
        &self,
        pass: &mut Pass,
        mut end: Matrix,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        self.scale_output(&mut end);
        self.read_output(pass, end, shared)
    }

    fn scale_output(&self, end: &mut Matrix) {
        if let Some(scale) = self.output_scale {
            end.update(0..end.rows(), |_, values| math::scale(values, scale));
        }
    }

    fn read_output(
        &self,
        pass: &mut Pass,
        end: Matrix,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        match &self.output_attn_res {
            Some(attn_res) => attn_res.read(pass, &end, shared),
            None => Ok(end),
        }
    }

    /// Finds the matrix through which a sublayer writes to the residual stream, unless a norm or a blend follows it.
    pub fn writer(&self, index: usize) -> Option<Writer<'_>> {
        let sublayer = &self.sublayers[index];
        let weight = match &sublayer.operator {
            Operator::Mixer(mixer) => mixer.output()?,
            Operator::FeedForward(ffn) => ffn.output()?,
            Operator::PerLayerInput(_) => return None,
        };
        let is_added = matches!(
            sublayer.connection,
            Connection::Latest | Connection::LayerStart
        );
        (is_added && sublayer.post_norm.is_none()).then_some(Writer {
            weight,
            scale: sublayer.residual_scale,
            uses: match weight.site {
                Some(Site::ExpertHidden) => self.experts_per_token(),
                _ => 1,
            },
        })
    }

    pub fn writers(&self) -> impl Iterator<Item = Writer<'_>> {
        (0..self.sublayers.len()).filter_map(|index| self.writer(index))
    }

    pub(in crate::model) fn experts_per_token(&self) -> usize {
        let of_sublayer = |sublayer: &Sublayer| match &sublayer.operator {
            Operator::FeedForward(ffn) => ffn.experts_per_token(),
            _ => 0,
        };
        self.sublayers.iter().map(of_sublayer).max().unwrap_or(0)
    }

    /// Shows the observer the layer's input and `states`, the residual after each sublayer.
    fn show_states(&self, pass: &mut Pass, stream: &Stream, states: &[Matrix]) {
        let [saved_at_start, _] = self
            .sublayers
            .first()
            .map_or([0; 2], |first| first.connection.saved());
        let mut shown = vec![ResidualState {
            streams: &stream.residual,
            saved: &stream.shared[..saved_at_start],
        }];
        for (sublayer, streams) in self.sublayers.iter().zip(states) {
            let [_, saved] = sublayer.connection.saved();
            shown.push(ResidualState {
                streams,
                saved: &stream.shared[..saved],
            });
        }
        pass.observer.residuals(&shown);
    }
}

struct Sublayer {
    /// Channels of the operator's input and output.
    width: usize,
    /// Channels of all residual streams together.
    residual_width: usize,
    connection: Connection,
    norm: Option<Norm>,
    operator: Operator,
    post_norm: Option<Norm>,
    residual_scale: f32,
}

enum Operator {
    Mixer(Box<dyn Mixer>),
    FeedForward(Box<FeedForward>),
    PerLayerInput(Box<PerLayerInput>),
}

impl Sublayer {
    fn bind(binder: &mut Binder, spec: &SublayerSpec, embedding: &Embedding) -> Result<Self> {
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
            OperatorSpec::PerLayerInput(spec) => {
                Operator::PerLayerInput(PerLayerInput::bind(binder, *spec, embedding)?.into())
            }
            OperatorSpec::Ngram(spec) => {
                Operator::Mixer(Box::new(Ngram::bind(binder, spec, embedding.streams)?))
            }
        };
        Ok(Self {
            width,
            residual_width: embedding.residual_width(),
            connection,
            norm,
            operator,
            post_norm: Norm::bind_optional(binder, spec.post_norm, width)?,
            residual_scale: spec.residual_scale,
        })
    }

    fn is_mixer(&self) -> bool {
        matches!(self.operator, Operator::Mixer(_))
    }

    fn work(&self, context: usize) -> f64 {
        let operator = match &self.operator {
            Operator::Mixer(mixer) => mixer.work(context),
            Operator::FeedForward(ffn) => ffn.work(),
            Operator::PerLayerInput(input) => input.work(),
        };
        operator + self.connection.work()
    }

    /// Bounds the workspace, without the residual that [`Self::run`] returns.
    fn footprint(&self, context: usize) -> Footprint {
        let mut footprint = match &self.operator {
            Operator::Mixer(mixer) => mixer.footprint(context),
            Operator::FeedForward(ffn) => ffn.footprint(),
            Operator::PerLayerInput(input) => input.footprint(),
        };
        if !matches!(self.operator, Operator::FeedForward(_)) {
            // A mixer's footprint omits its input.
            footprint.per_batch_row += Operand::row_bytes(self.width);
        } else if self.residual_width > self.width {
            // With several streams, the FFN's output cannot be reused as the new residual.
            footprint.per_wave_row += Matrix::<f32>::row_bytes(self.width);
        }
        self.connection.footprint_around(footprint)
    }

    /// Returns the residual that follows `latest`. With [`Demand::InputsOnly`] there may be none.
    fn run(
        &self,
        pass: &mut Pass,
        layer_start: &Matrix,
        latest: &Matrix,
        shared: &mut [Matrix],
        demand: Demand,
    ) -> Result<Option<Matrix>, Halt> {
        let branch = self.connection.open(pass, layer_start, latest, shared)?;
        let state = match &self.operator {
            Operator::Mixer(mixer) => {
                self.run_in_batches(pass, &branch, latest, |pass, x, batch| {
                    mixer.run(pass, x, batch, shared)
                })?
            }
            Operator::PerLayerInput(input) => {
                self.run_in_batches(pass, &branch, latest, |pass, x, batch| {
                    input.run(pass, x, &batch.rows)
                })?
            }
            // Experts take the whole wave at once, so that each of them is read only once.
            Operator::FeedForward(ffn) => {
                let Some(y) = ffn.run(pass, self.normed(&branch), layer_start, demand)? else {
                    return Ok(None);
                };
                let mut state = self.widened(pass, y)?;
                state.update(0..latest.rows(), |row, values| {
                    self.join(&branch, row, values, latest)
                });
                state
            }
        };
        Ok(Some(state))
    }

    fn normed<'a>(&'a self, branch: &'a Branch) -> Normed<'a> {
        Normed {
            residual: branch.x(),
            norm: self.norm.as_ref(),
        }
    }

    fn run_in_batches(
        &self,
        pass: &mut Pass,
        branch: &Branch,
        latest: &Matrix,
        mut operator: impl FnMut(&mut Pass, Normed, &Batch) -> Result<Matrix, Halt>,
    ) -> Result<Matrix, Halt> {
        let mut state = pass.wave_matrix(self.residual_width)?;
        for batch in pass.batches() {
            let y = operator(pass, self.normed(branch), &batch)?; // (batch rows, width)
            state.update(batch.rows.clone(), |row, values| {
                values[..self.width].copy_from_slice(y.row(row));
                self.join(branch, batch.rows.start + row, values, latest);
            });
        }
        Ok(state)
    }

    /// Gives each row of `y` room for all streams.
    fn widened(&self, pass: &Pass, y: Matrix) -> Result<Matrix, Halt> {
        if self.residual_width == self.width {
            return Ok(y);
        }
        pass.wave_from_rows(self.residual_width, |row, out| {
            out[..self.width].copy_from_slice(y.row(row));
        })
    }

    /// Replaces one row of the operator's output, at the start of `values`, by that row of the new residual.
    fn join(&self, branch: &Branch, row: usize, values: &mut [f32], latest: &Matrix) {
        if let Some(norm) = &self.post_norm {
            norm.apply(&mut values[..self.width]);
        }
        branch.join(row, values, self.residual_scale, latest.row(row));
    }
}
