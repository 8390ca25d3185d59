//! A recipe as the `REGEX=TYPE` rules that `llama-quantize` reads.

use std::collections::{BTreeMap, BTreeSet};

use super::{Quantizer, TypeChoice};
use crate::gguf::split_layer;

/// Exactly one rule matches each tensor, so their order never matters.
pub(super) fn rules(choices: &[TypeChoice], quantizer: Quantizer) -> String {
    let mut rules = vec![];
    let mut layers_of = BTreeMap::<_, Vec<_>>::new();
    for &TypeChoice { name, ty, .. } in choices {
        match split_layer(name) {
            Some((layer, rest)) => layers_of.entry((rest, ty)).or_default().push(layer),
            None => rules.push(format!("^{}$={ty}", literal(name))),
        }
    }
    for ((rest, ty), mut layers) in layers_of {
        layers.sort_unstable();
        let layers: Vec<_> = layers.iter().map(usize::to_string).collect();
        let (layers, rest) = (layers.join("|"), literal(rest));
        rules.push(format!(r"^blk\.({layers})\.{rest}$={ty}"));
    }
    match quantizer {
        Quantizer::Llama | Quantizer::Own => rules.join("\n"),
        Quantizer::Ik => rules.join(","),
    }
}

/// Returns a regex for this text alone. It survives the quantizers' lower-casing, and their
/// splitting at spaces, commas and equals signs.
fn literal(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'0'..=b'9' | b'_' => char::from(byte).to_string(),
        b'.' => r"\.".to_owned(),
        _ => format!(r"\x{byte:02x}"),
    };
    text.bytes().map(escape).collect()
}

/// Whether two sets of rules name the same tensors. That is the only sign that they are for one
/// model, since the quantizers allow no comments.
pub fn cover_same_tensors(rules: &str, other: &str) -> bool {
    tensor_patterns(rules) == tensor_patterns(other)
}

/// Takes rules such as `^blk\.(2|10)\.attn_q\.weight$=q4_K` apart into a pattern for each tensor.
fn tensor_patterns(rules: &str) -> BTreeSet<String> {
    let mut patterns = BTreeSet::new();
    for rule in rules.trim_end().split([',', '\n']) {
        let pattern = rule.split_once('=').map_or(rule, |(pattern, _)| pattern);
        match pattern.splitn(3, ['(', ')']).collect::<Vec<_>>()[..] {
            [start, layers, end] => {
                patterns.extend(layers.split('|').map(|layer| [start, layer, end].concat()))
            }
            _ => patterns.extend([pattern.to_owned()]),
        }
    }
    patterns
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::GgmlType::{Q3_K, Q6_K};

    #[test]
    fn layers_of_one_kind_and_type_share_a_rule() {
        let choices = [
            ("blk.10.a.weight", Q3_K),
            ("blk.2.a.weight", Q3_K),
            ("A b,=(.weight", Q6_K),
        ]
        .map(|(name, ty)| TypeChoice {
            name,
            ty,
            bytes: 0,
            is_requantized: false,
            is_fallback: false,
        });
        let expected = [
            r"^\x41\x20b\x2c\x3d\x28\.weight$=q6_K",
            r"^blk\.(2|10)\.a\.weight$=q3_K",
        ];
        assert_eq!(rules(&choices, Quantizer::Llama), expected.join("\n"));
        assert_eq!(rules(&choices, Quantizer::Ik), expected.join(","));
    }
}
