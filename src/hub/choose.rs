//! Picks one model, with all its shards, from a repository's file names.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail};

use crate::gguf::{shard_suffix, split_shard_name};

/// llama.cpp's defaults in its order, so that the same command gets the same file.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// Words in the names of GGUF files that accompany a model, such as projectors and drafts.
const COMPANIONS: &[&str] = &["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];
const NAMES_IN_ERROR: usize = 40;

/// Returns the indices of the wanted files in a list of names.
pub type Chooser<'a> = &'a dyn Fn(&[&str]) -> Result<Vec<usize>>;

/// Returns the indices of the model's shards, in order. An empty `quant` means the default.
pub fn model(names: &[&str], quant: &str, file: Option<&str>) -> Result<Vec<usize>> {
    let chosen = match file {
        Some(file) => names[named(names, file)?],
        None => by_quant(names, quant)?,
    };
    let Some((stem, count)) = split_shard_name(chosen) else {
        return Ok(vec![named(names, chosen)?]);
    };
    let positions: HashMap<_, _> = names.iter().copied().zip(0..).collect();
    let shards = (0..count).map(|index| {
        let name = format!("{stem}{}", shard_suffix(index, count));
        let position = positions.get(name.as_str()).copied();
        position.with_context(|| format!("the shard {name} is missing"))
    });
    shards.collect()
}

pub fn named(names: &[&str], file: &str) -> Result<usize> {
    let position = names.iter().position(|&name| name == file);
    position.with_context(|| format!("there is no file {file:?}{}", list_models(names)))
}

fn by_quant<'a>(names: &[&'a str], quant: &str) -> Result<&'a str> {
    let is_companion = |name: &str| {
        let base = without_folders(name);
        COMPANIONS.iter().any(|part| base.contains(part))
    };
    let mut models = names.to_vec();
    models.retain(|name| name.ends_with(".gguf"));
    if models.iter().all(|name| is_companion(name)) {
        // A model's own name may hold such a word too.
        models.retain(|name| !name.contains("mmproj") && !name.ends_with("imatrix.gguf"));
    } else {
        models.retain(|name| !is_companion(name));
    }
    // The shortest name has no further label: `Q4_K_M` rather than `UD-Q4_K_M`.
    let find = |quant: &str| {
        let matching = models.iter().filter(|name| has_label(name, quant));
        matching.min_by_key(|&&name| (without_folders(stem(name)).len(), name))
    };
    let found = match quant {
        "" | "latest" => DEFAULT_QUANTS
            .into_iter()
            .find_map(find)
            .or(models.iter().min()),
        _ => find(quant),
    };
    match found {
        Some(name) => Ok(name),
        None if !models.is_empty() => bail!("there is no {quant:?} model{}", list_models(&models)),
        None if names.iter().any(|name| name.ends_with(".safetensors")) => {
            bail!(
                "it holds safetensors and no GGUF model; llama.cpp's convert_hf_to_gguf.py makes one"
            )
        }
        None => bail!("it holds no GGUF model"),
    }
}

/// Whether `label` stands on its own in `name`: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn has_label(name: &str, label: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let label = label.to_ascii_lowercase();
    name.match_indices(&label).any(|(at, _)| {
        !name[..at].ends_with(char::is_alphanumeric)
            && name[at + label.len()..].starts_with(['.', '-', '/'])
    })
}

fn without_folders(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

fn stem(name: &str) -> &str {
    split_shard_name(name).map_or(name.trim_end_matches(".gguf"), |(stem, _)| stem)
}

/// Returns the end of an error message: the available GGUF files, one shard of each.
fn list_models(names: &[&str]) -> String {
    let is_first = |name: &str| split_shard_name(name).is_none() || name.contains("-00001-of-");
    let mut models = BTreeSet::from_iter(names.iter().copied());
    models.retain(|name| name.ends_with(".gguf") && is_first(name));
    let shown: Vec<_> = models.iter().copied().take(NAMES_IN_ERROR).collect();
    match models.len() - shown.len() {
        _ if shown.is_empty() => String::new(),
        0 => format!("; it has {}", shown.join(", ")),
        more => format!("; it has {} and {more} more", shown.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: &[&str] = &[
        "README.md",
        "mmproj-F16.gguf",
        "imatrix.gguf",
        "BF16/m-BF16-00002-of-00002.gguf",
        "BF16/m-BF16-00001-of-00002.gguf",
        "m-UD-Q4_K_M.gguf",
        "m.Q4_K_M.gguf",
        "m_q8_0.gguf",
        "m-IQ2_S.gguf",
        "Q6_K/m-00001-of-00002.gguf",
    ];

    fn pick(names: &[&'static str], quant: &str, file: Option<&str>) -> Result<Vec<&'static str>> {
        Ok(model(names, quant, file)?
            .into_iter()
            .map(|index| names[index])
            .collect())
    }

    #[test]
    fn finds_a_quant_in_any_case_and_all_its_shards() {
        let shards = [NAMES[4], NAMES[3]];
        assert_eq!(pick(NAMES, "bf16", None).unwrap(), shards);
        assert_eq!(pick(NAMES, "Q8_0", Some(NAMES[3])).unwrap(), shards);
        assert_eq!(pick(NAMES, "Q8_0", None).unwrap(), ["m_q8_0.gguf"]);
        assert_eq!(
            pick(NAMES, "UD-Q4_K_M", None).unwrap(),
            ["m-UD-Q4_K_M.gguf"]
        );
        assert_eq!(pick(NAMES, "", None).unwrap(), ["m.Q4_K_M.gguf"]);
        assert_eq!(pick(&NAMES[7..], "", None).unwrap(), ["m_q8_0.gguf"]);
        assert_eq!(pick(&NAMES[..5], "", None).unwrap(), shards);
        assert_eq!(
            pick(&["imatrix.gguf", "m-Q5_K-imatrix-2.gguf"], "", None).unwrap(),
            ["m-Q5_K-imatrix-2.gguf"]
        );
    }

    #[test]
    fn never_takes_a_near_match() {
        for quant in ["F16", "Q4_K", "Q2_S", "Q.*"] {
            let message = pick(NAMES, quant, None).unwrap_err().to_string();
            assert!(
                message.contains("it has BF16/m-BF16-00001-of-00002.gguf, Q6_K/"),
                "{message}"
            );
        }
        for (names, quant, file, cause) in [
            (NAMES, "Q6_K", None, "Q6_K/m-00002-of-00002.gguf is missing"),
            (NAMES, "", Some("x.gguf"), "no file \"x.gguf\""),
            (&NAMES[..3], "", None, "no GGUF model"),
            (&["model.safetensors"], "", None, "convert_hf_to_gguf.py"),
        ] {
            let message = pick(names, quant, file).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
