//! Where the rules cut a text, worked out by hand. Most of them have no build of llama.cpp to be
//! compared with.

use std::collections::BTreeSet;

use lim_imatrix::gguf::Value;

use crate::ids::spell;
use crate::vocabularies::{bpe_with, spell_bytes};

/// Checks that the text is cut at each `|` and nowhere else. Any two parts of it merge, so each
/// piece becomes one token.
fn assert_cuts(name: &str, marked: &str) {
    let text = marked.replace('|', "").into_bytes();
    let mut tokens = BTreeSet::new();
    let mut merges = BTreeSet::new();
    for part in (2..=text.len()).flat_map(|len| text.windows(len)) {
        tokens.insert(spell_bytes(part));
        for (left, right) in (1..part.len()).map(|at| part.split_at(at)) {
            merges.insert(format!("{} {}", spell_bytes(left), spell_bytes(right)));
        }
    }
    let tokens: Vec<_> = tokens.iter().map(String::as_str).collect();
    let mut metadata = bpe_with(name, &[], &tokens);
    metadata.set("tokenizer.ggml.merges", Value::from_iter(merges));
    let expected = spell_bytes(marked.as_bytes());
    assert_eq!(spell(&metadata, &text, false), expected, "{name}");
}

#[test]
fn numbers_are_grouped_from_the_right() {
    assert_cuts("tiny_aya", "a| | |1|234|567|b|12");
    assert_cuts("tekken-num3", "a| | |1|234|567|b|12");
    assert_cuts("superbpe", "a b |1|234|567|c|½|123");
}

#[test]
fn jais_cuts_spaces_into_powers_of_two() {
    assert_cuts("jais-2", "a|    |  | | b|   \n|  | ");
}

#[test]
fn mistral_cuts_before_capitals_and_keeps_marks_in_words() {
    assert_cuts("pixtral", "camel|Case| हिन्दी|1|2|'re|./\n/");
    assert_cuts("tekken-num3", "camel|Case| हिन्दी|12|'re|./\n/");
}

#[test]
fn the_latest_rules_differ_from_those_they_grew_from() {
    assert_cuts("spark2_5", "1|2|中文|.com| !|\n|\n|a");
    assert_cuts("flint", "123|4|中文|we'd| camelCase| !\n\n");
    assert_cuts("k2-horizon", "a\u{200C}e\u{301}|'ſ|t|123|4");
    assert_cuts("inkling2", "camel|Case'd|123|4");
}

#[test]
fn other_names_of_known_rules_cut_as_those_do() {
    assert_cuts("hy_v4", "123|4|中文|.com| !\n\n");
    assert_cuts("glm5", "camelCase|'d|123|4");
    assert_cuts("cohere2_moe", "a|  |1|2|.|b");
    assert_cuts("openpangu", "a| | |1|2|.b");
}
