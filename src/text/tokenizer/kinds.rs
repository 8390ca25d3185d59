//! Token types, with the corrections by spelling that llama.cpp makes when it loads a vocabulary.

use anyhow::{Context, Result};

use super::per_token;
use super::table::StringTable;
use crate::gguf::Metadata;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ordinary,
    /// Recognised in the text only on request.
    Control,
    /// Always recognised.
    UserDefined,
}

const END_MARKERS: &str = "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> \
    <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> <|tool_response> \
    <EOT> _<EOT> [EOT] [EOS] <｜end▁of▁sentence｜>";

const CHANNEL_MARKERS: &str = "<|channel|> <|message|> <|start|> <|constrain|>";

/// Fill-in-the-middle roles: the keys that can name the token, and the spellings tried if none does.
const INFILL_MARKERS: [(&str, &str); 6] = [
    (
        "fim_pre prefix",
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    ),
    (
        "fim_suf suffix",
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    ),
    (
        "fim_mid middle",
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    ),
    ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    (
        "fim_rep",
        "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ),
    ("fim_sep", "<|file_sep|>"),
];

pub fn token_kinds(metadata: &Metadata, tokens: &StringTable) -> Result<Vec<Kind>> {
    let mut kinds = declared_kinds(metadata, tokens)?;
    let has = |spelling: &str| tokens.find(spelling.as_bytes()).is_some();
    let mut set = |spelling: &str, kind| {
        if let Some(id) = tokens.find(spelling.as_bytes()) {
            kinds[id as usize] = kind;
        }
    };
    let is_named = |role| {
        let id = metadata.usize(&format!("tokenizer.ggml.{role}_token_id"));
        id.is_ok_and(|id| id.is_some_and(|id| id < tokens.len()))
    };
    for (roles, spellings) in INFILL_MARKERS {
        if !roles.split(' ').any(is_named)
            && let Some(spelling) = spellings.split(' ').find(|spelling| has(spelling))
        {
            set(spelling, Kind::Control);
        }
    }
    END_MARKERS
        .split(' ')
        .for_each(|spelling| set(spelling, Kind::Control));
    CHANNEL_MARKERS
        .split(' ')
        .for_each(|spelling| set(spelling, Kind::UserDefined));
    if (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>")) {
        set("<|end|>", Kind::UserDefined);
    }
    if has("<|tool_response>") {
        set("</s>", Kind::Ordinary);
    }
    Ok(kinds)
}

fn declared_kinds(metadata: &Metadata, tokens: &StringTable) -> Result<Vec<Kind>> {
    const KEY: &str = "tokenizer.ggml.token_type";
    let Some(types) = per_token(metadata, KEY, tokens)? else {
        return Ok(vec![Kind::Ordinary; tokens.len()]);
    };
    let kind = |number| match number {
        2 | 3 => Kind::Control,
        4 => Kind::UserDefined,
        _ => Kind::Ordinary,
    };
    let kinds: Option<_> = types
        .values()
        .map(|value| value.as_integer().map(kind))
        .collect();
    kinds.with_context(|| format!("key {KEY} is not an array of integers"))
}
