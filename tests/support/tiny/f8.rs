//! Models with weights in F8_E4M3, and the scales that llama.cpp's converter gives those.

use lim_imatrix::gguf::{TensorData, kind_of};
use lim_imatrix::quant::GgmlType;

use super::builder::Builder;
use super::{Case, Reference, values_of};

pub const CASES: &[Case] = &[
    Case::new("llama-f8", 2, |b| convert(b, "llama", &[]))
        .not_swept()
        .checked_by(Reference::Library),
    Case::new("qwen3moe-f8", 2, |b| convert(b, "qwen3moe", &[]))
        .not_swept()
        .checked_by(Reference::Library),
    // Scales for rows are newer than the library.
    Case::new("llama-f8-rows", 2, |b| {
        convert(b, "llama", &["attn_q", "attn_v", "ffn_down", "output"])
    })
    .not_swept()
    .checked_by(Reference::None),
    Case::new("qwen3moe-f8-rows", 2, |b| {
        convert(b, "qwen3moe", &["attn_k", "ffn_up_exps", "ffn_down_exps"])
    })
    .not_swept()
    .checked_by(Reference::None),
];

const LARGEST: f32 = 448.0;
const CONVERTED: &str = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down ffn_gate_exps ffn_up_exps ffn_down_exps output";

/// The kinds `by_row` get a scale for each row, and the others one for each matrix.
fn convert(b: &mut Builder, case: &str, by_row: &[&str]) {
    let model = b.start_from(case);
    let mut scales = vec![];
    for tensor in &mut model.tensors {
        let (Some(stem), kind) = (tensor.name.strip_suffix(".weight"), kind_of(&tensor.name))
        else {
            continue;
        };
        let matrices = tensor.shape.get(2).copied().unwrap_or(1);
        let shape = match kind {
            _ if by_row.contains(&kind) => tensor.shape[1..].to_vec(),
            _ if CONVERTED.split(' ').any(|converted| converted == kind) => vec![matrices],
            _ => continue,
        };
        let values = values_of(tensor);
        let (mut factors, mut codes) = (vec![], vec![]);
        for (index, group) in values
            .chunks(values.len() / shape.iter().product::<usize>())
            .enumerate()
        {
            // Uneven headroom makes a scale that is applied to the wrong row show.
            let factor = group.iter().fold(0.0, |most, value| value.abs().max(most)) / LARGEST
                * (1 + index % 3) as f32;
            codes.extend(group.iter().map(|value| encode(value / factor)));
            factors.push(factor);
        }
        scales.push(TensorData::from_f32(
            format!("{stem}.scale"),
            &shape,
            factors,
        ));
        scales.push(TensorData::from_f32(
            format!("{stem}.input_scale"),
            &[matrices],
            vec![0.3; matrices],
        ));
        if let Some(side @ ("k" | "v")) = kind.strip_prefix("attn_") {
            scales.push(TensorData::from_f32(
                format!("{stem}.{side}_scale"),
                &[1],
                [0.7],
            ));
        }
        (tensor.ty, tensor.bytes) = (GgmlType::F8_E4M3, codes.into());
    }
    model.tensors.extend(scales);
}

/// The exponent's bias is 7 where that of `f32` is 127, and three bits of the fraction are kept.
fn encode(value: f32) -> u8 {
    let bits = (value.abs() * 2f32.powi(-120)).to_bits();
    (((bits + (1 << 19)) >> 20).min(0x7E) as u8) | (u8::from(value < 0.0) << 7)
}
