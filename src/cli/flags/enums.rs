//! Spells the library's enums for the command line. The variants' comments are their help.

use clap::ValueEnum;
use clap::builder::{EnumValueParser, TypedValueParser};

use crate::imatrix::Format;
use crate::recipe::{Quantizer, Ties};
use crate::stats::Ranking;

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    /// Read by llama.cpp and ik_llama.cpp
    Dat,
    /// Read by llama.cpp only
    Gguf,
}

pub fn output_format() -> impl TypedValueParser<Value = Format> {
    EnumValueParser::new().map(|name| match name {
        FormatName::Dat => Format::Dat,
        FormatName::Gguf => Format::Gguf,
    })
}

#[derive(Clone, Copy, ValueEnum)]
enum RankingName {
    /// Measured KL divergence; needs a run with --sensitivity
    Sensitivity,
    /// Cosine between the normed inputs of a layer and the next, as in --layer-similarity
    #[value(alias = "cosine")]
    Layer,
    /// The same across the attention half
    #[value(alias = "attn")]
    Attention,
    /// The same across the feed-forward half
    Ffn,
    /// Minus the cosine between a layer's input and output on the residual stream
    #[value(alias = "lim-layer")]
    Lim,
    /// The same across the attention half
    #[value(alias = "lim-attn")]
    LimAttention,
    /// The same across the feed-forward half
    LimFfn,
    /// Share of weights with a z-score above 1; needs a run with --weight-scores
    Zd,
    /// Largest spectral norm in the layer; needs a run with --weight-scores
    SpectralNorm,
    /// Layer 0 first
    #[value(alias = "first")]
    FirstLayers,
}

pub fn ranking() -> impl TypedValueParser<Value = Ranking> {
    EnumValueParser::new().map(|name| match name {
        RankingName::Sensitivity => Ranking::Sensitivity,
        RankingName::Layer => Ranking::Layer,
        RankingName::Attention => Ranking::Attention,
        RankingName::Ffn => Ranking::Ffn,
        RankingName::Lim => Ranking::Lim,
        RankingName::LimAttention => Ranking::LimAttention,
        RankingName::LimFfn => Ranking::LimFfn,
        RankingName::Zd => Ranking::Zd,
        RankingName::SpectralNorm => Ranking::SpectralNorm,
        RankingName::FirstLayers => Ranking::FirstLayers,
    })
}

#[derive(Clone, Copy, ValueEnum)]
enum QuantizerName {
    /// llama.cpp: the content of a --tensor-type-file
    Llama,
    /// ik_llama.cpp: the value of --custom-q
    Ik,
}

pub fn quantizer() -> impl TypedValueParser<Value = Quantizer> {
    EnumValueParser::new().map(|name| match name {
        QuantizerName::Llama => Quantizer::Llama,
        QuantizerName::Ik => Quantizer::Ik,
    })
}

#[derive(Clone, Copy, ValueEnum)]
enum TiesName {
    /// Each tensor gets its own type
    None,
    /// The gate and up matrices of each FFN, which llama.cpp and ik_llama.cpp fuse
    GateUp,
    /// Also queries, keys and values, which ik_llama.cpp fuses with -mqkv
    All,
}

pub fn ties() -> impl TypedValueParser<Value = Ties> {
    EnumValueParser::new().map(|name| match name {
        TiesName::None => Ties::None,
        TiesName::GateUp => Ties::GateUp,
        TiesName::All => Ties::All,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ranking_has_a_name_and_is_listed_in_all() {
        let command = clap::Command::new("rank");
        let parser = ranking();
        let mut parsed = vec![];
        for value in parser.possible_values().unwrap() {
            parsed.push(
                parser
                    .parse_ref(&command, None, value.get_name().as_ref())
                    .unwrap(),
            );
        }
        assert_eq!(parsed, Ranking::ALL);
    }
}
