//! Digests that tell models and texts apart. Stored files hold them, so they must never change.

use anyhow::Result;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::gguf::{self, Gguf, Tensor, layer_of};
use crate::quant::GgmlType;

/// Tensors up to this size are hashed whole. Of larger ones, three samples are.
const WHOLE_BYTES: usize = 64 << 10;
const SAMPLE_BYTES: usize = 4 << 10;

/// The model of an imatrix. Other programs store neither digest, and version 1 only `lineage`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ModelId {
    /// The digest that all quantizations of one converted file share.
    pub lineage: Option<String>,
    /// The digest that all layouts of one model share.
    pub norms: Option<String>,
}

/// What the fingerprints say of two models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelMatch {
    SameLayout,
    /// One model, with its tensors fused, split or left out differently.
    OtherLayout,
    Different,
    /// The lineages differ and one side lacks `norms`: another layout, or another model.
    Ambiguous,
    /// One side has no fingerprint.
    Unknown,
}

impl ModelId {
    /// Whether the fingerprints show that both are one model, in any layout and quantization.
    pub fn is_same_model(&self, other: &Self) -> bool {
        [ModelMatch::SameLayout, ModelMatch::OtherLayout].contains(&self.compare(other))
    }

    pub fn compare(&self, other: &Self) -> ModelMatch {
        let agree = |ours: &Option<String>, theirs: &Option<String>| {
            Some(ours.as_ref()? == theirs.as_ref()?)
        };
        let lineage = agree(&self.lineage, &other.lineage);
        match (lineage, agree(&self.norms, &other.norms)) {
            (Some(true), _) => ModelMatch::SameLayout,
            (_, Some(true)) => ModelMatch::OtherLayout,
            (_, Some(false)) => ModelMatch::Different,
            (Some(false), None) => ModelMatch::Ambiguous,
            (None, None) => ModelMatch::Unknown,
        }
    }
}

/// Covers the keys, the tensor records and samples of all weights.
pub fn model_fingerprint(gguf: &Gguf) -> Result<String> {
    let mut header = vec![];
    gguf::write(&mut header, &gguf.metadata.without(&["split."]), &[])?;
    let mut hasher = Xxh3::new();
    hasher.update(&header);
    hash_tensors(gguf, &mut hasher, |_| true);
    Ok(finish(&hasher))
}

/// Covers the tensor records and samples of all weights, so that overridden keys do not change it.
pub fn weights_fingerprint(gguf: &Gguf) -> String {
    let mut hasher = Xxh3::new();
    hash_tensors(gguf, &mut hasher, |_| true);
    finish(&hasher)
}

pub fn model_id(gguf: &Gguf) -> ModelId {
    ModelId {
        lineage: Some(lineage_fingerprint(gguf)),
        norms: norms_fingerprint(gguf),
    }
}

pub fn chunk_digest(chunk: &[u32]) -> u64 {
    xxh3_64(bytemuck::cast_slice(chunk))
}

pub fn chunks_fingerprint(chunks: &[Vec<u32>]) -> String {
    let mut hasher = Xxh3::new();
    for chunk in chunks {
        hasher.update(&(chunk.len() as u64).to_le_bytes());
        hasher.update(bytemuck::cast_slice(chunk));
    }
    finish(&hasher)
}

/// Covers the shapes and the `f32` vectors, which quantizers copy unchanged.
fn lineage_fingerprint(gguf: &Gguf) -> String {
    let mut hasher = Xxh3::new();
    hash_tensors(gguf, &mut hasher, |tensor| {
        tensor.ty == GgmlType::F32 && tensor.shape.len() == 1
    });
    finish(&hasher)
}

/// Covers the architecture and the norms outside the multi-token prediction layers, if any.
/// Converters fuse, split and leave out matrices, but keep these.
fn norms_fingerprint(gguf: &Gguf) -> Option<String> {
    let is_counted = |Tensor { name, ty, .. }: &Tensor| {
        let runs = name == "output_norm.weight"
            || (layer_of(name).is_some() && !gguf.is_for_prediction(name));
        // A layer that shares an earlier layer's keys may or may not store a key norm.
        let is_optional = name.ends_with("attn_k_norm.weight");
        runs && !is_optional && name.ends_with("_norm.weight") && *ty == GgmlType::F32
    };
    let mut norms = sorted_tensors(gguf);
    norms.retain(|tensor| is_counted(tensor));
    if norms.is_empty() {
        return None;
    }
    let mut hasher = Xxh3::new();
    hasher.update(gguf.metadata.str("general.architecture").ok()??.as_bytes());
    for tensor in norms {
        hasher.update(tensor.name.as_bytes());
        hasher.update(tensor.data.sample(0..tensor.data.bytes().len()));
        tensor.data.release();
    }
    Some(finish(&hasher))
}

/// Sorted by name, so that the digest does not depend on how the file is split.
fn sorted_tensors(gguf: &Gguf) -> Vec<&Tensor> {
    let mut tensors: Vec<_> = gguf.tensors().iter().collect();
    tensors.sort_by_key(|tensor| &tensor.name);
    tensors
}

fn hash_tensors(gguf: &Gguf, hasher: &mut Xxh3, is_read: impl Fn(&Tensor) -> bool) {
    for tensor in sorted_tensors(gguf) {
        hasher.update(tensor.name.as_bytes());
        for &size in tensor.shape.iter().filter(|&&size| size > 1) {
            hasher.update(&(size as u64).to_le_bytes());
        }
        if !is_read(tensor) {
            continue;
        }
        let len = tensor.data.bytes().len();
        if len <= WHOLE_BYTES {
            hasher.update(tensor.data.sample(0..len));
        } else {
            let last = len - SAMPLE_BYTES;
            for start in [0, last / 2, last] {
                hasher.update(tensor.data.sample(start..start + SAMPLE_BYTES));
            }
        }
        tensor.data.release();
    }
}

fn finish(hasher: &Xxh3) -> String {
    format!("{:016x}", hasher.digest())
}
