//! Finds tensors by name, checks their shapes, and refuses a file with tensors that the model does not use.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::layers::rope::Rope;
use super::spec::{RopeFactors, RopeSpec};
use super::{ModelFile, Shared, Site, Slot, Unused, Weight};
use crate::gguf::{Gguf, Pager, Tensor, layer_of, name_in_layer};
use crate::quant::{Decoder, GgmlType, StoredRows};

/// Name prefixes of the vision and audio encoders and their projector.
const OTHER_MODALITIES: [&str; 3] = ["v.", "a.", "mm."];

/// Name prefix of a reranker's classification head.
const CLASSIFIER: &str = "cls.";

/// The shape that a weight must have.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Input channels.
    pub width: usize,
    /// Output channels, or `None` to accept what the file has.
    pub rows: Option<usize>,
    /// Number of experts or heads, or 1 for a dense weight.
    pub matrices: usize,
}

impl Shape {
    pub fn new(width: usize, rows: usize) -> Self {
        Self {
            width,
            rows: Some(rows),
            matrices: 1,
        }
    }

    pub fn with_any_rows(width: usize) -> Self {
        Self {
            width,
            rows: None,
            matrices: 1,
        }
    }

    pub fn stacked(self, matrices: usize) -> Self {
        Self { matrices, ..self }
    }
}

pub struct Binder<'a> {
    gguf: &'a Gguf,
    pager: Arc<Pager>,
    /// Channels of the residual stream.
    pub width: usize,
    /// Rows of the token embedding, or 0 until that is bound.
    pub vocabulary: usize,
    /// Tokens in the longest sequence.
    pub context: usize,
    /// Number of layers, without the prediction layers.
    pub layers: usize,
    pub is_causal: bool,
    /// Tensor names, without `blk.N.`, that are accepted but not used.
    ignored: &'static [&'static str],
    /// The layer whose `blk.N.` prefix names get, or `None` for global tensors.
    layer: Option<usize>,
    required_biases: &'static [&'static str],
    /// The distinct RoPE tables so far, which layers share.
    ropes: Vec<Arc<Rope>>,
    /// For each tensor of the file, whether it has been bound or set aside.
    claimed: Vec<bool>,
    found: Bound,
}

/// What binding has found out about the model as a whole.
#[derive(Default)]
pub struct Bound {
    pub slots: Vec<Slot>,
    pub unused: Vec<(usize, Unused)>,
    /// The content and the columns of each matrix in `Stream::shared`.
    pub shared: Vec<(Shared, usize)>,
}

impl<'a> Binder<'a> {
    pub fn new(file: &ModelFile<'a>, pager: Arc<Pager>, ignored: &'static [&'static str]) -> Self {
        let gguf = file.gguf;
        Self {
            gguf,
            pager,
            width: file.width,
            vocabulary: 0,
            context: file.options.context,
            layers: file.layers,
            is_causal: file.is_causal,
            ignored,
            layer: None,
            required_biases: &[],
            ropes: vec![],
            claimed: vec![false; gguf.tensors().len()],
            found: Bound::default(),
        }
    }

    /// Binds the tensors of one layer.
    pub fn in_layer<T>(
        &mut self,
        layer: usize,
        required_biases: &'static [&'static str],
        bind: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.layer = Some(layer);
        self.required_biases = required_biases;
        let bound = bind(self);
        self.layer = None;
        self.required_biases = &[];
        bound
    }

    /// Binds global tensors from within a layer.
    pub fn globally<T>(&mut self, bind: impl FnOnce(&mut Self) -> T) -> T {
        let layer = self.layer.take();
        let bound = bind(self);
        self.layer = layer;
        bound
    }

    /// The index of the stage being bound: the layers come first, then the head, then the prediction layers.
    pub fn stage(&self) -> usize {
        match self.layer {
            Some(layer) if layer < self.layers => layer,
            Some(layer) => layer + 1,
            None => self.layers,
        }
    }

    pub fn has_weight(&self, kind: &str) -> bool {
        self.index_of(&format!("{kind}.weight")).is_some()
    }

    /// Decodes all values of a small tensor, whatever its shape.
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let index = self.claim(name)?;
        let tensor = &self.gguf.tensors()[index];
        let decoder = decoder_of(tensor)?;
        let Tensor {
            name, shape, data, ..
        } = tensor;
        ensure!(
            shape.iter().product::<usize>() == len,
            "tensor {name} has shape {shape:?}, not {len} values"
        );
        let mut values = vec![0.0; len];
        let width = shape[0];
        StoredRows::new(decoder, data.bytes(), width).decode(0..len / width, 0..width, &mut values);
        // Small tensors are scattered over the file, and each read also maps the pages around it.
        data.release();
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "tensor {name} holds NaN or infinity"
        );
        Ok(values)
    }

    pub fn optional_vector(&mut self, name: &str, len: usize) -> Result<Option<Vec<f32>>> {
        match self.index_of(name) {
            Some(_) => Ok(Some(self.vector(name, len)?)),
            None => Ok(None),
        }
    }

    /// Reads a table of `i32` with `width` values for each token, all of which must be below `limit`.
    pub fn indices(&mut self, name: &str, width: usize, limit: usize) -> Result<Vec<u32>> {
        let index = self.claim(name)?;
        let Tensor {
            name,
            shape,
            ty,
            data,
        } = &self.gguf.tensors()[index];
        ensure!(
            *ty == GgmlType::I32 && shape[..] == [width, self.vocabulary],
            "tensor {name} is {} of shape {shape:?}, not i32 of shape {:?}",
            ty.name(),
            [width, self.vocabulary]
        );
        let (words, _) = data.bytes().as_chunks();
        let values: Vec<_> = words.iter().map(|&word| u32::from_le_bytes(word)).collect();
        data.release();
        ensure!(
            values.iter().all(|&value| (value as usize) < limit),
            "tensor {name} holds an index that is not below {limit}"
        );
        Ok(values)
    }

    pub fn rope(&mut self, spec: &RopeSpec, head_dim: usize) -> Result<Arc<Rope>> {
        spec.check_fits(head_dim)?;
        let len = spec.rotary_dim;
        let factors = self.globally(|binder| binder.rope_factors(spec.factors, len / 2))?;
        let frequencies = Rope::frequencies(spec, factors.as_deref());
        if let Some(known) = self
            .ropes
            .iter()
            .find(|rope| rope.is_for(spec, &frequencies))
        {
            return Ok(Arc::clone(known));
        }
        let rope = Arc::new(Rope::new(spec, frequencies, self.context));
        self.ropes.push(Arc::clone(&rope));
        Ok(rope)
    }

    fn rope_factors(&mut self, factors: RopeFactors, pairs: usize) -> Result<Option<Vec<f32>>> {
        match factors {
            RopeFactors::None => Ok(None),
            RopeFactors::Required => Ok(Some(self.vector("rope_freqs.weight", pairs)?)),
            RopeFactors::PaddedIfPresent { len } => {
                self.optional_vector("rope_freqs.weight", len.max(pairs))
            }
            RopeFactors::IfPresent { is_long } => {
                let long = self.optional_vector("rope_factors_long.weight", pairs)?;
                let short = self.optional_vector("rope_factors_short.weight", pairs)?;
                let general = self.optional_vector("rope_freqs.weight", pairs)?;
                Ok(general.or(if is_long { long } else { short }))
            }
        }
    }

    /// Binds a weight as it is stored, with no site, bias or scale.
    pub fn table(&mut self, kind: &str, wanted: Shape) -> Result<Weight> {
        let index = self.claim(&format!("{kind}.weight"))?;
        let tensor = &self.gguf.tensors()[index];
        let decoder = decoder_of(tensor)?;
        let Tensor {
            name,
            shape,
            ty,
            data,
        } = tensor;
        let size = |axis: usize| shape.get(axis).copied().unwrap_or(1);
        let rows = wanted.rows.unwrap_or(size(1).max(1));
        let sizes = [wanted.width, rows, wanted.matrices];
        if [size(0), size(1), size(2)] != sizes || size(3) != 1 {
            let sizes = &sizes[..if wanted.matrices > 1 { 3 } else { 2 }];
            bail!(
                "tensor {name} has shape {shape:?}, but the model's keys and other tensors imply {sizes:?}"
            );
        }
        Ok(Weight {
            name: name.as_str().into(),
            tensor: index,
            site: None,
            width: wanted.width,
            rows,
            matrices: wanted.matrices,
            first_row: 0,
            is_exact: false,
            matrix_rows: rows,
            data: data.clone(),
            pager: Arc::clone(&self.pager),
            ty: *ty,
            decoder,
            bias: None,
            scales: [1.0].into(),
            row_scales: None,
        })
    }

    /// Binds a weight with its bias and scale, but with no site yet.
    pub fn biased_table(&mut self, kind: &str, shape: Shape) -> Result<Weight> {
        let mut weight = self.table(kind, shape)?;
        let bias = format!("{kind}.bias");
        let has_bias = self.index_of(&bias).is_some() && !self.ignored.contains(&bias.as_str());
        if has_bias || self.required_biases.contains(&kind) {
            weight.bias = Some(self.vector(&bias, weight.rows * weight.matrices)?.into());
        }
        // Gemma 4's `ffn_gate_inp.scale` is a norm and not a scale. It is claimed by then.
        let scale = format!("{kind}.scale");
        if let Some(index) = self.index_of(&scale).filter(|&index| !self.claimed[index]) {
            let stored: usize = self.gguf.tensors()[index].shape.iter().product();
            if stored == 1 || stored == weight.matrices {
                weight.scales = self.vector(&scale, stored)?.into();
            } else {
                weight.row_scales =
                    Some(self.vector(&scale, weight.rows * weight.matrices)?.into());
            }
        }
        // `input_scale` is only for hardware that rounds activations to 4 or 8 bits.
        if let Some(index) = self.index_of(&format!("{kind}.input_scale")) {
            self.claimed[index] = true;
        }
        Ok(weight)
    }

    /// Binds a weight that multiplies the input at `site`, and that gets an imatrix entry.
    pub fn weight(&mut self, kind: &str, site: Site, shape: Shape) -> Result<Weight> {
        let weight = self.biased_table(kind, shape)?;
        Ok(self.give_entry(weight, site))
    }

    /// Binds a projection of the mixer's input to `rows` values.
    pub fn in_projection(&mut self, kind: &str, rows: usize) -> Result<Weight> {
        self.weight(kind, Site::Mixer, Shape::new(self.width, rows))
    }

    /// Binds the projection of a mixer's `channels` back to the residual stream.
    pub fn out_projection(&mut self, kind: &str, channels: usize) -> Result<Weight> {
        self.weight(kind, Site::Mixed, Shape::new(channels, self.width))
    }

    /// Binds a weight with one matrix per head or group. Unless `is_stacked`, the file has all their rows in one.
    pub fn per_head_weight(
        &mut self,
        kind: &str,
        site: Site,
        shape: Shape,
        is_stacked: bool,
    ) -> Result<Weight> {
        if is_stacked {
            return self.weight(kind, site, shape);
        }
        let rows = shape.rows.expect("a head's rows are known");
        let flat = self.biased_table(kind, Shape::new(shape.width, shape.matrices * rows))?;
        let stacked = Weight {
            rows,
            matrix_rows: rows,
            matrices: shape.matrices,
            ..flat
        };
        Ok(self.give_entry(stacked, site))
    }

    /// Gives a weight an imatrix entry, by adding it to this stage's slot for `site`.
    pub fn give_entry(&mut self, weight: Weight, site: Site) -> Weight {
        let (tensor, width, matrices) = (weight.tensor, weight.width, weight.matrices);
        let stage = self.stage();
        let slots = self.found.slots.iter_mut().rev();
        match slots
            .take_while(|slot| slot.stage == stage)
            .find(|slot| slot.site == site)
        {
            Some(slot) => {
                assert!(
                    slot.width == width && slot.matrices == matrices,
                    "a site is one input"
                );
                slot.tensors.push(tensor);
            }
            None => self.found.slots.push(Slot {
                tensors: vec![tensor],
                stage,
                site,
                width,
                matrices,
            }),
        }
        Weight {
            site: Some(site),
            ..weight
        }
    }

    /// Finds or adds the matrix of `Stream::shared` for this content, and gives its place.
    pub fn share(&mut self, content: Shared, width: usize) -> usize {
        self.shared_earlier(content, width).unwrap_or_else(|_| {
            self.found.shared.push((content, width));
            self.found.shared.len() - 1
        })
    }

    /// The same for a layer that only reads it, so that an earlier one must have added it.
    pub fn shared_earlier(&self, content: Shared, width: usize) -> Result<usize> {
        let place = self
            .found
            .shared
            .iter()
            .position(|&known| known == (content, width));
        let what = match content {
            Shared::Masks => "the choice of an indexer",
            _ => "keys and values",
        };
        place.with_context(|| {
            format!(
                "layer {} reuses {what}, but no earlier layer has any of that size",
                self.stage()
            )
        })
    }

    /// Accepts the tensors of `kind`, if there are any, without using them.
    pub fn leave(&mut self, kind: &str, reason: Unused) {
        for suffix in ["weight", "bias", "scale", "input_scale"] {
            if let Some(index) = self.index_of(&format!("{kind}.{suffix}")) {
                self.claimed[index] = true;
                self.found.unused.push((index, reason));
            }
        }
    }

    /// Fails on any unbound tensor, unless it is known not to affect the logits. `skipped_layers` are stored but not
    /// run.
    pub fn finish(mut self, architecture: &str, skipped_layers: Range<usize>) -> Result<Bound> {
        for (index, Tensor { name, .. }) in self.gguf.tensors().iter().enumerate() {
            if self.claimed[index] {
                continue;
            }
            // ik_llama.cpp's quantizer can add a second output matrix, for speculative decoding with prediction layers.
            let is_extra_output = name == "output_extra.weight";
            let is_skipped = layer_of(name).is_some_and(|layer| skipped_layers.contains(&layer));
            let reason = if is_extra_output || is_skipped {
                Unused::PredictionLayer
            } else if OTHER_MODALITIES.iter().any(|start| name.starts_with(start)) {
                Unused::OtherModality
            } else if name.starts_with(CLASSIFIER) {
                Unused::Classifier
            } else if self.is_ignored(name) {
                Unused::Ignored
            } else {
                bail!(
                    "tensor {name:?} has no place in architecture {architecture} with these keys, and \
                     leaving it out would give wrong results"
                );
            };
            self.found.unused.push((index, reason));
        }
        Ok(self.found)
    }

    fn is_ignored(&self, name: &str) -> bool {
        // These two are only for a KV cache in 8-bit floats.
        name.ends_with(".k_scale")
            || name.ends_with(".v_scale")
            || self.ignored.iter().any(|ignored| match layer_of(name) {
                Some(layer) => name == name_in_layer(layer, ignored),
                None => name == *ignored,
            })
    }

    fn full_name(&self, name: &str) -> String {
        match self.layer {
            Some(layer) => name_in_layer(layer, name),
            None => name.to_owned(),
        }
    }

    fn index_of(&self, name: &str) -> Option<usize> {
        self.gguf.index_of(&self.full_name(name))
    }

    fn claim(&mut self, name: &str) -> Result<usize> {
        let index = self
            .index_of(name)
            .with_context(|| self.explain_missing(name))?;
        self.claimed[index] = true;
        Ok(index)
    }

    fn explain_missing(&self, name: &str) -> String {
        let name = self.full_name(name);
        let first_expert = name.replace("_exps.", ".0.");
        if self.gguf.index_of(&first_expert).is_none() {
            return format!("tensor {name} is missing");
        }
        format!(
            "it has the old layout with a tensor per expert, such as {first_expert}; convert the model \
             again with a current convert_hf_to_gguf.py"
        )
    }
}

fn decoder_of(tensor: &Tensor) -> Result<Decoder> {
    Decoder::new(tensor.ty).with_context(|| format!("cannot use tensor {}", tensor.name))
}
