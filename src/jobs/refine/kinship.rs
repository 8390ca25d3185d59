//! Tells whether a quantized file was made from a base.

use anyhow::{Context, Result, bail, ensure};

use crate::gguf::{Gguf, Tensor};
use crate::kernels::math;
use crate::quant::{Decoder, GgmlType, StoredRows};

/// This many rows of each tensor are compared.
const SAMPLE_ROWS: usize = 8;
/// Even the 1-bit types stay well above this cosine, and unrelated weights are near 0.
const LEAST_COSINE: f32 = 0.5;

/// Further training changes the norms, which quantizers copy. So those tell a model from its fine-tunes.
pub fn check_made_from(base: &Gguf, quantized: &Gguf) -> Result<()> {
    if let Some(extra) = quantized
        .tensors()
        .iter()
        .find(|tensor| base.tensor(&tensor.name).is_none())
    {
        bail!("the base has no tensor {}", extra.name);
    }
    for original in base.tensors() {
        let name = &original.name;
        let copy = quantized
            .tensor(name)
            .with_context(|| format!("it has no tensor {name}"))?;
        let sizes = |tensor: &Tensor| -> Vec<usize> {
            tensor
                .shape
                .iter()
                .copied()
                .filter(|&size| size != 1)
                .collect()
        };
        ensure!(
            sizes(copy) == sizes(original) && copy.shape[0] == original.shape[0],
            "its tensor {name} has the shape {:?}, and the base's {:?}",
            copy.shape,
            original.shape
        );
        // Tables of integers have no decoder.
        let Some((ours, theirs)) = sample(original).zip(sample(copy)) else {
            continue;
        };
        let is_alike = if copy.ty == GgmlType::F32 && original.ty == GgmlType::F32 {
            bytemuck::cast_slice::<_, u32>(&ours) == bytemuck::cast_slice::<_, u32>(&theirs)
        } else {
            let norms = math::sum_of_squares(&ours).sqrt() * math::sum_of_squares(&theirs).sqrt();
            // NaN passes here, and is reported where it is met.
            let is_far = math::dot(&ours, &theirs) < LEAST_COSINE * norms;
            !is_far
        };
        ensure!(
            is_alike,
            "its tensor {name} holds other values than the base's"
        );
    }
    Ok(())
}

fn sample(tensor: &Tensor) -> Option<Vec<f32>> {
    let width = tensor.shape[0];
    let rows = tensor.rows();
    let stored = StoredRows::new(Decoder::new(tensor.ty).ok()?, tensor.data.bytes(), width);
    let count = rows.min(SAMPLE_ROWS);
    let mut values = vec![0.0; count * width];
    // Neighbouring rows take one read from the disk.
    let first = (rows - count) / 2;
    stored.decode(first..first + count, 0..width, &mut values);
    tensor.data.release_mapping();
    Some(values)
}
