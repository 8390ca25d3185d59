//! The twelve figures that llama.cpp stores with each entry. Its quantizer weighs tensors by them for `--target-bpw`.

use super::{Entry, Imatrix};
use crate::gguf::{name_in_layer, split_layer};

pub const SCHEMA: [&str; 12] = [
    "sum_sq",
    "mean",
    "elements",
    "std_deviation",
    "skewness",
    "kurtosis",
    "gain",
    "h_norm",
    "l2_dist",
    "cossim",
    "pearson",
    "covariance",
];
/// What llama.cpp takes for zero.
const NEGLIGIBLE: f64 = 1e-10;

/// Returns an entry's figures, in the order of [`SCHEMA`]. Those that it has no basis for are NaN.
pub fn of(imatrix: &Imatrix, name: &str) -> [f64; 12] {
    let entry = &imatrix.entries[name];
    // An entry with experts is large, so its columns are walked again and again, and never copied.
    let squares = || means(entry, false).flatten();
    let len = squares().count() as f64;
    if len == 0.0 {
        return [0.0; 12];
    }
    let total: f64 = squares().sum();
    let shares = squares().map(|square| square / total);
    let bits = shares
        .filter(|&share| share > NEGLIGIBLE)
        .map(|share| -share * share.log2());
    let entropy_percent = 100.0 * bits.sum::<f64>() / len.log2();

    let values = || means(entry, true).flatten();
    let mean = average(values());
    let moment = |power| average(values().map(|value| (value - mean).powi(power)));
    let deviation = moment(2).sqrt();
    let [skewness, kurtosis] = match deviation > NEGLIGIBLE {
        true => [
            moment(3) / deviation.powi(3),
            moment(4) / deviation.powi(4) - 3.0,
        ],
        false => [0.0; 2],
    };
    let [gain, distance, cosine, correlation, covariance] =
        predecessor(imatrix, name).map_or([f64::NAN; 5], |earlier| compare(entry, earlier));
    [
        total,
        mean,
        len,
        deviation,
        skewness,
        kurtosis,
        gain,
        entropy_percent,
        distance,
        cosine,
        correlation,
        covariance,
    ]
}

/// Yields each column's mean input if that is asked for and known, or else its mean square. An unseen expert has none.
fn means(entry: &Entry, is_signed: bool) -> impl Iterator<Item = Option<f64>> {
    let signed_sums = entry.signed_sums.as_ref().filter(|_| is_signed);
    let blocks = signed_sums.unwrap_or(&entry.sums).chunks(entry.width());
    blocks.zip(&entry.counts).flat_map(|(sums, &count)| {
        sums.iter()
            .map(move |sum| (count > 0).then(|| sum / count as f64))
    })
}

fn average(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, len) = values.fold((0.0, 0.0), |(sum, len), value| (sum + value, len + 1.0));
    sum / len
}

/// Finds the entry of the same kind in the nearest earlier layer. Prediction layers are compared only with each other.
fn predecessor<'a>(imatrix: &'a Imatrix, name: &str) -> Option<&'a Entry> {
    let (layer, kind) = split_layer(name)?;
    let predicts = |layer| imatrix.is_prediction_layer(layer);
    // A file has at least one entry for each layer, which bounds the search whatever a name says.
    let earlier = (layer.saturating_sub(imatrix.entries.len())..layer).rev();
    earlier
        .take_while(|&other| predicts(other) == predicts(layer))
        .find_map(|other| imatrix.entries.get(&name_in_layer(other, kind)))
        .filter(|entry| entry.sums.len() == imatrix.entries[name].sums.len())
}

/// Returns the gain, the Euclidean distance, the cosine, the correlation and the covariance.
fn compare(entry: &Entry, earlier: &Entry) -> [f64; 5] {
    let energies = [entry, earlier].map(|it| average(means(it, false).flatten()));
    let gain = match energies {
        [own, before] if before > 0.0 => (own / before).sqrt(),
        [0.0, _] => 1.0,
        _ => f64::NAN,
    };
    let is_signed = entry.signed_sums.is_some() && earlier.signed_sums.is_some();
    let pairs = || {
        let columns = means(entry, is_signed).zip(means(earlier, is_signed));
        columns.filter_map(|(own, before)| own.zip(before))
    };
    let distance = pairs().map(|(x, y)| (x - y).powi(2)).sum::<f64>().sqrt();

    let mean_x = average(pairs().map(|pair| pair.0));
    let mean_y = average(pairs().map(|pair| pair.1));
    let centred = || pairs().map(|(x, y)| (x - mean_x, y - mean_y));
    let covariance = match pairs().nth(1) {
        Some(_) => average(centred().map(|(x, y)| x * y)),
        None => f64::NAN,
    };
    [
        gain,
        distance,
        cosine(pairs()),
        cosine(centred()),
        covariance,
    ]
}

/// It is 0 if one side is all zeros, and NaN if both are.
fn cosine(pairs: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (mut xy, mut xx, mut yy) = (0.0, 0.0, 0.0);
    for (x, y) in pairs {
        xy += x * y;
        xx += x * x;
        yy += y * y;
    }
    if (xx == 0.0) != (yy == 0.0) {
        return 0.0;
    }
    (xy / f64::sqrt(xx * yy)).clamp(-1.0, 1.0)
}
