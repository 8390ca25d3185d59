//! llama.cpp's GGUF imatrix, with a few keys of our own.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result, ensure};

use super::{
    EXTENSION_VERSION, Entry, Imatrix, ModelId, Provenance, Unchecked, check_extension_version,
    stored,
};
use crate::gguf::{self, Gguf, Metadata, Tensor, TensorData, Value};
use crate::quant::GgmlType;

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";
const DATASETS_KEY: &str = "imatrix.datasets";
const CHUNK_COUNT_KEY: &str = "imatrix.chunk_count";
const CHUNK_SIZE_KEY: &str = "imatrix.chunk_size";
const VERSION_KEY: &str = "lim_imatrix.version";
const LINEAGE_KEY: &str = "lim_imatrix.model";
const NORMS_KEY: &str = "lim_imatrix.model_norms";
const PROVENANCE_KEY: &str = "lim_imatrix.provenance";
/// Followed by an entry's name: its true counts, where the `f32` tensor cannot hold them.
const TRUE_COUNTS_PREFIX: &str = "lim_imatrix.counts.";
const MAX_TENSOR_NAME_BYTES: usize = 63;

pub fn write(imatrix: &Imatrix, out: &mut dyn Write) -> Result<()> {
    let mut datasets = imatrix.dataset_names();
    if datasets.is_empty() {
        // llama-quantize reads the first one without a check.
        datasets.push("");
    }
    let mut metadata = Metadata::default();
    metadata.set("general.type", "imatrix");
    metadata.set(DATASETS_KEY, Value::from_iter(datasets));
    metadata.set(CHUNK_COUNT_KEY, imatrix.chunk_count);
    metadata.set(CHUNK_SIZE_KEY, imatrix.chunk_size.max(1));
    metadata.set(VERSION_KEY, EXTENSION_VERSION);
    for (key, fingerprint) in [
        (LINEAGE_KEY, &imatrix.model.lineage),
        (NORMS_KEY, &imatrix.model.norms),
    ] {
        if let Some(fingerprint) = fingerprint {
            metadata.set(key, fingerprint.as_str());
        }
    }
    metadata.set(PROVENANCE_KEY, imatrix.provenance.to_json()?.as_str());

    let mut tensors = vec![];
    for (name, entry) in &imatrix.entries {
        ensure!(
            name.len() + SUMS.len() <= MAX_TENSOR_NAME_BYTES,
            "the name {name} is too long for llama.cpp's GGUF reader; use the .dat format"
        );
        let (limit, floor) = (stored::multiplier_limit(entry), stored::floor(entry));
        let stated: Vec<f32> = entry
            .counts
            .iter()
            .map(|&count| count.min(limit) as f32)
            .collect();
        if stated
            .iter()
            .zip(&entry.counts)
            .any(|(&stated, &count)| stated as u64 != count)
        {
            metadata.set(
                format!("{TRUE_COUNTS_PREFIX}{name}"),
                Value::from_iter(entry.counts.iter().copied()),
            );
        }
        let blocks = entry.blocks().zip(&stated);
        let values = blocks
            .flat_map(|((sums, count), &stated)| stored::encode(sums, count, stated.into(), floor));
        let rank = if stated.len() == 1 { 1 } else { 2 };
        let shape = |width| [width, entry.counts.len()];
        tensors.push(TensorData::from_f32(
            format!("{name}{SUMS}"),
            &shape(entry.width())[..rank],
            values,
        ));
        tensors.push(TensorData::from_f32(
            format!("{name}{COUNTS}"),
            &shape(1)[..rank],
            stated,
        ));
    }
    gguf::write(out, &metadata, &tensors)
}

/// Every writer puts `general.type` among the first keys, so even a truncated file can be told from a model.
pub fn is_start_of_one(start: &[u8]) -> bool {
    // The key, the code for a string, its length and its text.
    const TYPE: &[u8] = b"general.type\x08\0\0\0\x07\0\0\0\0\0\0\0imatrix";
    start.windows(TYPE.len()).any(|window| window == TYPE)
}

pub fn model_id(metadata: &Metadata) -> Result<ModelId> {
    let text = |key| anyhow::Ok(metadata.str(key)?.map(str::to_owned));
    Ok(ModelId {
        lineage: text(LINEAGE_KEY)?,
        norms: text(NORMS_KEY)?,
    })
}

pub fn read(file: &Gguf, assumed_chunk_size: u32) -> Result<Unchecked> {
    let metadata = &file.metadata;
    if let Some(version) = metadata.usize(VERSION_KEY)? {
        check_extension_version(version)?;
    }
    let mut entries = BTreeMap::new();
    let mut unread = vec![];
    for tensor in file.tensors() {
        if let Some(name) = tensor.name.strip_suffix(SUMS) {
            entries.insert(name.to_owned(), read_entry(file, name, tensor)?);
        } else if let Some(name) = tensor.name.strip_suffix(COUNTS) {
            ensure!(
                file.tensor(&format!("{name}{SUMS}")).is_some(),
                "entry {name} has counts but no sums"
            );
        } else {
            unread.push(tensor.name.clone());
        }
    }
    ensure!(
        !entries.is_empty(),
        "it is a GGUF file without an importance matrix (a model goes after -m)"
    );

    let number = |key| {
        let number = metadata.usize(key)?.map(u32::try_from).transpose();
        number
            .ok()
            .with_context(|| format!("key {key} is too large"))
    };
    let datasets = metadata
        .array(DATASETS_KEY)?
        .and_then(|array| array.strings())
        .into_iter()
        .flatten();
    let datasets = datasets
        .filter(|name| !name.is_empty())
        .map(|name| String::from_utf8_lossy(name).into());
    let imatrix = Imatrix {
        entries,
        datasets: datasets.collect(),
        chunk_size: number(CHUNK_SIZE_KEY)?
            .filter(|&size| size > 0)
            .unwrap_or(assumed_chunk_size),
        chunk_count: number(CHUNK_COUNT_KEY)?.unwrap_or(0),
        model: model_id(metadata)?,
        provenance: metadata
            .str(PROVENANCE_KEY)?
            .map(Provenance::from_json)
            .transpose()?
            .unwrap_or_default(),
    };
    Ok(Unchecked { imatrix, unread })
}

fn read_entry(file: &Gguf, name: &str, sums: &Tensor) -> Result<Entry> {
    let stated = file.tensor(&format!("{name}{COUNTS}"));
    let stated = values(stated.with_context(|| format!("entry {name} has sums but no counts"))?)?;
    stored::check_values(name, &stated)?;
    let counts = match file
        .metadata
        .array(&format!("{TRUE_COUNTS_PREFIX}{name}"))?
    {
        Some(counts) => Some(counts)
            .filter(|counts| counts.len() == stated.len())
            .and_then(|counts| {
                counts
                    .values()
                    .map(|count| count.as_integer()?.try_into().ok())
                    .collect()
            })
            .with_context(|| format!("key {TRUE_COUNTS_PREFIX}{name} does not fit its entry"))?,
        None => stated.iter().map(|count| count.ceil() as u64).collect(),
    };
    let mut entry = Entry {
        sums: values(sums)?,
        counts,
    };
    entry.check_shape(name)?;
    let width = entry.width();
    for ((values, &count), stated) in entry
        .sums
        .chunks_exact_mut(width)
        .zip(&entry.counts)
        .zip(stated)
    {
        stored::decode(values, count, stated);
    }
    Ok(entry)
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    ensure!(
        tensor.ty == GgmlType::F32,
        "tensor {} has the type {}, not f32",
        tensor.name,
        tensor.ty
    );
    let values = tensor.data.bytes().as_chunks().0.iter();
    Ok(values
        .map(|&bytes| f32::from_le_bytes(bytes).into())
        .collect())
}
