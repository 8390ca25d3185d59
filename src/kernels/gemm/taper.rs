//! Cuts a panel's rows into the blocks that threads claim.
//!
//! Large blocks move the fewest bytes, and small ones leave no thread waiting long for the last. So
//! blocks shrink as the product nears its end, as in guided self-scheduling.

use std::ops::Range;

/// Where one panel stands in its product.
#[derive(Clone, Copy)]
pub struct Taper {
    pub threads: usize,
    /// This many panels are worked on at once.
    pub workers: usize,
    /// Each worker has about this many more to do.
    pub later_panels: usize,
}

impl Taper {
    /// Blocks are whole tiles, and have at most `most` items, which must be whole tiles too.
    pub fn blocks(self, items: usize, most: usize, tile_rows: usize) -> Vec<Range<usize>> {
        let least = if self.threads == 1 {
            most
        } else {
            most.min(8 * tile_rows)
        };
        let mut blocks = vec![];
        let mut start = 0;
        while start < items {
            let left = items - start;
            let left_for_each = self.workers * (self.later_panels * items + left) / self.threads;
            let wanted = (left_for_each * 2 / 3).clamp(least, most);
            let even = left.div_ceil(left.div_ceil(wanted));
            let end = items.min(start + even.next_multiple_of(tile_rows));
            blocks.push(start..end);
            start = end;
        }
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lens(threads: usize, workers: usize, later_panels: usize, items: usize) -> Vec<usize> {
        let taper = Taper {
            threads,
            workers,
            later_panels,
        };
        let blocks = taper.blocks(items, 384, 6);
        assert!(blocks.windows(2).all(|pair| pair[0].end == pair[1].start));
        blocks.iter().map(Range::len).collect()
    }

    #[test]
    fn only_the_last_panels_of_several_threads_get_small_blocks() {
        assert_eq!(lens(1, 1, 0, 1000), [336, 336, 328]);
        assert_eq!(lens(8, 8, 1, 1000), [336, 336, 328]);
        let last = lens(128, 16, 0, 8192);
        assert_eq!(last.iter().sum::<usize>(), 8192);
        assert!(last[0] > 360 && last[last.len() - 8] <= 48, "{last:?}");
    }
}
