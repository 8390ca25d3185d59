//! Which chunks of which jobs an imatrix holds, so that a merge can find gaps and overlaps.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const RANGES_IN_WARNING: usize = 6;

/// Both file formats store this as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub runs: Vec<RunRecord>,
    /// Digests of the merged files that had no provenance.
    pub files: Vec<String>,
}

/// What one run has added. Chunks are counted from 0 at the start of the text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunRecord {
    /// A digest of the text's first chunk, which jobs on different parts of one text share.
    pub text: String,
    /// A digest of all chunks of the job.
    pub job: String,
    pub job_chunks: Range<usize>,
    /// The chunks that this run was to do: those of its shard, or all of the job's.
    pub share: Range<usize>,
    /// A digest of each chunk that the run reached, or `None` for one that it skipped as bad.
    pub digests: Vec<Option<u64>>,
}

impl RunRecord {
    fn reached(&self) -> Range<usize> {
        self.share.start..self.share.start + self.digests.len()
    }

    /// Yields each chunk's position and digest.
    fn chunks(&self) -> impl Iterator<Item = (usize, Option<u64>)> {
        self.reached().zip(self.digests.iter().copied())
    }

    fn is_consistent(&self) -> bool {
        let (job, share) = (&self.job_chunks, &self.share);
        let bounds = [job.start, share.start, share.end, job.end];
        bounds.is_sorted() && self.digests.len() <= self.share.len()
    }
}

impl Provenance {
    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string(self)?)
    }

    pub fn from_json(json: &str) -> Result<Self> {
        const DAMAGED: &str = "its record of chunks is damaged";
        let provenance: Self = serde_json::from_str(json).context(DAMAGED)?;
        ensure!(
            provenance.runs.iter().all(RunRecord::is_consistent),
            DAMAGED
        );
        Ok(provenance)
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.files.is_empty()
    }

    pub fn extend(&mut self, other: &Self) {
        self.runs.extend(other.runs.iter().cloned());
        self.files.extend(other.files.iter().cloned());
    }

    /// Tells whether everything in `other` has been added to this already.
    pub fn contains(&self, other: &Self) -> bool {
        let covers = |own: &RunRecord, run: &RunRecord| {
            own.job == run.job && own.share == run.share && own.digests.len() >= run.digests.len()
        };
        let has_run = |run| self.runs.iter().any(|own| covers(own, run));
        !other.is_empty()
            && other.runs.iter().all(has_run)
            && other.files.iter().all(|file| self.files.contains(file))
    }

    /// Lists missing and repeated chunks, each as a phrase that follows "the imatrix".
    pub fn flaws(&self) -> Vec<String> {
        let mut by_text = BTreeMap::<_, Vec<_>>::new();
        for run in &self.runs {
            by_text.entry(&run.text).or_default().push(run);
        }
        let mut flaws: Vec<_> = by_text.values().flat_map(|runs| gaps(runs)).collect();
        flaws.extend(self.overlap());
        if self.files.iter().collect::<HashSet<_>>().len() < self.files.len() {
            flaws.push(
                "holds the same file twice, so its chunks overlap and are counted twice".into(),
            );
        }
        flaws
    }

    /// Chunks are compared by content, which also finds an overlap between different jobs. A text
    /// may repeat itself, so equal chunks of one job count only if they are at the same position.
    fn overlap(&self) -> Option<String> {
        let mut first_seen = BTreeMap::new();
        let mut positions = HashSet::new();
        let mut repeated = vec![];
        for run in &self.runs {
            for (position, digest) in run.chunks() {
                let Some(digest) = digest else { continue };
                let first_job = *first_seen.entry(digest).or_insert(&run.job);
                if !positions.insert((&run.job, position)) || *first_job != run.job {
                    repeated.push(position..position + 1);
                }
            }
        }
        let chunks = describe(repeated)?;
        Some(format!("counts {chunks} twice, because its parts overlap"))
    }
}

/// Finds the flaws in the coverage of one text.
fn gaps(runs: &[&RunRecord]) -> Vec<String> {
    let jobs = || runs.iter().map(|run| &run.job_chunks);
    let start = jobs().map(|chunks| chunks.start).min().unwrap_or(0);
    let end = jobs().map(|chunks| chunks.end).max().unwrap_or(0);
    let mut unreached = vec![];
    let mut skipped = vec![];
    for run in runs {
        if run.reached() != run.share {
            unreached.extend(without(run.share.clone(), runs, RunRecord::reached));
        }
        let bad = run.chunks().filter(|(_, digest)| digest.is_none());
        skipped.extend(bad.map(|(position, _)| position..position + 1));
    }
    let unassigned = without(start..end, runs, |run| run.share.clone());

    let mut flaws = vec![];
    let mut lack = |ranges, cause| {
        flaws.extend(describe(ranges).map(|chunks| format!("lacks {chunks} of {end}, {cause}")));
    };
    lack(
        unreached,
        "because a run is unfinished; --resume finishes it",
    );
    lack(unassigned, "because a shard or another part is missing");
    lack(skipped, "skipped for NaN or infinity");

    let is_shard_of_another_job = |one: &RunRecord, other: &RunRecord| {
        one.share != one.job_chunks && one.job_chunks == other.job_chunks && one.job != other.job
    };
    if runs
        .iter()
        .any(|one| runs.iter().any(|other| is_shard_of_another_job(one, other)))
    {
        flaws.push("holds shards of different jobs, whose texts only begin alike".into());
    }
    flaws
}

/// Returns what is left of `wanted` when the `part` of each run is taken away.
fn without(
    wanted: Range<usize>,
    runs: &[&RunRecord],
    part: fn(&RunRecord) -> Range<usize>,
) -> Vec<Range<usize>> {
    let mut left = vec![];
    let mut next = wanted.start;
    for taken in joined(runs.iter().map(|run| part(run)).collect()) {
        left.push(next..taken.start.min(wanted.end));
        next = next.max(taken.end);
    }
    left.push(next..wanted.end);
    left
}

/// Sorts the ranges, drops the empty ones, and joins those that touch.
fn joined(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    let mut joined: Vec<Range<usize>> = vec![];
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => joined.push(range),
        }
    }
    joined
}

/// Gives words such as "chunks 3, 7 to 9", counted from 1, or `None` if the ranges are empty.
fn describe(ranges: Vec<Range<usize>>) -> Option<String> {
    let ranges = joined(ranges);
    let noun = match &ranges[..] {
        [] => return None,
        [only] if only.len() == 1 => "chunk",
        _ => "chunks",
    };
    let name = |range: &Range<usize>| match range.len() {
        1 => range.end.to_string(),
        _ => format!("{} to {}", range.start + 1, range.end),
    };
    let names: Vec<_> = ranges.iter().take(RANGES_IN_WARNING).map(name).collect();
    let is_cut = names.len() < ranges.len();
    let more = if is_cut { " and more" } else { "" };
    Some(format!("{noun} {}{more}", names.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a run that reached `done` chunks, in a text whose chunks all differ.
    fn run(job_chunks: Range<usize>, share: Range<usize>, done: usize) -> RunRecord {
        let digests = share
            .clone()
            .take(done)
            .map(|position| Some(position as u64))
            .collect();
        RunRecord {
            text: "text".into(),
            job: format!("{job_chunks:?}"),
            job_chunks,
            share,
            digests,
        }
    }

    fn flaws<const N: usize>(runs: [RunRecord; N]) -> String {
        Provenance {
            runs: runs.into(),
            files: vec![],
        }
        .flaws()
        .join("; ")
    }

    #[test]
    fn any_way_to_cover_a_text_once_has_no_flaw() {
        assert_eq!(
            flaws([run(0..9, 6..9, 3), run(0..9, 0..3, 3), run(0..9, 3..6, 3)]),
            ""
        );
        assert_eq!(flaws([run(2..5, 2..5, 3), run(5..9, 5..9, 4)]), "");
        assert_eq!(flaws([run(0..9, 0..9, 4), run(4..9, 4..9, 5)]), "");
        let repetitive = |share| RunRecord {
            digests: vec![Some(7); 2],
            ..run(0..4, share, 2)
        };
        assert_eq!(flaws([repetitive(0..2), repetitive(2..4)]), "");
    }

    #[test]
    fn each_flaw_names_its_chunks_and_cause() {
        assert_eq!(
            flaws([run(0..9, 3..6, 2)]),
            "lacks chunk 6 of 9, because a run is unfinished; --resume finishes it; \
             lacks chunks 1 to 3, 7 to 9 of 9, because a shard or another part is missing"
        );
        assert!(
            flaws([run(0..3, 0..3, 3), run(5..9, 5..9, 4)]).starts_with("lacks chunks 4 to 5 of 9")
        );
        assert!(
            flaws([run(0..5, 0..5, 5), run(3..9, 3..9, 6)])
                .starts_with("counts chunks 4 to 5 twice")
        );
        assert!(
            flaws([run(0..2, 0..2, 2), run(0..2, 0..2, 2)])
                .starts_with("counts chunks 1 to 2 twice")
        );
        let edited = RunRecord {
            job: "edited".into(),
            ..run(0..4, 2..4, 2)
        };
        assert!(flaws([run(0..4, 0..2, 2), edited]).contains("different jobs"));
    }
}
