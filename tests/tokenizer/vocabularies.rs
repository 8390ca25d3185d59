//! Small vocabularies of each kind, which llama.cpp can load too.

use std::collections::BTreeSet;
use std::path::Path;

use lim_imatrix::gguf::{self, Metadata, Value};
use lim_imatrix::text::Tokenizer;

use super::samples::{PROSE, dice, jumble};

/// Names of pre-tokenizers. Those in one entry split text in the same way in llama.cpp b9222.
pub const PRE_TOKENIZERS: &[&str] = &[
    "default",
    "gpt-2 phi-2 mpt olmo jais exaone4 gigachat mellum a.x-4.0 trillion granite-docling modern-bert roberta-bpe",
    "smollm refact starcoder command-r codeshell exaone minerva-7b",
    "falcon",
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2 midm-2.0",
    "dbrx smaug-bpe glm4 chatglm-bpe",
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 bailingmoe bailingmoe2",
    "qwen35",
    "deepseek-llm",
    "deepseek-coder",
    "deepseek-v3 hunyuan-dense joyai-llm",
    "tekken",
    "gpt-4o llama4 kanana2 minimax-m2",
    "kimi-k2",
    "seed-coder",
    "bloom poro-chat gpt3-finnish",
    "viking",
];

/// Further names, which are compared with llama.cpp b10572.
pub const NEWER_PRE_TOKENIZERS: &str = "afmoe chameleon cohere2moe exaone-moe jais-2 laguna llada-moe mellum2 \
    minicpm5 sarvam-moe superbpe talkie tiny_aya youtu";

/// Names that b10572 lacks, or whose rule llama.cpp has corrected since. They are compared with its newer library.
pub const LATEST_PRE_TOKENIZERS: &str = "domyn-edge domyn-small flint glm4 glm5 gpt-4o hy_v4 inkling2 k2-horizon pixtral \
    spark2_5 tekken tekken-num3 ufakzeka";

/// The first tokens of every vocabulary here, with their types. The next 256 stand for the bytes.
const SPECIAL: [(&str, i32); 9] = [
    ("<unk>", 2),
    ("<s>", 3),
    ("</s>", 3),
    ("<|im_start|>", 3),
    ("<|im_end|>", 1),
    ("<|endoftext|>", 3),
    ("<think>", 4),
    ("<think>>", 4),
    ("k><", 4),
];
pub const BOS: u32 = 1;

pub fn byte_id(byte: u8) -> u32 {
    SPECIAL.len() as u32 + u32::from(byte)
}

pub fn spell_bytes(bytes: &[u8]) -> String {
    let is_kept = |byte: &u8| matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF);
    let moved =
        |byte| char::from_u32(0x100 + (0..byte).filter(|lower| !is_kept(lower)).count() as u32);
    bytes
        .iter()
        .map(|&byte| {
            if is_kept(&byte) {
                char::from(byte)
            } else {
                moved(byte).unwrap()
            }
        })
        .collect()
}

fn vocabulary(model: &str, ordinary: &[String]) -> Metadata {
    let (spell, byte_type): (fn(u8) -> String, _) = match model {
        "gpt2" => (|byte| spell_bytes(&[byte]), 1),
        _ => (|byte| format!("<0x{byte:02X}>"), 6),
    };
    let tokens: Vec<_> = (SPECIAL.iter().map(|&(text, kind)| (text.to_owned(), kind)))
        .chain((0..=255).map(|byte| (spell(byte), byte_type)))
        .chain(ordinary.iter().map(|text| (text.clone(), 1)))
        .collect();
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("tokenizer.ggml.model", model);
    metadata.set(
        "tokenizer.ggml.tokens",
        Value::from_iter(tokens.iter().map(|token| token.0.as_str())),
    );
    metadata.set(
        "tokenizer.ggml.token_type",
        Value::from_iter(tokens.iter().map(|token| token.1)),
    );
    metadata.set("tokenizer.ggml.bos_token_id", BOS);
    metadata.set("tokenizer.ggml.eos_token_id", 2u32);
    metadata
}

/// Byte-level BPE. Each merge, `left right`, makes one token; then come `unmerged` tokens that none makes.
pub fn bpe_with(pre: &str, merges: &[String], unmerged: &[&str]) -> Metadata {
    let merged = merges.iter().map(|merge| merge.replace(' ', ""));
    let tokens: Vec<_> = merged
        .chain(unmerged.iter().map(|&token| token.to_owned()))
        .collect();
    let mut metadata = vocabulary("gpt2", &tokens);
    metadata.set("tokenizer.ggml.pre", pre);
    metadata.set(
        "tokenizer.ggml.merges",
        Value::from_iter(merges.iter().map(String::as_str)),
    );
    metadata
}

/// Any two bytes of the samples merge, so a misplaced cut shows. Real vocabularies hide most of them.
pub fn bpe(pre: &str) -> Metadata {
    let bytes: BTreeSet<u8> = (jumble(0, 2000) + PROSE).bytes().collect();
    let spelled: Vec<_> = bytes.iter().map(|&byte| spell_bytes(&[byte])).collect();
    let pairs = spelled
        .iter()
        .flat_map(|left| spelled.iter().map(move |right| format!("{left} {right}")));
    let longer = ["ĠĠ ĠĠ", "ĠĠĠĠ ĠĠĠĠ", "aa aa", "th e"].map(String::from);
    let mut merges = shuffled(pairs.collect());
    merges.extend(longer);
    bpe_with(pre, &merges, &["Ferry", "Ġthe"])
}

pub fn spm_with(scored: &[(String, f32)]) -> Metadata {
    let mut metadata = vocabulary(
        "llama",
        &scored
            .iter()
            .map(|token| token.0.clone())
            .collect::<Vec<_>>(),
    );
    let scores = (0..=byte_id(255))
        .map(|_| 0.0)
        .chain(scored.iter().map(|token| token.1));
    metadata.set("tokenizer.ggml.scores", Value::from_iter(scores));
    metadata
}

/// Has many ties among its scores.
pub fn spm() -> Metadata {
    let mut roll = dice(2);
    spm_with(
        &fragments()
            .into_iter()
            .map(|token| (token, -(roll(50) as f32)))
            .collect::<Vec<_>>(),
    )
}

pub fn gemma4() -> Metadata {
    let tokens = fragments();
    let known: BTreeSet<_> = tokens.iter().map(String::as_str).collect();
    let halves = tokens
        .iter()
        .flat_map(|token| token.char_indices().map(|(at, _)| token.split_at(at)));
    let merges = halves.filter(|(left, right)| known.contains(left) && known.contains(right));
    let merges = shuffled(
        merges
            .map(|(left, right)| format!("{left} {right}"))
            .collect(),
    );
    let mut metadata = vocabulary("gemma4", &tokens);
    metadata.set("tokenizer.ggml.merges", Value::from_iter(merges));
    metadata
}

/// One vocabulary for each way of tokenizing, with its name.
pub fn every_kind() -> Vec<(&'static str, Metadata)> {
    [older_kinds(), named(NEWER_PRE_TOKENIZERS), latest_kinds()].concat()
}

pub fn latest_kinds() -> Vec<(&'static str, Metadata)> {
    let mut all = named(LATEST_PRE_TOKENIZERS);
    for (name, mut metadata) in [
        ("spm-first", spm()),
        ("bpe-first", named("domyn-small").remove(0).1),
    ] {
        metadata.set("tokenizer.ggml.metaspace.prepend_scheme", "first");
        all.push((name, metadata));
    }
    all
}

/// A vocabulary for each of the pre-tokenizers in a list.
pub fn named(names: &'static str) -> Vec<(&'static str, Metadata)> {
    let bytes = bpe("default");
    let mut characters = gemma4();
    characters.set("tokenizer.ggml.model", "gpt2");
    let base = |name| {
        if matches!(name, "sarvam-moe" | "domyn-small") {
            &characters
        } else {
            &bytes
        }
    };
    names
        .split(' ')
        .map(|name| (name, with_pre(base(name), name)))
        .collect()
}

/// The ways of tokenizing that are compared with llama.cpp b9222.
pub fn older_kinds() -> Vec<(&'static str, Metadata)> {
    let mut phi3 = spm();
    phi3.set("general.name", "Phi3");
    let mut unprefixed = spm();
    unprefixed.set("tokenizer.ggml.add_space_prefix", false);
    let mut all = vec![
        ("spm", spm()),
        ("phi3", phi3),
        ("unprefixed", unprefixed),
        ("gemma4", gemma4()),
    ];
    let base = bpe("default");
    for name in PRE_TOKENIZERS
        .iter()
        .filter_map(|names| names.split(' ').next())
    {
        all.push((name, with_pre(&base, name)));
    }
    all
}

pub fn with_pre(base: &Metadata, pre: &str) -> Metadata {
    let mut metadata = base.clone();
    metadata.set("tokenizer.ggml.pre", pre);
    metadata
}

/// Runs of up to four characters from the samples. Emoji are left to the byte tokens.
fn fragments() -> Vec<String> {
    let text = format!("{PROSE}{} aaaa     \n\n\n\n", jumble(1, 600)).replace(' ', "▁");
    let characters: Vec<char> = text
        .chars()
        .filter(|&character| character < '\u{1F000}')
        .collect();
    let runs = (1..=4)
        .flat_map(|len| characters.windows(len))
        .map(String::from_iter);
    let runs: BTreeSet<_> = runs
        .filter(|run| SPECIAL.iter().all(|special| special.0 != run))
        .collect();
    runs.into_iter().collect()
}

fn shuffled(mut items: Vec<String>) -> Vec<String> {
    let mut roll = dice(3);
    (1..items.len()).for_each(|index| items.swap(index, roll(index + 1)));
    items
}

pub fn load(metadata: &Metadata) -> Tokenizer {
    Tokenizer::from_metadata(metadata).unwrap()
}

pub fn save(metadata: &Metadata, path: &Path) {
    let mut bytes = vec![];
    gguf::write(&mut bytes, metadata, &[]).unwrap();
    std::fs::write(path, bytes).unwrap();
}
