//! Finds tensors by name, checks their shapes, and keeps track of those that nothing has asked for.

use anyhow::{Context, Result, bail, ensure};

use super::architectures::Architecture;
use super::keys::Keys;
use super::norm::Norm;
use super::rope::RopeTables;
use super::weight::Weight;
use super::{Site, Slot, Unused};
use crate::gguf::{Gguf, Tensor, layer_of, name_in_layer};
use crate::quant::Decoder;

/// Towers for images and sound that some files carry beside the language model.
const OTHER_MODALITIES: [&str; 3] = ["v.", "a.", "mm."];

pub struct Binder<'a> {
    pub gguf: &'a Gguf,
    pub architecture: &'static Architecture,
    pub keys: Keys<'a>,
    /// The width of the residual stream.
    pub width: usize,
    pub epsilon: f32,
    /// False in some embedding models, whose tokens also attend to later ones.
    pub is_causal: bool,
    /// The layers that run.
    pub layers: usize,
    /// Whose tensors names refer to; `None` for the global ones.
    pub layer: Option<usize>,
    pub ropes: RopeTables,
    pub slots: Vec<Slot>,
    /// For each tensor, whether it has been explained.
    pub claimed: Vec<bool>,
    pub unused: Vec<(usize, Unused)>,
}

impl<'a> Binder<'a> {
    fn full_name(&self, name: &str) -> String {
        self.layer
            .map_or(name.to_owned(), |layer| name_in_layer(layer, name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.gguf.index_of(&self.full_name(name)).is_some()
    }

    pub fn has_weight(&self, kind: &str) -> bool {
        self.has(&format!("{kind}.weight"))
    }

    /// Binds global tensors from within a layer.
    pub fn globally<T>(&mut self, bind: impl FnOnce(&mut Self) -> T) -> T {
        let layer = self.layer.take();
        let bound = bind(self);
        self.layer = layer;
        bound
    }

    fn claim(&mut self, name: &str) -> Result<(usize, &'a Tensor, Decoder)> {
        let name = self.full_name(name);
        let index = self
            .gguf
            .index_of(&name)
            .with_context(|| self.explain_missing(&name))?;
        let tensor = &self.gguf.tensors()[index];
        self.claimed[index] = true;
        Ok((
            index,
            tensor,
            Decoder::new(tensor.ty).with_context(|| format!("cannot use tensor {name}"))?,
        ))
    }

    fn explain_missing(&self, name: &str) -> String {
        let first_expert = name.replace("_exps.", ".0.");
        if self.gguf.index_of(&first_expert).is_none() {
            return format!("tensor {name} is missing");
        }
        format!(
            "it has the old layout with a tensor per expert, such as {first_expert}; convert the model again \
             with a current convert_hf_to_gguf.py"
        )
    }

    /// Accepts the tensors of `kind`, if there are any, without using them.
    pub fn leave(&mut self, kind: &str, reason: Unused) {
        for suffix in ["weight", "bias", "scale", "input_scale"] {
            if let Some(index) = self
                .gguf
                .index_of(&self.full_name(&format!("{kind}.{suffix}")))
            {
                self.claimed[index] = true;
                self.unused.push((index, reason));
            }
        }
    }

    /// All values of a small tensor, whatever its shape.
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let (_, tensor, decoder) = self.claim(name)?;
        let Tensor {
            name, shape, data, ..
        } = tensor;
        ensure!(
            shape.iter().product::<usize>() == len,
            "tensor {name} has shape {shape:?}, not {len} values"
        );
        let mut values = vec![0.0; len];
        decoder.decode(data.bytes(), &mut values);
        // These lie scattered over the file, and each read brings in its neighbours.
        data.release_mapping();
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "tensor {name} holds NaN or infinity"
        );
        Ok(values)
    }

    pub fn optional_vector(&mut self, name: &str, len: usize) -> Result<Option<Vec<f32>>> {
        self.has(name).then(|| self.vector(name, len)).transpose()
    }

    pub fn norm(&mut self, kind: &str, len: usize) -> Result<Norm> {
        let weight = self.vector(&format!("{kind}.weight"), len)?;
        let bias = self
            .architecture
            .layer_norm
            .then(|| self.vector(&format!("{kind}.bias"), len));
        Ok(Norm {
            weight,
            bias: bias.transpose()?,
            epsilon: self.epsilon,
        })
    }

    /// A weight as it is stored. `rows` may be left to the file.
    pub fn table(
        &mut self,
        kind: &str,
        width: usize,
        rows: Option<usize>,
        matrices: usize,
    ) -> Result<Weight> {
        let (index, tensor, decoder) = self.claim(&format!("{kind}.weight"))?;
        let Tensor {
            name,
            shape,
            ty,
            data,
        } = tensor;
        let size = |axis: usize| shape.get(axis).copied().unwrap_or(1);
        let wanted = [width, rows.unwrap_or(size(1).max(1)), matrices];
        if [size(0), size(1), size(2)] != wanted || size(3) != 1 {
            let wanted = &wanted[..if matrices > 1 { 3 } else { 2 }];
            bail!(
                "tensor {name} has shape {shape:?}, but the model's keys and other tensors imply {wanted:?}"
            );
        }
        let (rows, ty, data) = (size(1), *ty, data.clone());
        Ok(Weight {
            name: name.as_str().into(),
            tensor: index,
            slot: None,
            is_recorded: true,
            width,
            rows,
            matrices,
            exact: false,
            first_row: 0,
            matrix_rows: rows,
            data,
            ty,
            decoder,
            bias: None,
            scales: [1.0].into(),
        })
    }

    /// A weight with its bias and scale, whose input is not recorded.
    pub fn factor(
        &mut self,
        kind: &str,
        width: usize,
        rows: Option<usize>,
        matrices: usize,
    ) -> Result<Weight> {
        let mut weight = self.table(kind, width, rows, matrices)?;
        let (bias, scale) = (format!("{kind}.bias"), format!("{kind}.scale"));
        if self.architecture.biased.contains(&kind) || self.has(&bias) {
            weight.bias = Some(self.vector(&bias, weight.rows * matrices)?.into());
        }
        // gemma4's router has a vector of this name, which is bound before.
        if self
            .gguf
            .index_of(&self.full_name(&scale))
            .is_some_and(|index| !self.claimed[index])
        {
            weight.scales = self.vector(&scale, matrices)?.into();
        }
        // Only for hardware that multiplies activations in four bits.
        if let Some(index) = self
            .gguf
            .index_of(&self.full_name(&format!("{kind}.input_scale")))
        {
            self.claimed[index] = true;
        }
        Ok(weight)
    }

    pub fn matrix(
        &mut self,
        kind: &str,
        site: Site,
        width: usize,
        rows: Option<usize>,
    ) -> Result<Weight> {
        self.stack(kind, site, width, rows, 1)
    }

    /// One matrix per expert or head.
    pub fn stack(
        &mut self,
        kind: &str,
        site: Site,
        width: usize,
        rows: Option<usize>,
        matrices: usize,
    ) -> Result<Weight> {
        let weight = self.factor(kind, width, rows, matrices)?;
        Ok(self.record(weight, site))
    }

    /// Gives a weight a place for its squared inputs.
    pub fn record(&mut self, weight: Weight, site: Site) -> Weight {
        let Weight {
            tensor,
            width,
            matrices,
            ..
        } = weight;
        let layer = self.layer.unwrap_or(self.layers);
        self.slots.push(Slot {
            tensors: vec![tensor],
            layer,
            site,
            width,
            matrices,
        });
        Weight {
            slot: Some(self.slots.len() - 1),
            ..weight
        }
    }

    /// Lets a weight share the sums of one that always has the same input.
    pub fn record_with(&mut self, weight: Weight, other: &Weight) -> Weight {
        if let Some(slot) = other.slot {
            self.slots[slot].tensors.push(weight.tensor);
        }
        Weight {
            slot: other.slot,
            ..weight
        }
    }

    /// Fails on a tensor that would have had a part in the result. `stored_layers` includes those not run.
    pub fn explain_the_rest(&mut self, stored_layers: usize) -> Result<()> {
        for (index, Tensor { name, .. }) in self.gguf.tensors().iter().enumerate() {
            if self.claimed[index] {
                continue;
            } else if layer_of(name)
                .is_some_and(|layer| (self.layers..stored_layers).contains(&layer))
            {
                self.unused.push((index, Unused::PredictionLayer));
            } else if OTHER_MODALITIES
                .iter()
                .any(|prefix| name.starts_with(prefix))
            {
                self.unused.push((index, Unused::OtherModality));
            } else {
                bail!(
                    "tensor {name:?} has no place in architecture {} with these keys, and leaving it out would \
                     give wrong results",
                    self.architecture.name
                );
            }
        }
        Ok(())
    }
}
