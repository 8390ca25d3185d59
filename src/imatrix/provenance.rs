//! Which chunks of which jobs an importance matrix holds, so that a merge can tell gaps and
//! overlaps.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const RANGES_IN_WARNING: usize = 6;

/// Both file formats store this as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub runs: Vec<RunRecord>,
    /// Digests of the merged files that did not say what they hold.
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
    /// A digest of each chunk of the share that the run got to, or `None` for one that it skipped
    /// as bad.
    pub digests: Vec<Option<u64>>,
}

impl RunRecord {
    fn reached(&self) -> Range<usize> {
        self.share.start..self.share.start + self.digests.len()
    }

    fn is_finished(&self) -> bool {
        self.digests.len() == self.share.len()
    }

    /// Yields each chunk's position and digest.
    fn chunks(&self) -> impl Iterator<Item = (usize, Option<u64>)> {
        self.reached().zip(self.digests.iter().copied())
    }

    fn is_consistent(&self) -> bool {
        let bounds = [
            self.job_chunks.start,
            self.share.start,
            self.share.end,
            self.job_chunks.end,
        ];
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
        let has_run = |run: &RunRecord| {
            let covers = |own: &RunRecord| own.digests.len() >= run.digests.len();
            self.runs
                .iter()
                .any(|own| own.job == run.job && own.share == run.share && covers(own))
        };
        !other.is_empty()
            && other.runs.iter().all(has_run)
            && other.files.iter().all(|file| self.files.contains(file))
    }

    /// Says which chunks are missing or counted twice. Each flaw is a phrase that follows "the
    /// imatrix".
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
    let start = runs
        .iter()
        .map(|run| run.job_chunks.start)
        .min()
        .unwrap_or(0);
    let end = runs.iter().map(|run| run.job_chunks.end).max().unwrap_or(0);
    let mut flaws = vec![];

    let unfinished = runs.iter().filter(|run| !run.is_finished());
    let unreached = unfinished.flat_map(|run| without(run.share.clone(), runs, RunRecord::reached));
    if let Some(chunks) = describe(unreached.collect()) {
        flaws.push(format!(
            "lacks {chunks} of {end}, because a run is unfinished; --resume finishes it"
        ));
    }
    if let Some(chunks) = describe(without(start..end, runs, |run| run.share.clone())) {
        flaws.push(format!(
            "lacks {chunks} of {end}, because a shard or another part is missing"
        ));
    }
    let skipped = runs
        .iter()
        .flat_map(|run| run.chunks())
        .filter(|(_, digest)| digest.is_none());
    let skipped = skipped.map(|(position, _)| position..position + 1);
    if let Some(chunks) = describe(skipped.collect()) {
        flaws.push(format!(
            "lacks {chunks} of {end}, skipped for NaN or infinity"
        ));
    }
    let is_rival = |one: &RunRecord, other: &RunRecord| {
        one.job_chunks == other.job_chunks && one.job != other.job
    };
    let is_shard_with_rival = |one: &&RunRecord| {
        one.share != one.job_chunks && runs.iter().any(|other| is_rival(one, other))
    };
    if runs.iter().any(is_shard_with_rival) {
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

/// Gives words such as "chunks 3, 7 to 9", counted from 1 as everywhere on the command line.
/// Returns `None` if the ranges hold no chunk.
fn describe(ranges: Vec<Range<usize>>) -> Option<String> {
    let ranges = joined(ranges);
    let noun = if ranges.first()?.len() == 1 && ranges.len() == 1 {
        "chunk"
    } else {
        "chunks"
    };
    let name = |range: &Range<usize>| match range.len() {
        1 => range.end.to_string(),
        _ => format!("{} to {}", range.start + 1, range.end),
    };
    let names: Vec<_> = ranges.iter().take(RANGES_IN_WARNING).map(name).collect();
    let more = if ranges.len() > RANGES_IN_WARNING {
        " and more"
    } else {
        ""
    };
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
