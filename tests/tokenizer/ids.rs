//! The rules of each kind of vocabulary, on cases small enough to work out by hand.

use lim_imatrix::gguf::{Metadata, Value};
use lim_imatrix::text::Tokenizer;

use crate::vocabularies::{BOS, bpe_with, gemma4, load, spm_with};

/// The spellings of a text's tokens, with `|` between them.
pub fn spell(metadata: &Metadata, text: impl AsRef<[u8]>, parse_special: bool) -> String {
    let tokens: Vec<_> = metadata
        .array("tokenizer.ggml.tokens")
        .unwrap()
        .unwrap()
        .strings()
        .unwrap()
        .collect();
    let ids = load(metadata).encode(text.as_ref(), parse_special);
    let spellings: Vec<_> = ids
        .iter()
        .map(|&id| String::from_utf8_lossy(tokens[id as usize]))
        .collect();
    spellings.join("|")
}

fn small_bpe(pre: &str) -> Metadata {
    bpe_with(
        pre,
        &["b c", "a b", "a a", "Ġ a", "1 2"].map(String::from),
        &["abc"],
    )
}

fn small_spm() -> Metadata {
    let scored = [
        ("▁", 0.),
        ("a", 0.),
        ("b", 0.),
        ("c", 0.),
        ("ab", -2.),
        ("bc", -1.),
        ("aa", -3.),
    ];
    spm_with(&scored.map(|(token, score)| (token.to_owned(), score)))
}

#[test]
fn bpe_takes_the_earliest_merge_and_the_leftmost_on_a_tie() {
    assert_eq!(
        spell(&small_bpe("gpt-2"), "abc aaa a12", false),
        "a|bc|Ġ|aa|a|Ġa|12"
    );
    assert_eq!(spell(&small_bpe("smollm"), "12", false), "1|2");
}

#[test]
fn llama3_takes_a_whole_word_that_no_merge_makes() {
    assert_eq!(spell(&small_bpe("llama-bpe"), "abc", false), "abc");
    assert_eq!(spell(&small_bpe("dbrx"), "abc", false), "a|bc");
}

#[test]
fn the_latest_names_take_whole_words_and_add_bos_as_llama_cpp_does() {
    for (names, spelling, bos) in [
        ("glm4 glm5 inkling2", "abc", None),
        ("pixtral tekken-num3", "abc", Some(BOS)),
        ("chatglm-bpe flint hy_v4 k2-horizon spark2_5", "a|bc", None),
    ] {
        for name in names.split(' ') {
            assert_eq!(spell(&small_bpe(name), "abc", false), spelling, "{name}");
            assert_eq!(load(&small_bpe(name)).bos(), bos, "{name}");
        }
    }
}

#[test]
fn a_corrected_name_keeps_its_former_rule_for_old_checkpoints() {
    let text = b"abc 12";
    for (name, formerly) in [("glm4", "chatglm-bpe"), ("pixtral", "llama-bpe")] {
        let former = Tokenizer::former(&small_bpe(name)).unwrap().unwrap();
        let expected = load(&small_bpe(formerly));
        assert_eq!(former.encode(text, false), expected.encode(text, false));
        assert_eq!(former.bos(), expected.bos());
        assert_ne!(
            former.encode(text, false),
            load(&small_bpe(name)).encode(text, false)
        );
    }
    assert!(Tokenizer::former(&small_bpe("hy_v4")).unwrap().is_none());
}

#[test]
fn sarvam_makes_a_run_of_line_ends_only_by_merges() {
    let mut metadata = gemma4();
    metadata.set("tokenizer.ggml.merges", Value::from_iter(["a a"]));
    assert_eq!(spell(&metadata, "\n\n ", false), "\n\n|▁");
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "sarvam-moe");
    assert_eq!(spell(&metadata, "\n\n ", false), "\n|\n|▁");
    assert_eq!(load(&metadata).bos(), None);
}

#[test]
fn bpe_replaces_each_invalid_byte() {
    let metadata = small_bpe("gpt-2");
    assert_eq!(
        spell(&metadata, b"a\xE4\xB8", false),
        spell(&metadata, "a\u{FFFD}\u{FFFD}", false)
    );
}

#[test]
fn sentencepiece_takes_the_highest_score_and_falls_back_on_bytes() {
    assert_eq!(
        spell(&small_spm(), "abc aaaé", false),
        "▁|a|bc|▁|aa|a|<0xC3>|<0xA9>"
    );
    assert_eq!(spell(&small_spm(), "", false), "");
}

#[test]
fn sentencepiece_puts_a_space_after_each_special_token() {
    let mut metadata = small_spm();
    assert_eq!(spell(&metadata, "</s> a<s>b", true), "</s>|▁|▁|a|<s>|▁|b");
    metadata.set("general.name", "Phi-3 mini");
    assert_eq!(
        spell(&metadata, "</s> \na<s> b", true),
        "</s>|▁|a|<s>|▁|▁|b"
    );
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    assert_eq!(spell(&metadata, "a<s>b", true), "a|<s>|b");
}

#[test]
fn gemma4_keeps_a_run_of_line_ends_whole_and_always_adds_bos() {
    let mut metadata = gemma4();
    metadata.set("tokenizer.ggml.add_bos_token", false);
    assert_eq!(
        spell(&metadata, "a\n\n\n 🚢", false),
        "a|\n\n\n|▁|<0xF0>|<0x9F>|<0x9A>|<0xA2>"
    );
    assert_eq!(load(&metadata).bos(), Some(BOS));
}

#[test]
fn control_tokens_are_read_on_request_and_user_defined_ones_always() {
    let metadata = small_bpe("gpt-2");
    assert_eq!(spell(&metadata, "<s><think>", false), "<|s|>|<think>");
    assert_eq!(spell(&metadata, "<s><think>", true), "<s>|<think>");
    // The file calls this one an ordinary token.
    assert_eq!(spell(&metadata, "<|im_end|>", true), "<|im_end|>");
}

#[test]
fn a_longer_special_token_wins_over_an_earlier_one() {
    assert_eq!(
        spell(&small_bpe("gpt-2"), "k><think>>k><", false),
        "k|>|<think>>|k><"
    );
}

#[test]
fn the_file_overrides_whether_bos_is_added() {
    for (mut metadata, by_default) in [
        (small_bpe("gpt-2"), false),
        (small_bpe("llama-bpe"), true),
        (small_spm(), true),
    ] {
        assert_eq!(load(&metadata).bos(), by_default.then_some(BOS));
        metadata.set("tokenizer.ggml.add_bos_token", !by_default);
        assert_eq!(load(&metadata).bos(), (!by_default).then_some(BOS));
    }
}

#[test]
fn an_unusable_vocabulary_is_refused_with_its_cause() {
    for (key, value, cause) in [
        ("model", None, "has no vocabulary"),
        (
            "model",
            Some(Value::from("bert")),
            "tokenizer \"bert\" is not supported",
        ),
        (
            "pre",
            Some("novel".into()),
            "pre-tokenizer \"novel\" is not supported",
        ),
        ("tokens", None, "has no tokens"),
        (
            "tokens",
            Some(Value::from_iter([1, 2])),
            "not an array of strings",
        ),
        ("merges", None, "has no merges"),
        (
            "token_type",
            Some(Value::from_iter([1, 1])),
            "has 2 values for 271 tokens",
        ),
        (
            "bos_token_id",
            Some(271u32.into()),
            "is 271, but there are only 271 tokens",
        ),
    ] {
        let (mut metadata, key) = (small_bpe("llama-bpe"), format!("tokenizer.ggml.{key}"));
        match value {
            Some(value) => metadata.set(key, value),
            None => metadata.remove(&key),
        };
        let error = format!("{:#}", Tokenizer::from_metadata(&metadata).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}
