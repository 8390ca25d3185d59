//! Which tensors must share a type, because a runtime multiplies them in one fused kernel only if
//! they do.

use crate::gguf::split_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ties {
    /// Each tensor gets its own type.
    None,
    /// The gate and up matrices of each FFN share a type, since llama.cpp and ik_llama.cpp fuse
    /// them.
    GateUp,
    /// Queries, keys and values also share one, since ik_llama.cpp fuses them with `-mqkv`.
    All,
}

impl Ties {
    /// Returns a key that the tensors of one tie share, or `None` for a tensor that stands alone.
    pub(super) fn key(self, name: &str) -> Option<(usize, &'static str)> {
        let (layer, kind) = split_name(name);
        let group = match kind {
            _ if self == Self::None => return None,
            "ffn_gate" | "ffn_up" => "dense",
            "ffn_gate_exps" | "ffn_up_exps" => "experts",
            "ffn_gate_shexp" | "ffn_up_shexp" => "shared expert",
            "attn_q" | "attn_k" | "attn_v" if self == Self::All => "attention",
            _ => return None,
        };
        Some((layer?, group))
    }
}
