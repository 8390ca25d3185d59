//! Converts between sums and the `f32` values in a file, which must be safe for a quantizer.
//!
//! Both formats store a mean times a multiplier: the token count in GGUF, the calls in `.dat`.

use super::{Entry, Imatrix, abridged};

/// The mean that the quantizers themselves give to an expert without tokens.
pub const NEUTRAL: f64 = 1.0;
/// The least mean. Its square is a normal `f32`, and a power of two reads back exactly.
const FLOOR: f64 = 1.0 / (1u64 << 40) as f64;
/// The fewest columns that share a scale in any quantized type.
const SCALE_GROUP: usize = 16;
const LARGEST: f64 = f32::MAX as f64;

/// Returns the least mean to write: a quantizer loses a group of weights whose importance is zero.
pub fn floor(entry: &Entry) -> f64 {
    let has_dead_group = entry.blocks().any(|(sums, count)| {
        sums.chunks(SCALE_GROUP)
            .any(|group| group.iter().all(|&sum| sum < FLOOR * count as f64))
    });
    if has_dead_group { FLOOR } else { 0.0 }
}

fn largest_mean(entry: &Entry) -> f64 {
    let seen = entry.blocks().filter(|&(_, count)| count > 0);
    seen.map(|(sums, count)| sums.iter().copied().fold(0.0, f64::max) / count as f64)
        .fold(0.0, f64::max)
}

/// Returns the largest multiplier that keeps all of an entry's values finite.
pub fn multiplier_limit(entry: &Entry) -> u64 {
    // The limit is halved, to leave room for rounding the multiplier to `f32`.
    ((LARGEST / 2.0 / largest_mean(entry)) as u64).max(1)
}

/// Turns a block of sums into `mean × multiplier`, with each mean at least `floor`.
pub fn encode(sums: &[f64], count: u64, multiplier: f64, floor: f64) -> impl Iterator<Item = f32> {
    let scale = multiplier / count as f64;
    sums.iter().map(move |sum| match count {
        0 => (NEUTRAL * multiplier) as f32,
        _ => (sum * scale).clamp(floor * multiplier, LARGEST) as f32,
    })
}

/// Reads little-endian `f32` values.
pub fn floats(bytes: &[u8]) -> Vec<f64> {
    let values = bytes.as_chunks().0.iter();
    values.map(|&it| f32::from_le_bytes(it).into()).collect()
}

/// Turns a block of stored values back into sums, without the neutral values and floors.
pub fn decode(values: &mut [f64], count: u64, multiplier: f64) {
    let floor = f64::from((FLOOR * multiplier) as f32);
    for value in values {
        *value = match *value {
            // A bad value must stay bad, whatever its count.
            stored if !(0.0..=LARGEST).contains(&stored) => stored,
            _ if count == 0 || multiplier == 0.0 => 0.0,
            stored if stored == floor => 0.0,
            // This case is exact, so that a neutral value from another program stays recognisable.
            stored if stored == multiplier => count as f64,
            stored => stored * (count as f64 / multiplier),
        };
    }
}

/// Says which values had to be made up for a file.
pub fn warnings(imatrix: &Imatrix) -> Vec<String> {
    let mut warnings = vec![];
    let unseen = imatrix.names_where(|entry| entry.counts.contains(&0));
    if !unseen.is_empty() {
        let counts = || unseen.iter().flat_map(|&it| &imatrix.entries[it].counts);
        warnings.push(format!(
            "{} of the {} expert matrices in {} saw no token and get a neutral importance; a longer or more \
             varied text would reach them",
            counts().filter(|&&count| count == 0).count(),
            counts().count(),
            abridged(&unseen)
        ));
    }
    let floored = imatrix.names_where(|entry| floor(entry) > 0.0);
    if !floored.is_empty() {
        warnings.push(format!(
            "the importance is zero over a block of columns in {}; a floor of {FLOOR:.0e} is written there, \
             because the quantizers would turn those weights into zeros or NaN",
            floored.join(", ")
        ));
    }
    let capped = imatrix.names_where(|entry| largest_mean(entry) > LARGEST);
    if !capped.is_empty() {
        warnings.push(format!(
            "the importance in {} exceeds the range of f32 and is capped at {LARGEST:.1e}",
            abridged(&capped)
        ));
    }
    warnings
}
