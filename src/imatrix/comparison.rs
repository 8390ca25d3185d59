//! How two importance matrices differ, whichever programs made them.
//!
//! ```text
//! error  = Σ |a − b| / Σ b
//! cosine = Σ a·b / √(Σ a² · Σ b²)      over an entry's means a in one file, and b in the other
//! ```

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::layout::{self, VIEW_SUFFIX};
use super::{Entry, Imatrix};
use crate::gguf::{is_routed_experts, kind_of};

#[derive(Default)]
pub struct Comparison {
    /// One per entry that both files have, the largest error first.
    pub differences: Vec<EntryDifference>,
    /// For each file, the names of the entries that the other lacks.
    pub only_in: [Vec<String>; 2],
    /// Names of the entries that differ in size, or have no expert that both files have seen.
    pub incomparable: Vec<String>,
    pub coverage: [ExpertCoverage; 2],
}

pub struct EntryDifference {
    pub name: String,
    pub error: f64,
    pub cosine: f64,
}

/// The differences of all entries of one kind.
pub struct KindDifference<'a> {
    pub kind: &'a str,
    pub entries: usize,
    pub median_error: f64,
    pub worst_error: f64,
    pub median_cosine: f64,
    pub least_cosine: f64,
}

/// Counts of the matrices of routed experts in one file.
#[derive(Default)]
pub struct ExpertCoverage {
    pub matrices: usize,
    /// Matrices that saw no token.
    pub unseen: usize,
    /// The least count above 0. Another program's `.dat` file does not have it.
    pub fewest_tokens: Option<u64>,
    /// Entries whose number of experts neither file gives.
    pub unknown_entries: usize,
}

impl Comparison {
    /// The second file is the reference.
    pub fn of(files: [Imatrix; 2]) -> Self {
        let files = files.map(with_plain_names);
        let mut comparison = Self::default();
        for side in 0..2 {
            for (name, entry) in &files[side].entries {
                if is_routed_experts(name) {
                    comparison.coverage[side].add(entry, expert_count(&files, name, entry));
                }
                if !files[1 - side].entries.contains_key(name) {
                    comparison.only_in[side].push(name.clone());
                } else if side == 0 {
                    match difference(&files, name) {
                        Some(difference) => comparison.differences.push(difference),
                        None => comparison.incomparable.push(name.clone()),
                    }
                }
            }
        }
        let differences = &mut comparison.differences;
        differences.sort_by(|a, b| b.error.total_cmp(&a.error));
        comparison
    }

    /// Summarises each kind of entry, and then all entries as the kind `all`.
    pub fn by_kind(&self) -> Vec<KindDifference<'_>> {
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for entry in &self.differences {
            kinds.entry(kind_of(&entry.name)).or_default().push(entry);
        }
        let all = (!kinds.is_empty()).then(|| ("all", self.differences.iter().collect()));
        let median = |all: &[f64]| (all[(all.len() - 1) / 2] + all[all.len() / 2]) / 2.0;
        let mut summaries = vec![];
        for (kind, entries) in kinds.into_iter().chain(all) {
            let errors: Vec<_> = entries.iter().map(|entry| entry.error).collect();
            let mut cosines: Vec<_> = entries.iter().map(|entry| entry.cosine).collect();
            cosines.sort_by(f64::total_cmp);
            summaries.push(KindDifference {
                kind,
                entries: entries.len(),
                median_error: median(&errors),
                worst_error: errors[0],
                median_cosine: median(&cosines),
                least_cosine: cosines[0],
            });
        }
        summaries
    }
}

impl ExpertCoverage {
    fn add(&mut self, entry: &Entry, experts: Option<usize>) {
        let Some(experts) = experts else {
            self.unknown_entries += 1;
            return;
        };
        let counts = &entry.split(experts).counts;
        self.matrices += experts;
        self.unseen += counts.iter().filter(|&&count| count == 0).count();
        if entry.counts.len() == experts {
            let seen = counts.iter().copied().filter(|&count| count > 0);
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

/// Another program's `.dat` has one count for all experts, so this also asks the other file and the
/// router.
fn expert_count(files: &[Imatrix; 2], name: &str, entry: &Entry) -> Option<usize> {
    let len = entry.sums.len();
    let same_name = files.iter().filter_map(|file| file.entries.get(name));
    for other in [entry].into_iter().chain(same_name) {
        if other.sums.len() == len && other.counts.len() > 1 {
            return Some(other.counts.len());
        }
    }
    files.iter().find_map(|it| it.experts_by_router(name, len))
}

/// Leaves out the experts that either file has not seen, whose values are made up.
fn difference(files: &[Imatrix; 2], name: &str) -> Option<EntryDifference> {
    let lens = files.iter().map(|file| file.entries[name].sums.len());
    let len = lens.min()?;
    let ours = with_len(&files[0], name, len)?;
    let theirs = with_len(&files[1], name, len)?;
    let blocks = expert_count(files, name, &ours).unwrap_or(1);
    if ![1, blocks].contains(&theirs.counts.len()) {
        return None;
    }
    let [ours, theirs] = [ours.split(blocks), theirs.split(blocks)];

    let mut means = vec![];
    for ((a, count_a), (b, count_b)) in ours.blocks().zip(theirs.blocks()) {
        if count_a > 0 && count_b > 0 {
            let pairs = a.iter().zip(b);
            means.extend(pairs.map(|(a, b)| (a / count_a as f64, b / count_b as f64)));
        }
    }
    if means.is_empty() {
        return None;
    }
    let sum = |term: fn(f64, f64) -> f64| means.iter().map(|&(a, b)| term(a, b)).sum::<f64>();
    let (distance, total) = (sum(|a, b| (a - b).abs()), sum(|_, b| b));
    let (product, energies) = (sum(|a, b| a * b), sum(|a, _| a * a) * sum(|_, b| b * b));
    // Entries that are all zeros would divide by zero.
    let is_same = distance == 0.0;
    let norms = energies.sqrt().max(f64::MIN_POSITIVE);
    Some(EntryDifference {
        name: name.to_owned(),
        error: if is_same { 0.0 } else { distance / total },
        cosine: if is_same { 1.0 } else { product / norms },
    })
}

/// Returns the entry in `len` values, with its heads pooled if the other file pools them.
fn with_len<'a>(file: &'a Imatrix, name: &str, len: usize) -> Option<Cow<'a, Entry>> {
    let entry = &file.entries[name];
    if entry.sums.len() == len {
        Some(Cow::Borrowed(entry))
    } else if layout::is_per_head(name) {
        file.with_heads_fitted(name, entry, len).map(Cow::Owned)
    } else {
        None
    }
}
