//! The choice of the best keys, and the masks that carry it to the attention.

use crate::kernels::Matrix;
use crate::model::spec::Blocks;

/// Mask bits per `f32`. The stream holds only floats, which are exact for integers of 24 bits.
const FLAGS: usize = 24;

/// The keys that the queries of a batch see.
#[derive(Clone, Copy)]
pub struct Mask<'a> {
    pub(super) matrix: &'a Matrix, // (wave rows, masks, len)
    /// The batch's first row in the wave.
    pub(super) first_row: usize,
    pub(super) len: usize,
    /// Scores per bit.
    pub(super) span: usize,
}

impl Mask<'_> {
    /// `index` is 0, unless each KV head has a mask of its own.
    pub fn hide(&self, row: usize, index: usize, scores: &mut [f32]) {
        let masks = self.matrix.row(self.first_row + row);
        hide_unmarked(&masks[index * self.len..][..self.len], self.span, scores);
    }
}

/// Counts the floats in one mask.
pub fn mask_len(context: usize) -> usize {
    context.div_ceil(FLAGS)
}

pub fn write_mask(marked: impl IntoIterator<Item = usize>, mask: &mut [f32]) {
    mask.fill(0.0);
    for index in marked {
        mask[index / FLAGS] += (1 << (index % FLAGS)) as f32;
    }
}

/// Sets each run of `span` scores to −∞, unless `mask` marks it.
pub fn hide_unmarked(mask: &[f32], span: usize, scores: &mut [f32]) {
    for (&flags, scores) in mask.iter().zip(scores.chunks_mut(FLAGS * span)) {
        for (bit, scores) in scores.chunks_mut(span).enumerate() {
            if flags as u32 & (1 << bit) == 0 {
                scores.fill(f32::NEG_INFINITY);
            }
        }
    }
}

pub fn best_blocks(scores: &[f32], blocks: Blocks, top_k: usize) -> Vec<usize> {
    let of_block = |scores: &[f32]| scores.iter().copied().fold(f32::MIN, f32::max);
    let mut by_block = Vec::from_iter(scores.chunks(blocks.len).map(of_block));
    let first_pinned = by_block.len().saturating_sub(blocks.pinned);
    by_block[first_pinned..].fill(f32::MAX);
    best(&by_block, top_k)
}

/// Selects the top k with a min-heap. ReLU makes ties at 0 common in a small indexer, and this heap breaks them as
/// llama.cpp does on Linux.
pub fn best(scores: &[f32], top_k: usize) -> Vec<usize> {
    let mut heap: Vec<_> = (0..top_k.min(scores.len())).collect();
    if scores.len() > top_k {
        for place in (0..top_k / 2).rev() {
            sift_down(&mut heap, place, scores);
        }
        for key in top_k..scores.len() {
            if scores[key] > scores[heap[0]] {
                heap[0] = key;
                sift_down(&mut heap, 0, scores);
            }
        }
    }
    heap
}

/// Restores the min-heap below `place`. Ties swap too, and of equal children the second rises.
fn sift_down(heap: &mut [usize], mut place: usize, scores: &[f32]) {
    loop {
        let mut child = 2 * place + 1;
        if child + 1 < heap.len() && scores[heap[child + 1]] <= scores[heap[child]] {
            child += 1;
        }
        if child >= heap.len() || scores[heap[child]] > scores[heap[place]] {
            return;
        }
        heap.swap(place, child);
        place = child;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_best_keys_stay_visible() {
        let scores: Vec<_> = (0..60).map(|key| (key * 37 % 60) as f32).collect();
        for top_k in [1, 2, 7, 24, 59, 60, 100] {
            let mut row = vec![f32::NAN; mask_len(64)];
            write_mask(best(&scores, top_k), &mut row);
            let mut visible = scores.clone();
            hide_unmarked(&row, 1, &mut visible);
            for (score, visible) in scores.iter().zip(visible) {
                assert_eq!(visible == *score, *score >= 60.0 - top_k as f32);
            }
        }
    }
}
