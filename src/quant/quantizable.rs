//! Which tensors the quantizers convert.

/// Parts of the names of tensors that both quantizers copy.
const NEVER_QUANTIZED: &[&str] = &[
    "_norm.weight",
    "ffn_gate_inp.weight",
    "ffn_gate_tid2eid.weight",
    "ssm_conv1d",
    "attn_rel_b.weight",
];
/// Those that only llama.cpp copies. ik_llama.cpp converts them, unless a rule names their own type.
const COPIED_BY_LLAMA_CPP: &[&str] = &[
    "altup",
    "laurel",
    "per_layer_model_proj",
    "shortconv.conv.weight",
    "indexer.q_proj.weight",
    "indexer.k_proj.weight",
    "engram_gate.weight",
];
/// Those that llama.cpp copies in one architecture only.
const COPIED_IN: [(&str, &str); 2] = [
    (
        "glm5-next",
        "hc_ indexer.attn_q_b indexer.attn_k indexer.proj indexer_compressor_gate indexer_compressor_ape \
         ssm_f_a. ssm_f_b. ssm_g_a. ssm_g_b. ssm_beta. attn_kv_a_mqa. attn_k_b. attn_v_b.",
    ),
    ("kimi-k31", "indexer.attn_q_b indexer.attn_k indexer.proj"),
];
/// Those that only ik_llama.cpp copies, whatever the rules say.
const COPIED_BY_IK: &[&str] = &["ssm_x.weight", "ssm_dt.weight"];

/// Whether llama.cpp's `llama-quantize` would convert this tensor, rather than copy it, in most architectures.
pub fn is_quantizable(name: &str, shape: &[usize]) -> bool {
    is_weight_matrix(name, shape) && !COPIED_BY_LLAMA_CPP.iter().any(|part| name.contains(part))
}

/// Whether it would in this architecture.
pub fn is_quantizable_in(architecture: &str, name: &str, shape: &[usize]) -> bool {
    let own = COPIED_IN.iter().filter(|(its, _)| *its == architecture);
    let mut copied = own.flat_map(|(_, parts)| parts.split(' '));
    is_quantizable(name, shape) && !copied.any(|part| name.contains(part))
}

/// Whether ik_llama.cpp's quantizer would convert this tensor.
pub fn is_quantizable_by_ik(name: &str, shape: &[usize]) -> bool {
    is_weight_matrix(name, shape) && !COPIED_BY_IK.iter().any(|part| name.contains(part))
}

fn is_weight_matrix(name: &str, shape: &[usize]) -> bool {
    // ggml does not count trailing dimensions of 1.
    let is_matrix = shape.iter().skip(1).any(|&size| size > 1);
    is_matrix
        && name.ends_with("weight")
        && !matches!(name, "position_embd.weight" | "token_types.weight")
        && !NEVER_QUANTIZED.iter().any(|part| name.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_matrices_outside_the_exempt_list_are_quantized() {
        assert!(is_quantizable("token_embd.weight", &[768, 50257]));
        assert!(is_quantizable(
            "blk.3.ffn_down_exps.weight",
            &[512, 1024, 32]
        ));
        assert!(!is_quantizable("blk.3.ffn_gate_inp.weight", &[1024, 32]));
        assert!(!is_quantizable(
            "blk.3.ffn_gate_inp_shexp.weight",
            &[1024, 1]
        ));
        assert!(!is_quantizable("blk.3.ffn_down_exps.bias", &[1024, 32]));
        assert!(!is_quantizable("blk.3.ssm_conv1d.weight", &[4, 8192]));
        assert!(!is_quantizable("position_embd.weight", &[768, 1024]));
    }
}
