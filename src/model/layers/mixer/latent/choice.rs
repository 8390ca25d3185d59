//! The keys that a query has chosen: how the best are found, and how a row of the stream keeps them.

/// One `f32` holds this many flags as a whole number, which it does exactly.
const FLAGS: usize = 24;

/// Counts the values that hold one query's choice.
pub fn row_len(context: usize) -> usize {
    context.div_ceil(FLAGS)
}

/// Marks the `kept` keys with the highest scores, or all if there are no more.
pub fn write_best(scores: &[f32], kept: usize, row: &mut [f32]) {
    row.fill(0.0);
    for key in best(scores, kept) {
        row[key / FLAGS] += (1 << (key % FLAGS)) as f32;
    }
}

/// Sets the scores of the keys that `row` does not mark to −∞.
pub fn hide_others(row: &[f32], scores: &mut [f32]) {
    for (&flags, scores) in row.iter().zip(scores.chunks_mut(FLAGS)) {
        for (bit, score) in scores.iter_mut().enumerate() {
            if flags as u32 & (1 << bit) == 0 {
                *score = f32::NEG_INFINITY;
            }
        }
    }
}

/// A ReLU makes scores of exactly 0 common in a small indexer. Keeping the best in a heap, whose root is the
/// worst of them, breaks those ties as llama.cpp does on Linux.
fn best(scores: &[f32], kept: usize) -> Vec<usize> {
    let mut heap: Vec<_> = (0..kept.min(scores.len())).collect();
    if scores.len() > kept {
        for place in (0..kept / 2).rev() {
            settle(&mut heap, place, scores);
        }
        for key in kept..scores.len() {
            if scores[key] > scores[heap[0]] {
                heap[0] = key;
                settle(&mut heap, 0, scores);
            }
        }
    }
    heap
}

/// Moves the key at `place` down until no child is as low as it is. Of equal children, the second rises.
fn settle(heap: &mut [usize], mut place: usize, scores: &[f32]) {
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
        for kept in [1, 2, 7, 24, 59, 60, 100] {
            let mut row = vec![f32::NAN; row_len(64)];
            write_best(&scores, kept, &mut row);
            let mut visible = scores.clone();
            hide_others(&row, &mut visible);
            for (score, visible) in scores.iter().zip(visible) {
                assert_eq!(visible == *score, *score >= 60.0 - kept as f32);
            }
        }
    }
}
