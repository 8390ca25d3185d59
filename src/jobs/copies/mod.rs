//! Quantized copies of a base: how they are opened, where their tensors are in the base, and whether they really
//! are copies of it.

pub mod origin;
pub mod pairs;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::atomic::resolved;
use crate::gguf::{Gguf, Value};
use crate::model::{Model, ModelOptions, RopeOverrides};

/// The user's changes to what a model's file says. They hold for a base and for its copies alike.
#[derive(Clone, Default)]
pub struct Overrides {
    pub keys: Vec<(String, Value)>,
    pub rope: RopeOverrides,
}

impl Overrides {
    /// Sets the keys, and lists those that the file did not have.
    pub fn apply(&self, gguf: &mut Gguf) -> Vec<&str> {
        let mut added = vec![];
        for (key, value) in &self.keys {
            if gguf.metadata.set(key, value.clone()).is_none() {
                added.push(key.as_str());
            }
        }
        added
    }

    /// Binds a copy so that its predictions can be compared with the base's.
    pub fn bind_like(&self, base: &Model, mut gguf: Gguf) -> Result<Model> {
        self.apply(&mut gguf);
        let name = gguf.path().display().to_string();
        let options = ModelOptions {
            context: base.context,
            rope: self.rope,
            ..ModelOptions::default()
        };
        let model = Model::bind(gguf, &options).with_context(|| format!("cannot use {name}"))?;
        let tokens = |model: &Model| model.gguf.metadata.get("tokenizer.ggml.tokens").cloned();
        ensure!(
            model.vocabulary() == base.vocabulary() && tokens(&model) == tokens(base),
            "cannot compare {name} with the base: their vocabularies differ"
        );
        Ok(model)
    }
}

/// Opens each file once, however many of its shards or links to it are named.
pub fn open_each_once(paths: &[PathBuf]) -> Vec<(&PathBuf, Result<Gguf>)> {
    let mut seen = vec![];
    let mut files = vec![];
    for path in paths {
        if !seen.contains(&resolved(path)) {
            let opened = Gguf::open(path);
            seen.extend(opened.iter().flat_map(Gguf::paths).map(resolved));
            files.push((path, opened));
        }
    }
    files
}
