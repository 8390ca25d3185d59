//! Token types, with the corrections by spelling that llama.cpp makes when it loads a vocabulary.

use anyhow::{Context, Result};

use super::table::{StringTable, per_token};
use crate::gguf::Metadata;

#[derive(Clone, Copy, PartialEq)]
pub enum TokenKind {
    Ordinary,
    /// The token is recognised in the text only on request.
    Control,
    /// The token is always recognised.
    UserDefined,
}

const END_MARKERS: &str = "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> \
    <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> <|tool_response> \
    <EOT> _<EOT> [EOT] [EOS] <｜end▁of▁sentence｜>";

const CHANNEL_MARKERS: &str = "<|channel|> <|message|> <|start|> <|constrain|>";

/// Fill-in-the-middle roles: the keys that can name the token, and the spellings tried if none
/// does.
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

pub fn token_kinds(metadata: &Metadata, tokens: &StringTable) -> Result<Vec<TokenKind>> {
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
            set(spelling, TokenKind::Control);
        }
    }
    for spelling in END_MARKERS.split(' ') {
        set(spelling, TokenKind::Control);
    }
    for spelling in CHANNEL_MARKERS.split(' ') {
        set(spelling, TokenKind::UserDefined);
    }
    if (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>")) {
        set("<|end|>", TokenKind::UserDefined);
    }
    if has("<|tool_response>") {
        set("</s>", TokenKind::Ordinary);
    }
    Ok(kinds)
}

fn declared_kinds(metadata: &Metadata, tokens: &StringTable) -> Result<Vec<TokenKind>> {
    const KEY: &str = "tokenizer.ggml.token_type";
    let Some(types) = per_token(metadata, KEY, tokens)? else {
        return Ok(vec![TokenKind::Ordinary; tokens.len()]);
    };
    // In llama.cpp's numbering, 2 is the unknown token, 3 a control token and 4 a user-defined one.
    let kind = |number| match number {
        2 | 3 => TokenKind::Control,
        4 => TokenKind::UserDefined,
        _ => TokenKind::Ordinary,
    };
    let kinds: Option<_> = types
        .values()
        .map(|value| value.as_integer().map(kind))
        .collect();
    kinds.with_context(|| format!("key {KEY} is not an array of integers"))
}
