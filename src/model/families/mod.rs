//! Families of architectures. Each file turns the GGUF keys of its models into the descriptions of `spec/`.
//!
//! They start from shared parts: `plain.rs` (the standard transformer), `moe.rs`, `rope.rs` and `windows.rs`.

mod alibi;
mod cohere;
mod deepseek;
mod deepseek4;
mod deepseek41;
mod exaone;
mod file;
mod gated;
mod gemma;
mod glm;
mod gpt;
mod granite;
mod grok;
mod hunyuan;
mod kimi;
mod lfm;
mod listed;
mod llama;
mod llama_variants;
mod mamba;
mod moe;
mod moe_variants;
mod ngram;
mod plain;
mod qwen;
mod qwen4;
mod rope;
mod sparse_latent;
mod windows;

use anyhow::{Context, Result, bail, ensure};

use self::file::Keys;
use super::spec::{EndsSpec, LayerSpec, NormKind, NormTensors, PredictionSpec};
use crate::gguf::{Gguf, name_in_layer};

pub use file::{ModelFile, ModelOptions};
pub use rope::{RopeOverrides, Scaling};

const FAMILIES: &[&[Architecture]] = &[
    llama::ARCHITECTURES,
    granite::ARCHITECTURES,
    qwen::ARCHITECTURES,
    qwen4::ARCHITECTURES,
    deepseek::ARCHITECTURES,
    sparse_latent::ARCHITECTURES,
    deepseek4::ARCHITECTURES,
    deepseek41::ARCHITECTURES,
    mamba::ARCHITECTURES,
    lfm::ARCHITECTURES,
    listed::ARCHITECTURES,
    kimi::ARCHITECTURES,
    glm::ARCHITECTURES,
    gemma::ARCHITECTURES,
    alibi::ARCHITECTURES,
    cohere::ARCHITECTURES,
    exaone::ARCHITECTURES,
    gated::ARCHITECTURES,
    moe_variants::ARCHITECTURES,
    gpt::ARCHITECTURES,
    grok::ARCHITECTURES,
    hunyuan::ARCHITECTURES,
    llama_variants::ARCHITECTURES,
];

pub fn architectures() -> impl Iterator<Item = &'static Architecture> {
    FAMILIES.iter().copied().flatten()
}

/// The architectures whose prediction layers get a KV cache in llama.cpp, even while they are not used.
pub const CACHING_PREDICTIONS: [&str; 9] = [
    "bailingmoe2",
    "bailingmoe3",
    "cohere2moe",
    "deepseek2",
    "deepseek4",
    "exaone-moe",
    "exaone4",
    "glm4",
    "glm4moe",
];

/// Finds the architecture that a model's file names.
pub fn architecture_of(gguf: &Gguf) -> Result<&'static Architecture> {
    if gguf.metadata.str("general.type")? == Some("imatrix") {
        bail!("it is an importance matrix, not a model; to merge or convert it, use --in-file");
    }
    let name = gguf.metadata.str("general.architecture")?;
    let name = name.context("key general.architecture is missing")?;
    let Some(architecture) = architectures().find(|known| known.name == name) else {
        bail!(
            "architecture {name:?} is not supported; the nearest names are {}, and docs/models.md lists all {}",
            nearest_names(name).join(", "),
            architectures().count()
        );
    };
    // Such a file has no further tensor by which the binder would notice.
    ensure!(
        gguf.metadata.get("prism.hadamard.version").is_none(),
        "its weights have a Hadamard transform folded in (key prism.hadamard.version), which is not supported"
    );
    ensure!(
        !gguf.tensors().is_empty(),
        "it holds no tensors, only a vocabulary"
    );
    Ok(architecture)
}

/// Finds the three supported names that are most like `name`. A common start counts most, since versions of a model
/// differ at the end.
fn nearest_names(name: &str) -> Vec<&'static str> {
    let start: String = name.to_lowercase().chars().take(64).collect();
    let likeness = |known: &str| strsim::jaro_winkler(&start, known);
    let mut names: Vec<_> = architectures().map(|known| known.name).collect();
    names.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    names.truncate(3);
    names
}

/// An architecture's name, and the functions that describe its models.
#[derive(Clone, Copy)]
pub struct Architecture {
    /// The value of `general.architecture`, and the prefix of the model's keys.
    pub name: &'static str,
    pub layer: DescribeLayer,
    pub ends: fn(&ModelFile) -> Result<EndsSpec>,
    /// The kind of all norms. `None` means RMSNorm if the file has an epsilon for it, and LayerNorm otherwise.
    pub norm_kind: Option<NormKind>,
    pub norm_tensors: NormTensors,
    /// Tensor names that are accepted but not used, as in llama.cpp.
    pub ignored: &'static [&'static str],
    /// Whether the last `nextn_predict_layers` layers are for multi-token prediction (MTP).
    pub has_prediction_layers: bool,
    /// The description of an MTP layer, or `None` if they cannot be run.
    pub prediction: Option<DescribePrediction>,
    /// Whether `nextn_predict_layers` may count layers that are neither in the file nor in `block_count`.
    pub may_omit_prediction_layers: bool,
}

/// Describes the layer with this number.
type DescribeLayer = fn(&ModelFile, usize) -> Result<LayerSpec>;

/// Describes the prediction layer with this number, given what [`DescribeLayer`] makes of it.
type DescribePrediction = fn(&ModelFile, usize, LayerSpec) -> PredictionSpec;

impl Architecture {
    /// Takes Llama's embedding, head and RMSNorm.
    pub const fn new(name: &'static str, layer: DescribeLayer) -> Self {
        Self {
            name,
            layer,
            ends: plain::ends,
            norm_kind: Some(NormKind::Rms),
            norm_tensors: NormTensors::Weight,
            ignored: &[],
            has_prediction_layers: false,
            prediction: None,
            may_omit_prediction_layers: false,
        }
    }

    pub const fn with_ends(self, ends: fn(&ModelFile) -> Result<EndsSpec>) -> Self {
        Self { ends, ..self }
    }

    pub const fn with_layer_norm(self, norm_tensors: NormTensors) -> Self {
        Self {
            norm_kind: Some(NormKind::Layer),
            norm_tensors,
            ..self
        }
    }

    pub const fn ignoring(self, ignored: &'static [&'static str]) -> Self {
        Self { ignored, ..self }
    }

    pub const fn with_prediction_layers(self) -> Self {
        Self {
            has_prediction_layers: true,
            ..self
        }
    }

    pub const fn predicting(self, describe: DescribePrediction) -> Self {
        Self {
            prediction: Some(describe),
            ..self.with_prediction_layers()
        }
    }

    pub const fn with_prediction_layers_if_stored(self) -> Self {
        Self {
            may_omit_prediction_layers: true,
            ..self.with_prediction_layers()
        }
    }

    /// Reads the keys that every architecture has.
    pub(crate) fn open<'a>(
        &self,
        gguf: &'a Gguf,
        options: &'a ModelOptions,
    ) -> Result<ModelFile<'a>> {
        let keys = Keys {
            metadata: &gguf.metadata,
            prefix: self.name,
        };
        let stored_layers = keys.size("block_count")?;
        let mut layers = stored_layers;
        if self.has_prediction_layers {
            layers = layers.saturating_sub(keys.count("nextn_predict_layers")?.unwrap_or(0));
        }
        let first_projection = name_in_layer(layers, "nextn.eh_proj.weight");
        if self.may_omit_prediction_layers && gguf.tensor(&first_projection).is_none() {
            layers = stored_layers;
        }
        ensure!(
            layers > 0,
            "all of its layers are for next-token prediction"
        );
        ensure!(
            gguf.has_layer(0) || !gguf.has_layer(layers),
            "it holds only layers for next-token prediction; name it with -md, and its model with -m"
        );
        const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";
        let norm_kind = match self.norm_kind {
            Some(kind) => kind,
            None if keys.nonzero(RMS_EPSILON)?.is_some() => NormKind::Rms,
            None => NormKind::Layer,
        };
        let epsilon_key = match norm_kind {
            NormKind::Rms | NormKind::Identity => RMS_EPSILON,
            NormKind::Layer => "attention.layer_norm_epsilon",
        };
        Ok(ModelFile {
            gguf,
            keys,
            options,
            width: keys.size("embedding_length")?,
            layers,
            stored_layers,
            norm_kind,
            norm_tensors: self.norm_tensors,
            epsilon: keys.required_number(epsilon_key)?,
            is_causal: keys.flag("attention.causal")?.unwrap_or(true),
        })
    }
}
