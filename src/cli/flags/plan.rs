//! Flags that say how large a file is to be and which types it may have, for `recipe` and `quantize`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::enums;
use crate::cli::Usage;
use crate::quant::GgmlType;
use crate::recipe::{CACHE_TYPES, Machine, Mix, Quantizer, SizeTarget, Ties, TypePolicy};
use crate::units::parse_bytes;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("target").args(["size", "bpw", "vram", "ram"]).required(true).multiple(true))]
#[command(group = clap::ArgGroup::new("machine").args(["vram", "ram"]).multiple(true))]
pub struct PlanFlags {
    /// The most that the whole file may take: 12GiB, a stock mix such as Q4_K_M, or a GGUF file to match
    #[arg(long, value_name = "SIZE,...")]
    size: Vec<String>,
    /// The most bits per weight, as llama.cpp counts them
    #[arg(long, value_name = "BITS,...", value_delimiter = ',', value_parser = parse_bits)]
    bpw: Vec<f64>,
    /// Fit a GPU of this much memory, such as 12GiB, in place of a size
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    vram: Option<u64>,
    /// Fit this much RAM; with --vram, routed experts may stay there
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    ram: Option<u64>,
    /// Tokens of context to leave room for [default: 16384, or the model's if that is less]
    #[arg(long, value_name = "TOKENS", requires = "machine")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 30))]
    context: Option<u64>,
    /// The type of the KV cache, such as q8_0 [default: f16]
    #[arg(long, value_name = "TYPE", requires = "machine", value_parser = parse_cache_type)]
    cache_type: Option<GgmlType>,
    /// Give the tensors that REGEX matches one of these types, inside the size; the first match wins
    #[arg(long, value_name = "REGEX=TYPE,...")]
    pin: Vec<String>,
    /// The types to choose from, such as q3_K,q4_K [default: all but floats and trellis types]
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    types: Vec<String>,
    /// Which tensors share a type, so that a runtime can fuse them
    #[arg(long, value_name = "TENSORS", default_value = "gate-up", value_parser = enums::ties())]
    tie: Ties,
    /// Leave out the rounding of the products' inputs that llama.cpp does on a CPU
    #[arg(long)]
    pub weights_only: bool,
}

impl PlanFlags {
    pub fn targets(&self, has_folder: bool) -> Result<Vec<SizeTarget>> {
        let mut targets = Vec::from_iter(self.bpw.iter().copied().map(SizeTarget::BitsPerWeight));
        for text in &self.size {
            // A file's name may have a comma too.
            let is_one_file = Path::new(text).is_file();
            for size in text.split(|c| c == ',' && !is_one_file) {
                targets.push(parse_size(size)?);
            }
        }
        if self.vram.or(self.ram).is_some() {
            targets.push(SizeTarget::Fit(Machine {
                vram: self.vram,
                ram: self.ram,
                context: self.context,
                cache_type: self.cache_type.unwrap_or(GgmlType::F16),
            }));
        }
        // Each shard of one file gives the same target.
        targets.dedup_by(|next, first| !next.files().is_empty() && next.files() == first.files());
        if targets.len() > 1 && !has_folder {
            let cause =
                "several sizes need -o FOLDER; a comma separates sizes, and a fraction has a point";
            bail!(Usage(cause.into()));
        }
        Ok(targets)
    }

    pub fn policy(&self, quantizer: Quantizer) -> Result<TypePolicy> {
        TypePolicy::parse(quantizer, &self.types, &self.pin, self.tie)
    }
}

fn parse_size(text: &str) -> Result<SizeTarget> {
    let path = Path::new(text);
    if let Some(mix) = Mix::named(text).filter(|_| !path.is_file()) {
        return Ok(SizeTarget::Mix(mix));
    }
    match parse_bytes(text) {
        Ok(bytes) => Ok(SizeTarget::Bytes(bytes, text.to_owned())),
        Err(_) if path.exists() || text.ends_with(".gguf") => SizeTarget::like_file(path),
        Err(error) => bail!(Usage(format!(
            "invalid value {text:?} for --size: {error}, a stock mix such as Q4_K_M, or a GGUF file"
        ))),
    }
}

fn parse_bits(text: &str) -> Result<f64> {
    let bits = text.parse().unwrap_or(f64::NAN);
    ensure!(
        bits > 0.0 && bits <= 1000.0,
        "expected a number of bits such as 3.5"
    );
    Ok(bits)
}

fn parse_cache_type(text: &str) -> Result<GgmlType> {
    let named = CACHE_TYPES
        .into_iter()
        .find(|ty| ty.name().eq_ignore_ascii_case(text));
    named.with_context(|| {
        format!(
            "expected one of {}",
            CACHE_TYPES.map(GgmlType::name).join(", ")
        )
    })
}
