//! What each value of `tokenizer.ggml.pre` means.

use anyhow::{Result, bail};

use super::patterns::{
    ASIAN_SCRIPTS, BLOOM, CASED_WORD, CJK, DEEPSEEK_PUNCTUATION, DEEPSEEK3, EXAONE_MOE, FLINT,
    FORMER_DEEPSEEK3, FORMER_GPT4O, FORMER_TEKKEN, GPT2, GPT4O, HAN_AND_KANA, K2_HORIZON, KIMI,
    LLAMA3, QWEN2, QWEN35, SEED_CODER, SPARK, TEKKEN, TEKKEN_NUM3, TINY_AYA, UFAKZEKA, YOUTU,
    YOUTU_SCRIPTS,
};
use super::splitter::Grouping;

pub struct PreTokenizer {
    /// The patterns in order, each of which splits the pieces of the previous one.
    pub patterns: &'static [&'static str],
    pub grouping: Option<Grouping>,
    /// Whether merging starts from bytes, as in GPT-2, and not from characters.
    pub is_byte_level: bool,
    /// Whether a piece that is in the vocabulary is one token, whatever the merges would make of it. Unless
    /// `is_byte_level`, this holds only for runs of line feeds.
    pub ignore_merges: bool,
    pub merges_optional: bool,
    pub bos: Bos,
}

/// The defaults for `bos_token_id` and `add_bos_token`. With `forced`, BOS is added whatever the file says.
#[derive(Clone, Copy)]
pub struct Bos {
    pub id: Option<usize>,
    pub added: bool,
    pub forced: bool,
}

impl Bos {
    pub const SENTENCEPIECE: Self = Self {
        id: Some(1),
        added: true,
        forced: false,
    };
    const NONE: Self = Self {
        id: None,
        added: false,
        forced: false,
    };
}

impl PreTokenizer {
    /// Makes a byte-level rule that adds no BOS.
    fn plain(patterns: &'static [&'static str]) -> Self {
        Self {
            patterns,
            grouping: None,
            is_byte_level: true,
            ignore_merges: false,
            merges_optional: false,
            bos: Bos {
                id: Some(11),
                added: false,
                forced: false,
            },
        }
    }

    /// Makes the same with `ignore_merges`.
    fn whole_words(patterns: &'static [&'static str]) -> Self {
        Self {
            ignore_merges: true,
            ..Self::plain(patterns)
        }
    }

    fn adding_bos(mut self) -> Self {
        self.bos.added = true;
        self
    }

    fn with_bos(self, bos: Bos) -> Self {
        Self { bos, ..self }
    }

    fn grouped(self, grouping: Grouping) -> Self {
        Self {
            grouping: Some(grouping),
            ..self
        }
    }
}

pub fn lookup(name: &str) -> Result<PreTokenizer> {
    let plain = PreTokenizer::plain;
    let whole_words = PreTokenizer::whole_words;
    Ok(match name {
        "" | "default" => plain(&["[{P}$+<=>^~|]+", GPT2, "{N}+", "[0-9]{3}"]),
        "gpt-2" | "phi-2" | "mpt" | "olmo" | "jais" | "exaone4" | "gigachat" | "mellum"
        | "a.x-4.0" | "trillion" | "granite-docling" | "modern-bert" | "roberta-bpe" => {
            plain(&[GPT2])
        }
        "smollm" | "refact" | "starcoder" | "command-r" | "codeshell" | "exaone" | "minerva-7b"
        | "mellum2" | "cohere2_moe" => plain(&["{N}", GPT2]),
        "falcon" => plain(&["[{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
        "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "lfm2" | "midm-2.0" => {
            whole_words(&[LLAMA3]).adding_bos()
        }
        "dbrx" | "smaug-bpe" => plain(&[LLAMA3]),
        "chatglm-bpe" => plain(&[LLAMA3]).with_bos(Bos::NONE),
        "glm4" | "glm5" => whole_words(&[LLAMA3]).with_bos(Bos::NONE),
        "minicpm5" => whole_words(&["{N}{1,3}", LLAMA3]),
        "jais-2" => plain(&[LLAMA3]).grouped(Grouping::Spaces),
        "k2-horizon" => plain(&[K2_HORIZON]),
        "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "hunyuan" | "solar-open" | "grok-2"
        | "megrez" | "kormo" | "f2llmv2" | "bailingmoe" | "bailingmoe2" | "llada-moe"
        | "openpangu" | "domyn-edge" => plain(&[QWEN2]),
        "ufakzeka" => plain(&[UFAKZEKA]),
        "laguna" => plain(&[r"\n+", QWEN2]),
        "exaone-moe" => plain(&[EXAONE_MOE]),
        "seed-coder" => plain(&[SEED_CODER]),
        "bloom" | "poro-chat" | "gpt3-finnish" => plain(&[BLOOM]),
        "viking" => plain(&[BLOOM, "{N}"]),
        "qwen35" => plain(&[QWEN35]),
        "deepseek-llm" => plain(&[
            r"[\r\n]",
            CASED_WORD,
            DEEPSEEK_PUNCTUATION,
            r"\s+$",
            CJK,
            "{N}+",
        ]),
        "deepseek-coder" => plain(&[r"[\r\n]", r"\s?{L}+", r"\s?{P}+", CJK, "{N}"]),
        "deepseek-v3" | "hunyuan-dense" | "joyai-llm" | "hy_v4" => {
            plain(&["{N}{1,3}", HAN_AND_KANA, DEEPSEEK3])
        }
        "spark2_5" => plain(&["{N}{1,3}", HAN_AND_KANA, SPARK, "{N}"]),
        "flint" => plain(&["{N}{1,3}", HAN_AND_KANA, FLINT]),
        "afmoe" => plain(&[ASIAN_SCRIPTS, DEEPSEEK3]).grouped(Grouping::Numbers),
        "tekken" | "pixtral" => whole_words(&[TEKKEN]).adding_bos(),
        "tekken-num3" => whole_words(&[TEKKEN_NUM3])
            .adding_bos()
            .grouped(Grouping::Numbers),
        "gpt-4o" | "llama4" | "kanana2" | "minimax-m2" | "talkie" => plain(&[GPT4O]),
        "inkling2" => whole_words(&[GPT4O]).with_bos(Bos::NONE),
        "tiny_aya" | "cohere2moe" => plain(&[TINY_AYA]).grouped(Grouping::Numbers),
        "youtu" => whole_words(&[YOUTU_SCRIPTS, YOUTU]),
        "superbpe" => plain(&["{N}+"]).grouped(Grouping::AsciiDigits),
        "chameleon" => plain(&[
            "IMGIMG[A-I]{1,4}Z",
            r"[\t\n]| {4}| {2}",
            "{N}",
            "[{P}[:punct:]]",
            GPT2,
        ])
        .adding_bos(),
        "kimi-k2" => PreTokenizer {
            merges_optional: true,
            ..plain(&[KIMI])
        },
        "gemma4" => PreTokenizer {
            is_byte_level: false,
            bos: Bos {
                id: None,
                added: true,
                forced: true,
            },
            ..whole_words(&[r"\n+"])
        },
        "sarvam-moe" | "domyn-small" => PreTokenizer {
            is_byte_level: false,
            ..plain(&[r"\n+"])
        },
        _ => bail!(
            "pre-tokenizer {name:?} is not supported; if a supported one splits text in the same way, \
             name it in key tokenizer.ggml.pre"
        ),
    })
}

/// Returns an earlier release's rule for this name, if it differs from today's.
pub fn lookup_former(name: &str) -> Option<PreTokenizer> {
    match name {
        "deepseek-v3" | "hunyuan-dense" | "joyai-llm" => Some(PreTokenizer::plain(&[
            "{N}{1,3}",
            HAN_AND_KANA,
            FORMER_DEEPSEEK3,
        ])),
        "glm4" => lookup("chatglm-bpe").ok(),
        "pixtral" => lookup("llama-bpe").ok(),
        "tekken" => Some(PreTokenizer {
            patterns: &[FORMER_TEKKEN],
            ..lookup(name).ok()?
        }),
        "gpt-4o" | "llama4" | "kanana2" | "minimax-m2" | "talkie" | "inkling2" => {
            Some(PreTokenizer {
                patterns: &[FORMER_GPT4O],
                ..lookup(name).ok()?
            })
        }
        _ => None,
    }
}
