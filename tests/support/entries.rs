//! Reads both imatrix formats as the quantizers do, apart from the product's own reader, and compares them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use lim_imatrix::gguf::Gguf;

/// Mean squared activations by tensor name. An unseen expert reads as 1.
pub type Entries = BTreeMap<String, Vec<f64>>;

pub fn read(path: &Path) -> Entries {
    let bytes = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    if bytes.starts_with(b"GGUF") {
        read_gguf(path)
    } else {
        Dat::parse(&bytes).entries
    }
}

pub fn floats(bytes: &[u8]) -> Vec<f64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&value| f32::from_le_bytes(value).into())
        .collect()
}

/// Tokens by tensor name, for each expert, from a GGUF imatrix.
pub fn counts(path: &Path) -> BTreeMap<String, Vec<f64>> {
    tensors_ending_in(".counts", &Gguf::open(path).unwrap())
}

pub fn tensors_ending_in(suffix: &str, file: &Gguf) -> BTreeMap<String, Vec<f64>> {
    let tensors = file.tensors().iter();
    tensors
        .filter_map(|t| {
            Some((
                t.name.strip_suffix(suffix)?.to_owned(),
                floats(t.data.bytes()),
            ))
        })
        .collect()
}

fn read_gguf(path: &Path) -> Entries {
    let file = Gguf::open(path).unwrap();
    let counts = tensors_ending_in(".counts", &file);
    let mut entries = tensors_ending_in(".in_sum2", &file);
    for (name, sums) in &mut entries {
        let width = sums.len() / counts[name].len();
        for (block, &count) in sums.chunks_mut(width).zip(&counts[name]) {
            block
                .iter_mut()
                .for_each(|sum| *sum = if count > 0.0 { *sum / count } else { 1.0 });
        }
    }
    entries
}

/// A `.dat` file up to the end of its trailer, where the quantizers stop reading.
pub struct Dat {
    pub entries: Entries,
    pub chunks: usize,
    pub dataset: String,
}

impl Dat {
    pub fn parse(mut rest: &[u8]) -> Self {
        fn number(rest: &mut &[u8]) -> usize {
            u32::from_le_bytes(rest.split_off(..4).unwrap().try_into().unwrap()) as usize
        }
        fn string(rest: &mut &[u8]) -> String {
            let len = number(rest);
            String::from_utf8(rest.split_off(..len).unwrap().to_vec()).unwrap()
        }
        let mut entries = Entries::new();
        for _ in 0..number(&mut rest) {
            let (name, calls, len) = (string(&mut rest), number(&mut rest), number(&mut rest));
            let values = floats(rest.split_off(..4 * len).unwrap());
            entries.insert(
                name,
                values
                    .into_iter()
                    .map(|value| value / calls.max(1) as f64)
                    .collect(),
            );
        }
        let (chunks, dataset) = (number(&mut rest), string(&mut rest));
        Self {
            entries,
            chunks,
            dataset,
        }
    }
}

/// How far an imatrix is from a reference. An entry's error is `sum(|a - b|) / sum(b)`.
#[derive(Debug)]
pub struct Errors {
    pub median: f64,
    pub worst: f64,
    pub worst_entry: String,
}

/// Panics unless `found` has every entry of `reference`, finite and in the same length.
pub fn errors(found: &Entries, reference: &Entries) -> Errors {
    let mut errors = vec![];
    for (name, expected) in reference {
        let values = found
            .get(name)
            .unwrap_or_else(|| panic!("there is no entry for {name}"));
        assert_eq!(values.len(), expected.len(), "the length of {name}");
        assert!(
            values.iter().all(|value| value.is_finite()),
            "{name} is not finite"
        );
        let distance: f64 = values
            .iter()
            .zip(expected)
            .map(|(a, b)| (a - b).abs())
            .sum();
        errors.push((distance / expected.iter().sum::<f64>(), name));
    }
    errors.sort_by(|a, b| a.0.total_cmp(&b.0));
    let &(worst, worst_entry) = errors.last().expect("the reference is empty");
    let median = (errors[(errors.len() - 1) / 2].0 + errors[errors.len() / 2].0) / 2.0;
    Errors {
        median,
        worst,
        worst_entry: worst_entry.clone(),
    }
}
