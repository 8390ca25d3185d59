//! The file sizes that recipes are asked for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Machine, Mix, Planner, Recipe, model_stem};
use crate::gguf::Gguf;

pub enum SizeTarget {
    BitsPerWeight(f64),
    /// The size that `llama-quantize` would give this mix.
    Mix(Mix),
    /// A size, and the text that gave it.
    Bytes(u64, String),
    /// The size of a GGUF file, and its shards.
    LikeFile(u64, Vec<PathBuf>),
    /// Whatever size fits this machine.
    Fit(Machine),
}

/// A recipe with its place in a folder.
pub struct RecipeFile<'a> {
    pub recipe: Recipe<'a>,
    /// The file for its rules.
    pub path: PathBuf,
    /// The file that its command writes.
    pub quantized: PathBuf,
}

impl SizeTarget {
    pub fn like_file(path: &Path) -> Result<Self> {
        let gguf = Gguf::open(path).context("cannot take the size of a file")?;
        let shards = gguf.paths().map(Path::to_owned).collect();
        Ok(Self::LikeFile(gguf.file_bytes(), shards))
    }

    /// The shards of the file to match, if there is one.
    pub fn files(&self) -> &[PathBuf] {
        match self {
            Self::LikeFile(_, shards) => shards,
            _ => &[],
        }
    }

    pub fn plan_in<'a>(&self, folder: &Path, planner: &Planner<'a>) -> Result<RecipeFile<'a>> {
        let recipe = self.plan(planner)?;
        // An edited report must not lead out of the folder.
        let model = model_stem(&recipe.report.model.file).replace(std::path::is_separator, "_");
        let name = self.name(&model);
        Ok(RecipeFile {
            recipe,
            path: folder.join(format!("{name}.txt")),
            quantized: folder.join(format!("{model}-{name}.gguf")),
        })
    }

    /// A name for its files, such as `4.5bpw`, `12GiB`, `Q4_K_M` or `like-Q4_K_M`. A file to match loses the
    /// leading words that it shares with `model`.
    pub fn name(&self, model: &str) -> String {
        let file = match self {
            Self::BitsPerWeight(bits) => return format!("{bits}bpw"),
            Self::Mix(mix) => return mix.name.into(),
            Self::Bytes(_, text) => return text.split_whitespace().collect(),
            Self::Fit(machine) => return machine.name(),
            Self::LikeFile(_, shards) => shards[0].file_name().unwrap_or_default(),
        };
        let file = file.to_string_lossy();
        let mut rest = model_stem(&file);
        for word in model.split('-') {
            match rest.split_once('-') {
                Some((first, others)) if first == word => rest = others,
                _ => break,
            }
        }
        format!("like-{rest}")
    }

    pub fn plan<'a>(&self, planner: &Planner<'a>) -> Result<Recipe<'a>> {
        let mut recipe = match *self {
            Self::Mix(mix) => planner.plan(mix.file_bytes(planner.report)),
            Self::BitsPerWeight(bits) => planner.plan(planner.file_bytes(bits)),
            Self::Bytes(bytes, _) | Self::LikeFile(bytes, _) => planner.plan(bytes),
            Self::Fit(machine) => planner.fit(machine),
        }?;
        if let Self::Mix(mix) = *self {
            recipe.asked_mix = Some(mix);
        }
        ensure!(
            !recipe.choices.is_empty(),
            "the model has no tensor that can be quantized"
        );
        Ok(recipe)
    }
}
