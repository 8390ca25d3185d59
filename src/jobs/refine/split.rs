//! Divides the chunks into those that choose the codes, and two held-out sets.
//!
//! The tuning chunks choose the dampings and the rows that keep their new codes. The check's chunks choose nothing,
//! so the divergence on them is a fair estimate.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::model::Sequences;
use crate::text::{Candidate, Corpus};

/// One in this many chunks is held out for tuning, and half as many again for the check.
const TUNING_PARTS: usize = 8;
/// More tokens than this in either set would judge no better, and cost time.
const MOST_HELD_OUT_TOKENS: usize = 4096;

pub struct ChunkSplit {
    /// The positions among the chunks of those in the wave, with the tuning ones last.
    pub order: Vec<usize>,
    /// The wave's chunks, in that order.
    pub sequences: Sequences,
    pub first_held_out_row: usize,
    pub tuning: Vec<Vec<u32>>,
    pub check: Vec<Vec<u32>>,
}

impl ChunkSplit {
    /// Both held-out sets are spread over every text and data set. The `skipped` chunks are in no part, and
    /// the check's are drawn here unless they are given.
    pub fn new(
        corpus: &Corpus,
        skipped: &BTreeSet<usize>,
        check: Option<&[usize]>,
    ) -> Result<Self> {
        let mut free = scorable(corpus);
        free.retain(|candidate| !skipped.contains(&candidate.chunk));
        let least = least_held_out(corpus, &free)?;
        // With a given check, as in `quantize`, there are no dampings to choose.
        let tuning_parts = if check.is_some() {
            2 * TUNING_PARTS
        } else {
            TUNING_PARTS
        };
        let [for_check, for_tuning] =
            [2 * TUNING_PARTS, tuning_parts].map(|parts| share(&free, parts).max(least));
        let mut check = check.map_or_else(|| draw(corpus, &free, for_check), <[usize]>::to_vec);
        check.retain(|chunk| !skipped.contains(chunk));
        free.retain(|candidate| !check.contains(&candidate.chunk));
        ensure!(
            !check.is_empty() && free.len() > for_tuning,
            "too many chunks gave NaN or infinity to hold any out"
        );
        let tuning = draw(corpus, &free, for_tuning);
        Ok(Self::holding_out(corpus, &tuning, &check, skipped))
    }

    /// Draws the chunks that judge the files of `quantize`: a tenth of each text and data set.
    pub fn tenth(corpus: &Corpus) -> Result<Vec<usize>> {
        let free = scorable(corpus);
        let least = least_held_out(corpus, &free)?;
        Ok(draw(corpus, &free, free.len().div_ceil(10).max(least)))
    }

    /// Gives the division that a checkpoint of version 2 has in its stream. Its one held-out set serves as both.
    pub fn of_version_2(corpus: &Corpus) -> Self {
        let free = scorable(corpus);
        let count = share(&free, TUNING_PARTS).max(1);
        let held_out: Vec<_> = (0..count)
            .filter_map(|index| Some(free.get((2 * index + 1) * free.len() / (2 * count))?.chunk))
            .collect();
        Self::holding_out(corpus, &held_out, &held_out, &BTreeSet::new())
    }

    fn holding_out(
        corpus: &Corpus,
        tuning: &[usize],
        check: &[usize],
        skipped: &BTreeSet<usize>,
    ) -> Self {
        let chunks = &corpus.chunks;
        let copies = |positions: &[usize]| positions.iter().map(|&at| chunks[at].clone()).collect();
        let mut order: Vec<_> = (0..chunks.len())
            .filter(|chunk| {
                !tuning.contains(chunk) && !check.contains(chunk) && !skipped.contains(chunk)
            })
            .collect();
        let first_held_out_row = order.iter().map(|&chunk| chunks[chunk].len()).sum();
        order.extend(tuning);
        Self {
            sequences: Sequences::new(order.iter().map(|&chunk| &chunks[chunk])),
            order,
            first_held_out_row,
            tuning: copies(tuning),
            check: copies(check),
        }
    }

    /// Whether a row of the stream helps to choose the codes.
    pub fn is_fitted(&self, row: u32) -> bool {
        (row as usize) < self.first_held_out_row
    }

    /// Counts the rows of the tuning chunks.
    pub fn held_out_rows(&self) -> usize {
        self.sequences.rows() - self.first_held_out_row
    }
}

/// One chunk for each data set, as far as there are enough.
fn least_held_out(corpus: &Corpus, free: &[Candidate]) -> Result<usize> {
    ensure!(
        free.len() >= 3,
        "rounding with error feedback needs at least three chunks of three tokens or more, because two are held out"
    );
    let datasets = if corpus.is_mixed {
        corpus.portions.len()
    } else {
        1
    };
    Ok(datasets.min(free.len() / 3))
}

/// A chunk of fewer than three tokens has none to score.
fn scorable(corpus: &Corpus) -> Vec<Candidate> {
    let lens = corpus.chunks.iter().map(Vec::len).enumerate();
    lens.filter(|&(_, tokens)| tokens > 2)
        .map(|(chunk, tokens)| Candidate { chunk, tokens })
        .collect()
}

/// Counts one in so many `parts` of the chunks, within the limit. Conversations may be far shorter than a chunk.
fn share(chunks: &[Candidate], parts: usize) -> usize {
    let tokens: usize = chunks.iter().map(|chunk| chunk.tokens).sum();
    (chunks.len() / parts).min(MOST_HELD_OUT_TOKENS * chunks.len() / tokens.max(1))
}

/// Gives the positions of `count` of the `free` chunks. A data set keeps its last one for choosing codes, if the
/// others have enough.
fn draw(corpus: &Corpus, free: &[Candidate], count: usize) -> Vec<usize> {
    let mut spare = free.to_vec();
    for portion in corpus.portions.iter().filter(|_| corpus.is_mixed) {
        let is_own = |candidate: &Candidate| portion.chunks.binary_search(&candidate.chunk).is_ok();
        if spare.len() > count && spare.iter().filter(|it| is_own(it)).count() == 1 {
            spare.retain(|candidate| !is_own(candidate));
        }
    }
    let drawn = corpus.sample(&spare, count).into_iter();
    drawn.map(|index| spare[index].chunk).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_chunk_does_not_leave_the_short_ones_with_too_few_held_out() {
        let lens = [100; 399].into_iter().chain([4096]).enumerate();
        let chunks: Vec<_> = lens
            .map(|(chunk, tokens)| Candidate { chunk, tokens })
            .collect();
        assert_eq!(share(&chunks, TUNING_PARTS), 37);
    }
}
