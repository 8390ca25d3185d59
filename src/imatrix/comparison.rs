//! How two importance matrices differ, whichever programs made them.
//!
//! ```text
//! error  = Σ |a − b| / Σ b
//! cosine = Σ a·b / √(Σ a² · Σ b²)      over an entry's means a in one file, and b in the other
//! ```

use std::borrow::Cow;

use super::entry::Entry;
use super::layout::{self, VIEW_SUFFIX};
use super::matrix::Imatrix;
use crate::gguf::split_name;

#[derive(Default)]
pub struct Comparison {
    pub differences: Vec<EntryDifference>,
    /// Each file has the names of the entries here that the other lacks.
    pub only_in: [Vec<String>; 2],
    /// Both have these entries, but in other sizes, or with no expert that both have seen.
    pub incomparable: Vec<String>,
    pub coverage: [ExpertCoverage; 2],
}

pub struct EntryDifference {
    pub name: String,
    pub error: f64,
    pub cosine: f64,
}

/// Counts the matrices of routed experts in one file.
#[derive(Clone, Copy, Default)]
pub struct ExpertCoverage {
    pub matrices: usize,
    pub unseen: usize,
    /// This is the fewest tokens of any that saw one. Another program's `.dat` file does not say.
    pub fewest_tokens: Option<u64>,
    /// These entries have experts, but neither file says how many.
    pub unknown_entries: usize,
}

impl Comparison {
    /// The second file is the reference.
    pub fn of(files: [Imatrix; 2]) -> Self {
        let files = files.map(with_plain_names);
        let mut comparison = Self::default();
        for side in 0..2 {
            for (name, entry) in &files[side].entries {
                if split_name(name).1.ends_with("_exps") {
                    comparison.coverage[side].add(entry, expert_count(&files, name, entry));
                }
                if !files[1 - side].entries.contains_key(name) {
                    comparison.only_in[side].push(name.clone());
                }
            }
        }
        for name in files[0].entries.keys() {
            if files[1].entries.contains_key(name) {
                match difference(&files, name) {
                    Some(difference) => comparison.differences.push(difference),
                    None => comparison.incomparable.push(name.clone()),
                }
            }
        }
        comparison
    }
}

impl ExpertCoverage {
    fn add(&mut self, entry: &Entry, experts: Option<usize>) {
        let Some(experts) = experts else {
            self.unknown_entries += 1;
            return;
        };
        self.matrices += experts;
        self.unseen += entry
            .split(experts)
            .counts
            .iter()
            .filter(|&&count| count == 0)
            .count();
        if entry.counts.len() == experts {
            let seen = entry.counts.iter().copied().filter(|&count| count > 0);
            self.fewest_tokens = seen.chain(self.fewest_tokens).min();
        }
    }
}

fn with_plain_names(mut imatrix: Imatrix) -> Imatrix {
    let entries = std::mem::take(&mut imatrix.entries).into_iter();
    let renamed =
        entries.map(|(name, entry)| (name.trim_end_matches(VIEW_SUFFIX).to_owned(), entry));
    imatrix.entries = renamed.collect();
    imatrix
}

/// A `.dat` file of another program has one count for all experts, so the other file or a router must tell.
fn expert_count(files: &[Imatrix; 2], name: &str, entry: &Entry) -> Option<usize> {
    let len = entry.sums.len();
    let namesakes = files.iter().filter_map(|file| file.entries.get(name));
    let mut alike = [entry]
        .into_iter()
        .chain(namesakes.filter(|other| other.sums.len() == len));
    let stated = alike
        .find(|other| other.counts.len() > 1)
        .map(|other| other.counts.len());
    stated.or_else(|| {
        files
            .iter()
            .find_map(|file| file.experts_by_router(name, len))
    })
}

/// Leaves out the experts that either file has not seen, whose values are made up.
fn difference(files: &[Imatrix; 2], name: &str) -> Option<EntryDifference> {
    let len = files
        .iter()
        .map(|file| file.entries[name].sums.len())
        .min()?;
    let [ours, theirs] = files.each_ref().map(|file| in_length(file, name, len));
    let [ours, theirs] = [ours?, theirs?];
    let blocks = expert_count(files, name, &ours).unwrap_or(1);
    if ![1, blocks].contains(&theirs.counts.len()) {
        return None;
    }
    let [ours, theirs] = [ours.split(blocks), theirs.split(blocks)];

    let [
        mut distance,
        mut total,
        mut product,
        mut our_energy,
        mut their_energy,
    ] = [0.0; 5];
    let pairs = ours.blocks().zip(theirs.blocks());
    let mut seen = pairs
        .filter(|((_, our_count), (_, their_count))| *our_count.min(their_count) > 0)
        .peekable();
    seen.peek()?;
    for ((our_sums, our_count), (their_sums, their_count)) in seen {
        for (a, b) in our_sums.iter().zip(their_sums) {
            let a = a / our_count as f64;
            let b = b / their_count as f64;
            distance += (a - b).abs();
            total += b;
            product += a * b;
            our_energy += a * a;
            their_energy += b * b;
        }
    }
    // Entries that are all zeros would divide by zero.
    let is_same = distance == 0.0;
    let norms = (our_energy * their_energy).sqrt().max(f64::MIN_POSITIVE);
    Some(EntryDifference {
        name: name.to_owned(),
        error: if is_same { 0.0 } else { distance / total },
        cosine: if is_same { 1.0 } else { product / norms },
    })
}

/// An entry with a block for each head is pooled, to compare it with one that has a single block.
fn in_length<'a>(file: &'a Imatrix, name: &str, len: usize) -> Option<Cow<'a, Entry>> {
    let entry = &file.entries[name];
    if entry.sums.len() == len {
        Some(Cow::Borrowed(entry))
    } else if layout::is_per_head(name) {
        file.with_heads_fitted(name, entry, len).map(Cow::Owned)
    } else {
        None
    }
}
