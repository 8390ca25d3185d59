//! What a tensor's name says about it.

/// Both quantizers, or llama.cpp's alone, copy a tensor whose name contains one of these.
const NEVER_QUANTIZED: &[&str] = &[
    "_norm.weight",
    "ffn_gate_inp.weight",
    "ssm_conv1d",
    "attn_rel_b.weight",
    "altup",
    "laurel",
    "per_layer_model_proj",
    "shortconv.conv.weight",
];

/// Whether `llama-quantize` would convert this tensor, rather than copy it.
pub fn is_quantizable(name: &str, shape: &[usize]) -> bool {
    // ggml does not count trailing dimensions of 1.
    let is_matrix = shape.iter().skip(1).any(|&size| size > 1);
    is_matrix
        && name.ends_with("weight")
        && !matches!(name, "position_embd.weight" | "token_types.weight")
        && !NEVER_QUANTIZED.iter().any(|part| name.contains(part))
}

/// A tensor's layer and kind: `blk.7.attn_q.weight` gives 7 and `attn_q`.
pub fn split_name(name: &str) -> (Option<usize>, &str) {
    let (layer, rest) = split_layer(name).map_or((None, name), |(layer, rest)| (Some(layer), rest));
    (layer, rest.strip_suffix(".weight").unwrap_or(rest))
}

/// The layer, and all that follows `blk.N.`. Only if printing the two gives the name back.
pub(super) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (digits, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    let layer: usize = digits.parse().ok()?;
    (layer.to_string() == digits).then_some((layer, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_matrices_outside_the_exempt_list_are_quantized() {
        assert!(is_quantizable("token_embd.weight", &[768, 50257]));
        assert!(is_quantizable("blk.3.ffn_down_exps.weight", &[512, 1024, 32]));
        assert!(!is_quantizable("blk.3.ffn_gate_inp.weight", &[1024, 32]));
        assert!(!is_quantizable("blk.3.ffn_gate_inp_shexp.weight", &[1024, 1]));
        assert!(!is_quantizable("blk.3.ffn_down_exps.bias", &[1024, 32]));
        assert!(!is_quantizable("blk.3.ssm_conv1d.weight", &[4, 8192]));
        assert!(!is_quantizable("position_embd.weight", &[768, 1024]));
    }

    #[test]
    fn names_split_into_layer_and_kind() {
        assert_eq!(split_name("blk.17.attn_q.weight"), (Some(17), "attn_q"));
        assert_eq!(split_name("output.weight"), (None, "output"));
        assert_eq!(split_name("blk.07.attn_q.weight"), (None, "blk.07.attn_q"));
    }
}
