//! llama.cpp's names for the tensors of a layer: `blk.N.` and the rest.

/// Returns N and all that follows `blk.N.`. Another spelling of N, such as `07`, gives `None`.
pub fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (digits, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    let layer: usize = digits.parse().ok()?;
    (layer.to_string() == digits).then_some((layer, rest))
}

pub fn name_in_layer(layer: usize, rest: &str) -> String {
    format!("blk.{layer}.{rest}")
}

pub fn layer_of(name: &str) -> Option<usize> {
    split_layer(name).map(|(layer, _)| layer)
}

/// Returns a tensor's layer and kind: `blk.7.attn_q.weight` gives 7 and `attn_q`.
pub fn split_name(name: &str) -> (Option<usize>, &str) {
    let (layer, rest) = match split_layer(name) {
        Some((layer, rest)) => (Some(layer), rest),
        None => (None, name),
    };
    (layer, rest.strip_suffix(".weight").unwrap_or(rest))
}

pub fn kind_of(name: &str) -> &str {
    split_name(name).1
}

/// Whether the tensor stacks one matrix for each routed expert.
pub fn is_routed_experts(name: &str) -> bool {
    kind_of(name).ends_with("_exps")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_split_into_layer_and_kind() {
        assert_eq!(split_name("blk.17.attn_q.weight"), (Some(17), "attn_q"));
        assert_eq!(split_name("output.weight"), (None, "output"));
        assert_eq!(split_name("blk.07.attn_q.weight"), (None, "blk.07.attn_q"));
    }
}
