//! Finds the training split of a Hugging Face data set, from its card or from the names of its files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use globset::{GlobBuilder, GlobMatcher};
use serde_json::Value;

use crate::text::encoding;

// The words by which the `datasets` package knows splits.
const TRAINING_WORDS: [&str; 2] = ["train", "training"];
const HELD_OUT_WORDS: [&str; 8] = [
    "validation",
    "valid",
    "dev",
    "val",
    "test",
    "testing",
    "eval",
    "evaluation",
];
/// Keys that only the card of a data set has, unlike a model's card or a web page's front matter.
const CARD_KEYS: [&str; 5] = [
    "configs",
    "dataset_info",
    "task_categories",
    "size_categories",
    "pretty_name",
];
const INFO_FILES: [&str; 2] = ["dataset_info.json", "dataset_infos.json"];
/// Bytes of a card that are read. Some list thousands of languages.
const MAX_CARD_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Split {
    Training,
    HeldOut,
    Unnamed,
}

impl Split {
    /// A path component that is exactly a split's name decides. Otherwise the last one that contains such a word does.
    pub fn of_path(path: &Path) -> Self {
        let names: Vec<_> = path.iter().map(|name| name.to_string_lossy()).collect();
        let exact = names.iter().map(|name| Self::of_word(name));
        let by_words = names.iter().rev().map(|name| Self::of_name(name));
        Self::first_named(exact.chain(by_words))
    }

    fn of_name(name: &str) -> Self {
        Self::first_named(
            name.split(|it: char| !it.is_alphabetic())
                .map(Self::of_word),
        )
    }

    fn of_word(word: &str) -> Self {
        match word.to_lowercase().as_str() {
            word if TRAINING_WORDS.contains(&word) => Self::Training,
            word if HELD_OUT_WORDS.contains(&word) => Self::HeldOut,
            _ => Self::Unnamed,
        }
    }

    fn first_named(mut splits: impl Iterator<Item = Self>) -> Self {
        splits
            .find(|&split| split != Self::Unnamed)
            .unwrap_or(Self::Unnamed)
    }
}

/// The YAML at the start of a data set's `README.md`.
pub struct DatasetCard {
    /// The files of the default configuration, or of all if none is the default.
    patterns: Vec<(GlobMatcher, Split)>,
}

impl DatasetCard {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let mut bytes = vec![];
        if let Ok(file) = File::open(folder.join("README.md")) {
            file.take(MAX_CARD_BYTES).read_to_end(&mut bytes)?;
        }
        let text = encoding::decode(&bytes, true)?.bytes;
        let text = String::from_utf8_lossy(&text);
        let yaml = text.trim_start().strip_prefix("---").unwrap_or_default();
        let yaml = yaml.split("\n---").next().unwrap_or_default();
        let has_key = |key: &&str| yaml.contains(&format!("\n{key}:"));
        let has_info = |name: &&str| folder.join(name).exists();
        if !CARD_KEYS.iter().any(has_key) && !INFO_FILES.iter().any(has_info) {
            return Ok(None);
        }
        let mut patterns = vec![];
        if has_key(&"configs") {
            patterns = patterns_in(yaml).context("cannot read the configs of its README.md")?;
        }
        Ok(Some(Self { patterns }))
    }

    /// Gives `None` for a file that the card does not list.
    pub fn split_of(&self, path: &Path) -> Option<Split> {
        let listed = self.patterns.iter().filter(|(glob, _)| glob.is_match(path));
        let splits: Vec<_> = listed.map(|&(_, split)| split).collect();
        match Split::first_named(splits.iter().copied()) {
            _ if splits.is_empty() => None,
            _ if splits.contains(&Split::Training) => Some(Split::Training),
            Split::Unnamed => Some(Split::of_path(path)),
            split => Some(split),
        }
    }
}

fn patterns_in(yaml: &str) -> Result<Vec<(GlobMatcher, Split)>> {
    let card: Value = serde_saphyr::from_str(yaml)?;
    let mut configs = one_or_many(&card["configs"]);
    let is_default =
        |config: &Value| config["default"] == true || config["config_name"] == "default";
    if let Some(default) = configs.iter().position(is_default) {
        configs = &configs[default..=default];
    }
    let mut patterns = vec![];
    for config in configs {
        let folder = Path::new(config["data_dir"].as_str().unwrap_or_default());
        let all = [Value::from("**")];
        let entries = match one_or_many(&config["data_files"]) {
            [] => &all,
            entries => entries,
        };
        for entry in entries {
            let split = Split::of_name(entry["split"].as_str().unwrap_or_default());
            let paths = one_or_many(entry.get("path").unwrap_or(entry));
            for path in paths.iter().filter_map(Value::as_str) {
                let path = folder.join(path.trim_start_matches("./"));
                let glob = GlobBuilder::new(&path.to_string_lossy())
                    .literal_separator(true)
                    .build()?;
                patterns.push((glob.compile_matcher(), split));
            }
        }
    }
    Ok(patterns)
}

fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}
