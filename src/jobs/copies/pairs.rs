//! Finds the rows of the base that each tensor of a quantized file stands for, whichever of the two has fused them.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::gguf::{Gguf, Tensor, name_in_layer, split_layer, split_name};
use crate::model::Model;

/// Each matrix of the first kind holds the rows of the others, in this order.
const FUSED: [(&str, &[&str]); 2] = [
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
];
/// Other layouts of one model have these kinds transposed or interleaved, so they may have no pair.
const REARRANGED: [&str; 6] = [
    "attn_kv_b",
    "attn_k_b",
    "attn_v_b",
    "attn_gate",
    "attn_qkv_gate",
    "ssm_in",
];

pub struct TensorPair {
    /// A position among the quantized file's tensors.
    pub quantized: usize,
    /// The pieces of each of its matrices, in order.
    parts: Vec<BaseRows>,
}

/// The same rows of each matrix of one of the base's tensors.
struct BaseRows {
    /// A position among the base's tensors.
    tensor: usize,
    rows: Range<usize>,
    /// The distance between two matrices, in rows.
    stride: usize,
}

impl TensorPair {
    /// Pairs the tensors that the logits depend on. Fails unless both files have the same ones, in any layout.
    pub fn all(base: &Model, quantized: &Model) -> Result<Vec<Self>> {
        let mut pairs = vec![];
        for (index, tensor) in quantized.used_tensors() {
            let name = &tensor.name;
            match find(tensor, &quantized.gguf, &base.gguf) {
                Some(parts) => {
                    let pair = Self {
                        quantized: index,
                        parts,
                    };
                    ensure!(
                        pair.fits(tensor, &base.gguf),
                        "its tensor {name} has another shape than the base's"
                    );
                    pairs.push(pair);
                }
                None => ensure!(depends_on_layout(name), "the base has no tensor {name}"),
            }
        }
        for (_, tensor) in base.used_tensors() {
            let name = &tensor.name;
            let is_there = find(tensor, &base.gguf, &quantized.gguf).is_some();
            ensure!(
                is_there || depends_on_layout(name),
                "it has no tensor {name}"
            );
        }
        Ok(pairs)
    }

    /// Lists the positions of the base's tensors that it has rows of.
    pub fn originals(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().map(|part| part.tensor)
    }

    /// Gives the base's tensor and row for a row of the quantized tensor. Rows count through all matrices.
    pub fn locate<'a>(&self, base: &'a Gguf, row: usize) -> (&'a Tensor, usize) {
        let matrix = row / self.matrix_rows();
        let mut rest = row % self.matrix_rows();
        for part in &self.parts {
            if rest < part.rows.len() {
                let row = matrix * part.stride + part.rows.start + rest;
                return (&base.tensors()[part.tensor], row);
            }
            rest -= part.rows.len();
        }
        unreachable!("the parts hold all rows of a matrix")
    }

    fn matrix_rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows.len()).sum()
    }

    fn fits(&self, tensor: &Tensor, base: &Gguf) -> bool {
        self.parts.iter().all(|part| {
            let original = &base.tensors()[part.tensor];
            original.shape[0] == tensor.shape[0]
                && part.rows.end <= part.stride
                && original.rows() * self.matrix_rows() == tensor.rows() * part.stride
                && !original.data.bytes().is_empty()
        })
    }
}

/// Finds the rows of `other` that a tensor of `own` stands for.
fn find(tensor: &Tensor, own: &Gguf, other: &Gguf) -> Option<Vec<BaseRows>> {
    let whole = |index: usize, stride: usize| BaseRows {
        tensor: index,
        rows: 0..stride,
        stride,
    };
    // A converter may or may not store a tied embedding a second time.
    let tied = || {
        other
            .index_of("token_embd.weight")
            .filter(|_| tensor.name == "output.weight")
    };
    if let Some(index) = other.index_of(&tensor.name).or_else(tied) {
        return Some(vec![whole(index, other.tensors()[index].rows())]);
    }

    let (Some(layer), kind) = split_name(&tensor.name) else {
        return None;
    };
    // Gives a weight's position, and the rows of one of its matrices.
    let weight = |gguf: &Gguf, kind: &str| {
        let index = gguf.index_of(&name_in_layer(layer, &format!("{kind}.weight")))?;
        Some((index, *gguf.tensors()[index].shape.get(1)?))
    };
    for (fused, pieces) in FUSED {
        if kind == fused {
            let part = |piece: &&str| weight(other, piece).map(|(index, rows)| whole(index, rows));
            return pieces.iter().map(part).collect();
        } else if let Some(place) = pieces.iter().position(|&piece| piece == kind) {
            let mut rows = 0..0;
            for piece in &pieces[..=place] {
                rows = rows.end..rows.end + weight(own, piece)?.1;
            }
            let (tensor, stride) = weight(other, fused)?;
            return Some(vec![BaseRows {
                tensor,
                rows,
                stride,
            }]);
        }
    }
    None
}

/// Whether one layout of a model may have a tensor of this name, and another not. That includes biases.
fn depends_on_layout(name: &str) -> bool {
    let Some((kind, _)) = split_layer(name).and_then(|(_, rest)| rest.split_once('.')) else {
        return false;
    };
    let is_fusable = |(fused, pieces): &(&str, &[&str])| kind == *fused || pieces.contains(&kind);
    REARRANGED.contains(&kind) || FUSED.iter().any(is_fusable)
}
