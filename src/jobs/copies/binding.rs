//! Opens a quantized file so that its predictions can be compared with the base's.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::atomic::resolved;
use crate::gguf::Gguf;
use crate::model::{Model, ModelOptions};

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

pub fn bind_like(base: &Model, gguf: Gguf) -> Result<Model> {
    let name = gguf.path().display().to_string();
    let options = ModelOptions {
        context: base.context,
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
