//! A model as a list of stages, which a stream of embedded tokens goes through in order.

use std::iter::once;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::layers::embedding::Embedding;
use super::prediction::Trunk;
use super::{
    Architecture, Binder, Footprint, Halt, Head, Layer, ModelFile, ModelOptions, Pass,
    PredictionLayer, RuntimeShape, Slot, Stream, Unused, families,
};
use crate::gguf::{Gguf, Pager, Tensor, layer_of};
use crate::kernels::{Matrix, vectorized};
use crate::quant::{Decoder, StoredRows};

pub struct Model {
    pub gguf: Gguf,
    pub architecture: &'static str,
    pub pager: Arc<Pager>,
    /// Tokens in the longest sequence.
    pub context: usize,
    /// Whether attention is causal. In some embedding models it is not.
    pub is_causal: bool,
    /// The recorded inputs, in the order of their stages.
    pub slots: Vec<Slot>,
    /// The index of each tensor that takes no part in the forward pass, with the reason.
    pub unused: Vec<(usize, Unused)>,
    pub layers: Vec<Layer>,
    pub head: Head,
    /// The MTP layers, if they were asked for.
    pub predictions: Vec<PredictionLayer>,
    pub runtime: RuntimeShape,
    embedding: Embedding,
    shared_widths: Vec<usize>,
}

/// The work between two points at which a wave can be stopped, saved and resumed.
#[derive(Clone, Copy)]
pub enum Stage<'a> {
    Layer(&'a Layer),
    Head(&'a Head),
    Prediction(&'a PredictionLayer),
}

impl Model {
    /// Fails early on a file that is no model, or of an unknown architecture.
    pub fn check_kind(gguf: &Gguf) -> Result<()> {
        families::architecture_of(gguf).map(drop)
    }

    /// Checks every key and tensor that the forward pass needs, and reads only the small ones.
    pub fn bind(gguf: Gguf, options: &ModelOptions) -> Result<Self> {
        let architecture = families::architecture_of(&gguf)?;
        Self::bind_as(architecture, gguf, options)
    }

    /// Binds the file by this description, whichever architecture the file itself names.
    pub fn bind_as(
        architecture: &Architecture,
        gguf: Gguf,
        options: &ModelOptions,
    ) -> Result<Self> {
        let file = architecture.open(&gguf, options)?;
        let pager = Arc::new(Pager::default());
        let mut binder = Binder::new(&file, Arc::clone(&pager), architecture.ignored);

        let ends = (architecture.ends)(&file)?;
        let embedding = Embedding::bind(&mut binder, &ends)?;
        let mut layers = vec![];
        let mut runtime = RuntimeShape::default();
        let streams = ends.streams.map_or(1, |streams| streams.count);
        for index in 0..file.layers {
            let spec = (architecture.layer)(&file, index)?;
            let bind = |binder: &mut Binder| Layer::bind(binder, &spec, &embedding);
            layers.push(binder.in_layer(index, spec.required_biases, bind)?);
            runtime.add_layer(&spec, file.width, streams);
        }
        if families::CACHING_PREDICTIONS.contains(&architecture.name) {
            // A layer that does not run must not make the file fail.
            let specs = (file.layers..file.stored_layers)
                .flat_map(|index| (architecture.layer)(&file, index));
            specs.for_each(|spec| runtime.add_layer(&spec, file.width, streams));
        }
        let experts = layers.iter().map(Layer::experts_per_token).max();
        runtime.experts_per_token = experts.unwrap_or(0) as u64;
        let trained = file.keys.tokens("context_length")?;
        runtime.trained_context = trained
            .filter(|&tokens| tokens > 0)
            .map(|tokens| tokens as u64);
        let head = Head::bind(
            &mut binder,
            &ends,
            &embedding.tokens,
            options.records_output,
        )?;
        let mut predictions = vec![];
        if options.runs_prediction_layers {
            predictions = bind_predictions(architecture, &file, &mut binder, &embedding, &head)?;
        }
        let skipped_layers = file.layers + predictions.len()..file.stored_layers;
        let bound = binder.finish(architecture.name, skipped_layers)?;
        Ok(Self {
            is_causal: file.is_causal,
            gguf,
            architecture: architecture.name,
            pager,
            context: options.context,
            slots: bound.slots,
            unused: bound.unused,
            layers,
            head,
            predictions,
            runtime,
            embedding,
            shared_widths: bound.shared.iter().map(|&(_, width)| width).collect(),
        })
    }

    /// Lists the stages in the order in which they run. A layer's stage has the layer's own number.
    pub fn stages(&self) -> impl Iterator<Item = Stage<'_>> {
        self.layers
            .iter()
            .map(Stage::Layer)
            .chain([Stage::Head(&self.head)])
            .chain(self.predictions.iter().map(Stage::Prediction))
    }

    pub fn stage_count(&self) -> usize {
        self.stages().count()
    }

    pub fn head_stage(&self) -> usize {
        self.layers.len()
    }

    /// Gives the positions in [`Self::slots`] of one stage's slots.
    pub fn slots_of(&self, stage: usize) -> std::ops::Range<usize> {
        let first_of = |stage: usize| self.slots.partition_point(|slot| slot.stage < stage);
        first_of(stage)..first_of(stage + 1)
    }

    pub fn has_output_entry(&self) -> bool {
        !self.slots_of(self.head_stage()).is_empty()
    }

    /// Whether the output matrix is also the table of token embeddings.
    pub fn has_tied_embedding(&self) -> bool {
        self.head.weight.tensor == self.embedding.tokens.tensor
    }

    /// The most routed experts that a token goes through in one layer.
    pub fn experts_per_token(&self) -> usize {
        self.runtime.experts_per_token as usize
    }

    pub fn vocabulary(&self) -> usize {
        self.embedding.tokens.rows
    }

    /// Lists the tensors that the logits depend on, with their positions in the file.
    pub fn used_tensors(&self) -> impl Iterator<Item = (usize, &Tensor)> {
        let tensors = self.gguf.tensors().iter().enumerate();
        tensors.filter(|(index, tensor)| {
            let predicts = layer_of(&tensor.name).is_some_and(|layer| layer >= self.layers.len());
            !predicts && self.unused.iter().all(|(unused, _)| unused != index)
        })
    }

    /// Lists the widths of a stream's matrices, the residual first.
    pub fn stream_widths(&self) -> impl Iterator<Item = usize> {
        once(self.embedding.residual_width()).chain(self.shared_widths.iter().copied())
    }

    /// Makes the stream that enters the first stage.
    pub fn embed(&self, pass: &Pass) -> Result<Stream, Halt> {
        let shared = self
            .shared_widths
            .iter()
            .map(|&width| pass.wave_of_zeros(width));
        Ok(Stream {
            residual: self.embedding.residual(pass)?,
            shared: shared.collect::<Result<_, _>>()?,
        })
    }

    /// Decodes a row of one of the file's tensors, counted through all of its matrices.
    pub fn read_row(&self, tensor: &Tensor, row: usize, values: &mut [f32]) {
        let decoder = Decoder::new(tensor.ty).expect("the tensor is bound");
        let stored = StoredRows::new(decoder, tensor.data.bytes(), values.len());
        vectorized(
            #[inline(always)]
            || stored.decode(row..row + 1, 0..values.len(), values),
        );
        self.pager
            .touched(&tensor.data, stored.byte_range(row..row + 1));
    }

    /// Fails if the file has changed since it was opened. Call it after a stage, before its results are kept.
    pub fn check_unchanged(&self) -> Result<(), Halt> {
        self.gguf.check_unchanged().map_err(Halt::Changed)
    }

    /// Counts the multiply-adds for one token of a chunk. Those in `f32` count twice.
    pub fn work(&self) -> f64 {
        self.stages().map(|stage| self.work_in_chunk(stage)).sum()
    }

    /// Gives each stage's share of [`Self::work`].
    pub fn shares_of_work(&self) -> Vec<f64> {
        let total = self.work();
        self.stages()
            .map(|stage| self.work_in_chunk(stage) / total)
            .collect()
    }

    fn work_in_chunk(&self, stage: Stage) -> f64 {
        match stage {
            Stage::Layer(layer) => layer.work(self.context),
            // Only the second half of a chunk is scored.
            Stage::Head(head) => head.work() / 2.0,
            Stage::Prediction(layer) => layer.work(self.context),
        }
    }

    pub fn footprint(&self) -> Footprint {
        let of_stage = |stage| match stage {
            Stage::Layer(layer) => layer.footprint(self.context),
            Stage::Head(head) => head.footprint(),
            Stage::Prediction(layer) => layer.footprint(self.context),
        };
        let stages = self.stages().map(of_stage);
        let mut footprint = stages.fold(Footprint::default(), Footprint::then);
        footprint.per_wave_row += self
            .stream_widths()
            .map(Matrix::<f32>::row_bytes)
            .sum::<usize>();
        footprint
    }
}

/// Binds the prediction layers that the file holds. Its keys may also count some in a separate file.
fn bind_predictions(
    architecture: &Architecture,
    file: &ModelFile,
    binder: &mut Binder,
    embedding: &Embedding,
    head: &Head,
) -> Result<Vec<PredictionLayer>> {
    let mut predictions = vec![];
    for index in (file.layers..file.stored_layers).take_while(|&index| file.gguf.has_layer(index)) {
        let describe = architecture.prediction.with_context(|| {
            format!(
                "the prediction layers of architecture {} cannot be run; leave out --nextn",
                architecture.name
            )
        })?;
        let spec = describe(file, index, (architecture.layer)(file, index)?);
        let trunk = Trunk {
            embedding,
            head,
            earlier_predictions: &predictions,
        };
        let bind = |binder: &mut Binder| PredictionLayer::bind(binder, &spec, trunk);
        predictions.push(binder.in_layer(index, spec.layer.required_biases, bind)?);
    }
    Ok(predictions)
}
