//! The inner loop of the products with all operands in the L1 cache: the limit for everything else.

use lim_imatrix::kernels::{Arithmetic, Kernel, Tile, Workspace};

const DEPTH: usize = 256;
const COLUMNS: usize = 128;
/// Tiles per sample, which take about as long as one product.
const REPEATS: usize = 20_000;

pub fn multiply_adds(kernel: Kernel, arithmetic: Arithmetic) -> usize {
    REPEATS * kernel.tile_rows() * COLUMNS * DEPTH * arithmetic.values_per_word()
}

/// Makes the operands, and returns the loop to be timed.
pub fn prepare(kernel: Kernel, arithmetic: Arithmetic) -> impl FnMut() {
    let tile_rows = kernel.tile_rows();
    let strip_words = DEPTH * kernel.strip_width();
    // The first rows start with the activations, and the last is one strip of weights.
    let mut values = Workspace::default().matrix::<u32>(tile_rows + 1, strip_words);
    for row in 0..=tile_rows {
        // The bits vary, because a CPU's clock may depend on them.
        for (index, word) in (row * strip_words..).zip(values.row_mut(row)) {
            *word = (index as f32).sin().to_bits();
        }
    }
    let mut sums = vec![0; tile_rows * COLUMNS]; // (tile_rows, COLUMNS)
    move || {
        let rows: Vec<_> = (0..tile_rows)
            .map(|row| &values.row(row)[..DEPTH])
            .collect();
        for _ in 0..REPEATS {
            let tile = Tile {
                rows: &rows,
                panel: values.row(tile_rows),
                // All strips are the same one, which therefore stays in the cache.
                strip_len: 0,
                strips: COLUMNS / kernel.strip_width(),
                sums: &mut sums,
                sums_stride: COLUMNS,
                resume: false,
                upcoming: &[],
            };
            kernel.multiply(arithmetic, tile);
        }
    }
}
