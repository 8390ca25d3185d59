//! Draws a small sample that stands for all of a corpus.

use super::corpus::Corpus;

/// A chunk, or a part of one, that may be drawn.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// The position of its chunk in the corpus.
    pub chunk: usize,
    pub tokens: usize,
}

/// The candidates of one text or data set.
#[derive(Clone, Default)]
struct Stratum {
    /// Positions among all candidates.
    members: Vec<usize>,
    tokens: usize,
    draws: usize,
}

impl Corpus {
    /// Draws up to `count` candidates, and gives their positions in rising order.
    ///
    /// Every text or data set is drawn from once, the largest first, and then in proportion to its
    /// tokens. Its draws are spread evenly over it. One even spread over all chunks would not do: data
    /// sets take turns, so every second or fourth chunk is of the same one.
    pub fn sample(&self, candidates: &[Candidate], count: usize) -> Vec<usize> {
        let mut portion_of = vec![0; self.chunks.len()];
        for (index, portion) in self.portions.iter().enumerate() {
            for &chunk in &portion.chunks {
                portion_of[chunk] = index;
            }
        }
        let mut strata = vec![Stratum::default(); self.portions.len().max(1)];
        for (index, candidate) in candidates.iter().enumerate() {
            let stratum = &mut strata[portion_of[candidate.chunk]];
            stratum.members.push(index);
            stratum.tokens += candidate.tokens;
        }

        for _ in 0..count {
            let open = strata.iter_mut().filter(|it| it.draws < it.members.len());
            // This is Sainte-Laguë's rule for seats, after one seat for each.
            let next = open.max_by_key(|it| (it.draws == 0, it.tokens / (2 * it.draws + 1)));
            let Some(stratum) = next else { break };
            stratum.draws += 1;
        }
        let mut drawn = vec![];
        for Stratum { members, draws, .. } in strata {
            let middle_of_share = |draw| members[(2 * draw + 1) * members.len() / (2 * draws)];
            drawn.extend((0..draws).map(middle_of_share));
        }
        drawn.sort_unstable();
        drawn
    }
}
