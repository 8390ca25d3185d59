//! The inner loop of the products with all operands in the L1 cache: the limit for everything else.

use lim_imatrix::kernels::{Arithmetic, Kernel, Matrix, Tile};

const DEPTH: usize = 256;
const STRIPS: usize = 8;
/// About as long as one product takes.
const REPEATS: usize = 20_000;

pub fn multiply_adds(arithmetic: Arithmetic) -> usize {
    let per_word = if arithmetic == Arithmetic::I16 { 2 } else { 1 };
    REPEATS * 6 * 16 * STRIPS * DEPTH * per_word
}

/// Makes the operands, and returns the loop to be timed.
pub fn prepare(kernel: Kernel, arithmetic: Arithmetic) -> impl FnMut() {
    let mut values = Matrix::new(7, 16 * DEPTH);
    for row in 0..7 {
        // Varied bits, because a CPU's clock may depend on them.
        (row * 16 * DEPTH..)
            .zip(values.row_mut(row))
            .for_each(|(index, value)| *value = (index as f32).sin());
    }
    let mut sums = vec![0; 6 * 16 * STRIPS];
    move || {
        let words = |row| bytemuck::cast_slice::<_, u32>(values.row(row));
        let rows = std::array::from_fn(|row| &words(row)[..DEPTH]);
        for _ in 0..REPEATS {
            let (panel, sums, sums_stride) = (words(6), &mut sums[..], 16 * STRIPS);
            let tile = Tile {
                rows,
                panel,
                strip_len: 0,
                strips: STRIPS,
                sums,
                sums_stride,
                resume: false,
                upcoming: rows,
            };
            kernel.multiply(arithmetic, tile);
        }
    }
}
