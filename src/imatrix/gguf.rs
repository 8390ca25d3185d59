//! llama.cpp's GGUF imatrix, with a few keys of our own.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::entry::check_values;
use super::files::{EXTENSION_VERSION, VERSION_WITHOUT_SCORES, check_extension_version};
use super::{Entry, Imatrix, ModelId, Provenance, StoredScores, Unchecked, stats_tensor, stored};
use crate::gguf::{self, Array, Gguf, Metadata, Tensor, TensorInfo, Value};
use crate::quant::GgmlType;

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";
const SIGNED_SUMS: &str = ".in_sum";
const STATS: &str = ".stats";
const STATS_SCHEMA_KEY: &str = "imatrix.stats_schema";
const PREDICTION_LAYERS_KEY: &str = "imatrix.n_layer_nextn";
const DATASETS_KEY: &str = "imatrix.datasets";
const CHUNK_COUNT_KEY: &str = "imatrix.chunk_count";
const CHUNK_SIZE_KEY: &str = "imatrix.chunk_size";
const VERSION_KEY: &str = "lim_imatrix.version";
const LINEAGE_KEY: &str = "lim_imatrix.model";
const NORMS_KEY: &str = "lim_imatrix.model_norms";
const PROVENANCE_KEY: &str = "lim_imatrix.provenance";
const SCORES_KEY: &str = "lim_imatrix.layers";
/// Followed by an entry's name: its exact counts, where the `f32` tensor cannot hold them.
const TRUE_COUNTS_PREFIX: &str = "lim_imatrix.counts.";
const MAX_TENSOR_NAME_BYTES: usize = 63;

pub fn write(imatrix: &Imatrix, out: &mut dyn Write) -> Result<()> {
    let mut metadata = keys(imatrix)?;
    let mut records = vec![];
    let mut stated_counts = vec![];
    for (name, entry) in &imatrix.entries {
        ensure!(
            name.len() + SUMS.len() <= MAX_TENSOR_NAME_BYTES,
            "the name {name} is too long for llama.cpp's GGUF reader; use the .dat format"
        );
        let limit = stored::multiplier_limit(entry);
        let counts = || entry.counts.iter().copied();
        let stated: Vec<f32> = counts().map(|count| count.min(limit) as f32).collect();
        if counts().ne(stated.iter().map(|&count| count as u64)) {
            let key = format!("{TRUE_COUNTS_PREFIX}{name}");
            metadata.set(key, Value::from_iter(counts()));
        }
        let rank = if stated.len() == 1 { 1 } else { 2 };
        let shape = |width| [width, stated.len()][..rank].to_vec();
        let tensors = [
            Some((SUMS, shape(entry.width()))),
            Some((COUNTS, shape(1))),
            entry
                .signed_sums
                .as_ref()
                .map(|_| (SIGNED_SUMS, shape(entry.width()))),
            Some((STATS, vec![stats_tensor::SCHEMA.len()])),
        ];
        records.extend(
            tensors
                .into_iter()
                .flatten()
                .map(|(suffix, shape)| TensorInfo {
                    name: format!("{name}{suffix}"),
                    shape,
                    ty: GgmlType::F32,
                }),
        );
        stated_counts.push(stated);
    }
    let entries = imatrix.entries.iter().zip(stated_counts);
    let contents = entries.flat_map(|((name, entry), stated)| {
        let stats = stats_tensor::of(imatrix, name).map(|figure| figure as f32);
        let [sums, signed_sums] = encode(entry, &stated);
        let tensors = [sums, stated, signed_sums, stats.to_vec()].into_iter();
        let present = tensors.filter(|values| !values.is_empty());
        present.map(|values| Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes)))
    });
    gguf::write_in_turn(out, &metadata, &records, contents)
}

/// Returns an entry's sums, and its signed sums or nothing, for counts that are written as `stated`.
fn encode(entry: &Entry, stated: &[f32]) -> [Vec<f32>; 2] {
    let floor = stored::floor(entry);
    let mut sums = Vec::with_capacity(entry.sums.len());
    for ((block, count), &stated) in entry.blocks().zip(stated) {
        sums.extend(stored::encode(block, count, stated.into(), floor));
    }
    let signed_sums = entry.signed_sums.iter().flat_map(|sums| sums.iter());
    let restated = signed_sums.enumerate().map(|(index, sum)| {
        let expert = index / entry.width();
        (sum * f64::from(stated[expert]) / entry.counts[expert].max(1) as f64) as f32
    });
    [sums, restated.collect()]
}

/// Returns the keys that describe the file as a whole.
fn keys(imatrix: &Imatrix) -> Result<Metadata> {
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
    if let count @ 1.. = imatrix.prediction_layers().count() {
        metadata.set(PREDICTION_LAYERS_KEY, count as u32);
    }
    metadata.set(STATS_SCHEMA_KEY, Value::from_iter(stats_tensor::SCHEMA));
    metadata.set(VERSION_KEY, VERSION_WITHOUT_SCORES);
    if let Some(lineage) = &imatrix.model.lineage {
        metadata.set(LINEAGE_KEY, lineage.as_str());
    }
    if let Some(norms) = &imatrix.model.norms {
        metadata.set(NORMS_KEY, norms.as_str());
    }
    metadata.set(PROVENANCE_KEY, imatrix.provenance.to_json()?.as_str());
    if let Some(scores) = imatrix.scores.to_json() {
        metadata.set(VERSION_KEY, EXTENSION_VERSION);
        metadata.set(SCORES_KEY, scores.as_str());
    }
    Ok(metadata)
}

/// Every writer puts `general.type` among the first keys, so this works on a truncated file.
pub fn is_start_of_one(start: &[u8]) -> bool {
    // The key, the type id of a string, the string's length and its text.
    const TYPE: &[u8] = b"general.type\x08\0\0\0\x07\0\0\0\0\0\0\0imatrix";
    start.windows(TYPE.len()).any(|window| window == TYPE)
}

/// Reads all but the entries.
pub fn read_description(metadata: &Metadata, assumed_chunk_size: u32) -> Result<Imatrix> {
    if let Some(version) = metadata.usize(VERSION_KEY)? {
        check_extension_version(version)?;
    }
    let text = |key| anyhow::Ok(metadata.str(key)?.map(str::to_owned));
    let provenance = metadata.str(PROVENANCE_KEY)?.map(Provenance::from_json);
    let scores = metadata.str(SCORES_KEY)?.map(StoredScores::from_json);
    Ok(Imatrix {
        entries: BTreeMap::new(),
        datasets: datasets(metadata)?,
        chunk_size: match number(metadata, CHUNK_SIZE_KEY)? {
            0 => assumed_chunk_size,
            size => size,
        },
        chunk_count: number(metadata, CHUNK_COUNT_KEY)?,
        model: ModelId {
            lineage: text(LINEAGE_KEY)?,
            norms: text(NORMS_KEY)?,
        },
        provenance: provenance.transpose()?.unwrap_or_default(),
        scores: scores.transpose()?.unwrap_or_default(),
    })
}

pub fn read(file: &Gguf, assumed_chunk_size: u32) -> Result<Unchecked> {
    let mut imatrix = read_description(&file.metadata, assumed_chunk_size)?;
    let entries = &mut imatrix.entries;
    let mut unread = vec![];
    for tensor in file.tensors() {
        if let Some(name) = tensor.name.strip_suffix(SUMS) {
            entries.insert(name.to_owned(), read_entry(file, name, tensor)?);
        } else if let Some(name) = tensor.name.strip_suffix(COUNTS) {
            ensure!(
                file.tensor(&format!("{name}{SUMS}")).is_some(),
                "entry {name} has counts but no sums"
            );
        } else if let Some(name) = tensor.name.strip_suffix(SIGNED_SUMS) {
            ensure!(
                file.tensor(&format!("{name}{SUMS}"))
                    .is_some_and(|sums| sums.data.bytes().len() == tensor.data.bytes().len()),
                "entry {name} has no sums of squares that fit its signed sums"
            );
        } else if !tensor.name.ends_with(STATS) {
            unread.push(tensor.name.clone());
        }
    }
    ensure!(
        !entries.is_empty(),
        "it is a GGUF file without an importance matrix (a model goes after -m)"
    );
    Ok(Unchecked { imatrix, unread })
}

/// An absent key counts as 0.
fn number(metadata: &Metadata, key: &str) -> Result<u32> {
    let number = metadata.usize(key)?.unwrap_or(0);
    u32::try_from(number)
        .ok()
        .with_context(|| format!("key {key} is too large"))
}

fn datasets(metadata: &Metadata) -> Result<Vec<String>> {
    let Some(names) = metadata.array(DATASETS_KEY)?.and_then(Array::strings) else {
        return Ok(vec![]);
    };
    let names = names.map(|name| String::from_utf8_lossy(name).into_owned());
    Ok(names.filter(|name| !name.is_empty()).collect())
}

fn read_entry(file: &Gguf, name: &str, sums: &Tensor) -> Result<Entry> {
    let stated = file.tensor(&format!("{name}{COUNTS}"));
    let stated = values(stated.with_context(|| format!("entry {name} has sums but no counts"))?)?;
    check_values(name, &stated)?;
    let key = format!("{TRUE_COUNTS_PREFIX}{name}");
    let counts = match file.metadata.array(&key)? {
        Some(array) => true_counts(array, stated.len())
            .with_context(|| format!("key {key} does not fit its entry"))?,
        None => stated.iter().map(|count| count.ceil() as u64).collect(),
    };
    let mut entry = Entry::new(values(sums)?, counts);
    entry.check_shape(name)?;
    if let Some(tensor) = file.tensor(&format!("{name}{SIGNED_SUMS}")) {
        let mut sums = values(tensor)?;
        let counts = entry.counts.iter().zip(&stated);
        for (block, (&count, stated)) in sums.chunks_mut(entry.width()).zip(counts) {
            block
                .iter_mut()
                .for_each(|sum| *sum *= count as f64 / stated.max(1.0));
        }
        entry.signed_sums = Some(Arc::new(sums));
    }
    for ((values, count), stated) in entry.blocks_mut().zip(stated) {
        stored::decode(values, *count, stated);
    }
    Ok(entry)
}

/// Returns `None` unless the array holds exactly `len` counts.
fn true_counts(array: &Array, len: usize) -> Option<Vec<u64>> {
    let counts = array.values().map(|it| it.as_integer()?.try_into().ok());
    (array.len() == len).then(|| counts.collect())?
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    let Tensor { name, ty, data, .. } = tensor;
    ensure!(
        *ty == GgmlType::F32,
        "tensor {name} has the type {ty}, not f32"
    );
    Ok(stored::floats(data.bytes()))
}
