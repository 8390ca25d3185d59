//! Divides the chunks into those that choose the codes, and those that are held out to judge them.

use anyhow::{Result, ensure};

use crate::model::Sequences;

/// One in this many chunks is held out.
const HELD_OUT_PARTS: usize = 8;
/// More held-out tokens than this would judge no better, and cost time.
const MOST_HELD_OUT_TOKENS: usize = 4096;

pub struct ChunkSplit {
    /// These are positions among the chunks. Those of the held-out ones come last.
    pub order: Vec<usize>,
    pub held_out: Vec<Vec<u32>>,
    /// These are all chunks, in that order.
    pub sequences: Sequences,
    pub first_held_out_row: usize,
}

impl ChunkSplit {
    /// The held-out chunks are spread evenly over the text, so that they are of every kind that it has.
    pub fn new(chunks: &[Vec<u32>]) -> Result<Self> {
        // A shorter chunk has no token to score.
        let scorable: Vec<_> = (0..chunks.len())
            .filter(|&chunk| chunks[chunk].len() > 2)
            .collect();
        ensure!(
            scorable.len() >= 2,
            "refining needs at least two chunks of three tokens or more, because one is held out"
        );
        // Conversations may be far shorter than the chunk size.
        let tokens: usize = scorable.iter().map(|&chunk| chunks[chunk].len()).sum();
        let count = (scorable.len() / HELD_OUT_PARTS)
            .min(MOST_HELD_OUT_TOKENS * scorable.len() / tokens)
            .max(1);
        let held_out: Vec<_> = (0..count)
            .map(|index| scorable[(2 * index + 1) * scorable.len() / (2 * count)])
            .collect();
        let mut order: Vec<_> = (0..chunks.len())
            .filter(|chunk| !held_out.contains(chunk))
            .collect();
        let first_held_out_row = order.iter().map(|&chunk| chunks[chunk].len()).sum();
        order.extend(&held_out);
        Ok(Self {
            held_out: held_out
                .iter()
                .map(|&chunk| chunks[chunk].clone())
                .collect(),
            sequences: Sequences::new(order.iter().map(|&chunk| &chunks[chunk])),
            order,
            first_held_out_row,
        })
    }

    /// Whether a row of the stream helps to choose the codes.
    pub fn is_fitted(&self, row: u32) -> bool {
        (row as usize) < self.first_held_out_row
    }

    pub fn held_out_rows(&self) -> usize {
        self.sequences.rows() - self.first_held_out_row
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_chunk_does_not_leave_the_short_ones_with_too_few_held_out() {
        let mut chunks = vec![vec![0; 100]; 399];
        chunks.push(vec![0; 4096]);
        assert_eq!(ChunkSplit::new(&chunks).unwrap().held_out_rows(), 3700);
    }
}
