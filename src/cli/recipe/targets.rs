//! The sizes that recipes are asked for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cli::Usage;
use crate::gguf::Gguf;
use crate::pipeline::file_name;
use crate::recipe::{Planner, model_stem};
use crate::units::parse_bytes;

pub struct SizeTarget {
    /// This is the size as it was written, or the stem of the file to match.
    label: String,
    amount: Amount,
    /// The shards of the file to match.
    pub files: Vec<PathBuf>,
}

enum Amount {
    Bytes(u64),
    BitsPerWeight(f64),
    SizeOfFile(u64),
}

impl SizeTarget {
    pub fn of_bits(bits: f64) -> Self {
        Self {
            label: format!("{bits}bpw"),
            amount: Amount::BitsPerWeight(bits),
            files: vec![],
        }
    }

    /// Reads the value of `--size`: sizes or GGUF files, with commas between them.
    pub fn parse_all(text: &str) -> Result<Vec<Self>> {
        // A file's name may have a comma too.
        if Path::new(text).is_file() {
            return Ok(vec![Self::parse(text)?]);
        }
        text.split(',').map(Self::parse).collect()
    }

    fn parse(text: &str) -> Result<Self> {
        let path = Path::new(text);
        match parse_bytes(text) {
            Ok(bytes) => Ok(Self {
                label: text.split_whitespace().collect(),
                amount: Amount::Bytes(bytes),
                files: vec![],
            }),
            Err(_) if path.exists() || text.ends_with(".gguf") => {
                let gguf = Gguf::open(path).context("cannot take the size of a file")?;
                Ok(Self {
                    label: model_stem(&file_name(path)).to_owned(),
                    amount: Amount::SizeOfFile(gguf.file_bytes()),
                    files: gguf.paths().map(Path::to_owned).collect(),
                })
            }
            Err(error) => Err(Usage(format!(
                "invalid value {text:?} for --size: {error}, or a GGUF file"
            ))
            .into()),
        }
    }

    /// Names its files in a ladder. A file to match loses the first words that it shares with the model's stem.
    pub fn name(&self, model: &str) -> String {
        let Amount::SizeOfFile(_) = self.amount else {
            return self.label.clone();
        };
        let mut rest = self.label.as_str();
        for word in model.split('-') {
            match rest.split_once('-') {
                Some((first, others)) if first == word => rest = others,
                _ => break,
            }
        }
        format!("like-{rest}")
    }

    pub fn file_bytes(&self, planner: &Planner) -> u64 {
        match self.amount {
            Amount::Bytes(bytes) | Amount::SizeOfFile(bytes) => bytes,
            Amount::BitsPerWeight(bits) => planner.file_bytes(bits),
        }
    }
}

pub fn parse_bits(text: &str) -> Result<f64> {
    let bits = text.parse().unwrap_or(f64::NAN);
    ensure!(
        bits > 0.0 && bits <= 1000.0,
        "expected a number of bits such as 3.5"
    );
    Ok(bits)
}
