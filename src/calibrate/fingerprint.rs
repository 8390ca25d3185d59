//! Digests that tell models and jobs apart. Files of earlier releases hold them, so they must never change.

use anyhow::Result;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::gguf::{self, Gguf, Metadata, Tensor, layer_of};
use crate::imatrix::ModelId;
use crate::quant::GgmlType;

/// Smaller tensors are read whole, and of larger ones three samples.
const WHOLE_BYTES: usize = 64 << 10;
const SAMPLE_BYTES: usize = 4 << 10;

fn finish(hasher: &Xxh3) -> String {
    format!("{:016x}", hasher.digest())
}

/// In the order of their names, which no split changes.
fn hash_tensors(gguf: &Gguf, hasher: &mut Xxh3, reads: impl Fn(&Tensor) -> bool) {
    let mut tensors: Vec<_> = gguf.tensors().iter().collect();
    tensors.sort_by_key(|tensor| &tensor.name);
    for tensor in tensors {
        hasher.update(tensor.name.as_bytes());
        tensor
            .shape
            .iter()
            .filter(|&&size| size > 1)
            .for_each(|&size| hasher.update(&(size as u64).to_le_bytes()));
        let bytes = tensor.data.bytes();
        if !reads(tensor) {
            continue;
        } else if bytes.len() <= WHOLE_BYTES {
            hasher.update(bytes);
        } else {
            let last = bytes.len() - SAMPLE_BYTES;
            [0, last / 2, last]
                .iter()
                .for_each(|&start| hasher.update(&bytes[start..][..SAMPLE_BYTES]));
        }
        tensor.data.release_mapping();
    }
}

/// Of the keys, the tensor records and samples of all weights.
pub fn model_fingerprint(gguf: &Gguf) -> Result<String> {
    let mut keys = Metadata::default();
    for (key, value) in gguf
        .metadata
        .iter()
        .filter(|(key, _)| !key.starts_with("split."))
    {
        keys.set(key, value.clone());
    }
    let (mut hasher, mut header) = (Xxh3::new(), vec![]);
    gguf::write(&mut header, &keys, &[])?;
    hasher.update(&header);
    hash_tensors(gguf, &mut hasher, |_| true);
    Ok(finish(&hasher))
}

pub fn model_id(gguf: &Gguf) -> ModelId {
    ModelId {
        lineage: Some(lineage_fingerprint(gguf)),
        norms: norms_fingerprint(gguf),
    }
}

/// Of the shapes and the `f32` vectors, which quantizers copy: all quantizations of one model share it.
fn lineage_fingerprint(gguf: &Gguf) -> String {
    let mut hasher = Xxh3::new();
    hash_tensors(gguf, &mut hasher, |tensor| {
        tensor.ty == GgmlType::F32 && tensor.shape.len() == 1
    });
    finish(&hasher)
}

/// Of the architecture and the norms of the layers that run. Converters fuse, split and leave out matrices, but
/// keep these. `None` if there are no such norms.
fn norms_fingerprint(gguf: &Gguf) -> Option<String> {
    let is_counted = |tensor: &&Tensor| {
        let name = &tensor.name;
        let runs = name == "output_norm.weight"
            || (layer_of(name).is_some() && !gguf.is_for_prediction(name));
        // Layers that reuse earlier keys may or may not store a norm for them.
        let is_optional = name.ends_with("attn_k_norm.weight");
        runs && !is_optional && name.ends_with("_norm.weight") && tensor.ty == GgmlType::F32
    };
    let mut norms: Vec<_> = gguf.tensors().iter().filter(is_counted).collect();
    norms.sort_by_key(|tensor| &tensor.name);
    let mut hasher = Xxh3::new();
    hasher.update(gguf.metadata.str("general.architecture").ok()??.as_bytes());
    for tensor in &norms {
        hasher.update(tensor.name.as_bytes());
        hasher.update(tensor.data.bytes());
        tensor.data.release_mapping();
    }
    (!norms.is_empty()).then(|| finish(&hasher))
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
