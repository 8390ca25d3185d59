//! Importance matrix files, as llama.cpp's tools see them.

mod quantizer;
mod statistics;

use lim_imatrix::imatrix::{Entry, Format, Imatrix, ModelId};

const FORMATS: [(Format, &str); 2] = [(Format::Dat, "dat"), (Format::Gguf, "gguf")];

/// Numbers in (0, 1] that are the same on every platform.
fn noise(seed: u64) -> impl Iterator<Item = f64> {
    (0u64..).map(move |index| {
        let hash = xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed);
        (1 + hash % 1024) as f64 / 1024.0
    })
}

/// Uneven means, as real activations have.
fn entry(seed: u64, width: usize, counts: &[u64]) -> Entry {
    let columns = counts
        .iter()
        .flat_map(|&count| std::iter::repeat_n(count as f64, width));
    let sums = columns
        .zip(noise(seed))
        .map(|(count, x)| count * 4.0 * x * x * x)
        .collect();
    Entry::new(sums, counts.to_vec())
}

fn imatrix(entries: impl IntoIterator<Item = (String, Entry)>) -> Imatrix {
    Imatrix {
        entries: entries.into_iter().collect(),
        datasets: vec!["/home/someone/text.txt".into()],
        chunk_size: 512,
        chunk_count: 2,
        model: ModelId {
            lineage: Some("fingerprint".into()),
            norms: None,
        },
        ..Imatrix::default()
    }
}
