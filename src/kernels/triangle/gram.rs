//! Adds the outer products of some vectors to a triangle.
//!
//! ```text
//! triangle[i, j] += sign · Σ vectors[t, i] · vectors[t, j]     over all t, for j ≥ i
//! ```
//!
//! The sum runs down the vectors, so in 16-bit arithmetic each column has a step, and not each vector.

use super::storage::Triangle;
use crate::kernels::compute::Compute;
use crate::kernels::gemm::round::{inverse_step, step_for};
use crate::kernels::math::{self, ROUNDER};
use crate::kernels::parallel;
use crate::kernels::pool::{self, Buffer};
use crate::kernels::scratch::Scratch;
use crate::kernels::simd::vectorized;
use crate::kernels::tile::kernel::{
    Arithmetic, Kernel, MAX_STRIP_WIDTH, MAX_TILE_ROWS, Tile, Upcoming, strip_lines,
};

/// A task packs this many columns, which are whole strips.
const PACKED_COLUMNS: usize = 2 * MAX_STRIP_WIDTH;
/// A task adds to at most this many rows.
const TASK_ROWS: usize = 192;
/// A tile runs past at most this many columns at once.
const PANEL_COLUMNS: usize = 256;

/// Adds up to a few thousand vectors, in 16-bit arithmetic. After a stop, the sums are incomplete.
pub fn add_gram(compute: Compute, triangle: &mut Triangle, vectors: &[&[f32]]) {
    let columns = PackedColumns::new(compute, Arithmetic::I16, vectors);
    columns.add_to(compute, &mut triangle.rows_mut(), 1.0);
}

/// The most that [`add_gram`] takes from the workspace.
pub fn gram_bytes(width: usize, vectors: usize) -> usize {
    PackedColumns::bytes(width, Arithmetic::I16.words(vectors))
}

/// The most scratch memory that a thread takes in [`add_gram`].
pub fn gram_scratch_bytes(vectors: usize) -> usize {
    (TASK_ROWS * Arithmetic::I16.words(vectors) + MAX_TILE_ROWS * PANEL_COLUMNS) * size_of::<u32>()
}

pub(super) struct PackedColumns {
    kernel: Kernel,
    arithmetic: Arithmetic,
    width: usize,
    /// Each column has this many words.
    depth: usize,
    words: Buffer<u32>, // (strips, depth, strip_width)
    steps: Vec<f32>,
}

impl PackedColumns {
    pub fn new(compute: Compute, arithmetic: Arithmetic, vectors: &[&[f32]]) -> Self {
        let kernel = compute.kernel;
        let width = vectors[0].len();
        let depth = arithmetic.words(vectors.len());
        let padded_width = width.next_multiple_of(PACKED_COLUMNS);
        let mut words = compute.workspace.buffer(padded_width * strip_lines(depth));
        let mut steps = vec![1.0; padded_width];
        let parts = words.chunks_mut(PACKED_COLUMNS * strip_lines(depth));
        let tasks = parts.zip(steps.as_chunks_mut().0).enumerate();
        parallel::for_each(tasks, |(task, (words, steps))| {
            let mut part = ColumnPart {
                vectors,
                first: task * PACKED_COLUMNS,
                kernel,
                depth,
                words,
            };
            vectorized(
                #[inline(always)]
                || match arithmetic {
                    Arithmetic::I16 => *steps = part.pack_rounded(),
                    Arithmetic::F32 => part.pack_exact(),
                },
            );
        });
        Self {
            kernel,
            arithmetic,
            width,
            depth,
            words,
            steps,
        }
    }

    pub fn bytes(width: usize, depth: usize) -> usize {
        let words = width.next_multiple_of(PACKED_COLUMNS) * strip_lines(depth);
        pool::buffer_bound(words * size_of::<u32>())
    }

    /// `rows` are those of a triangle, with one for each column.
    pub fn add_to(&self, compute: Compute, rows: &mut [&mut [f32]], sign: f32) {
        let tile_rows = self.kernel.tile_rows();
        let even_rows = (rows.len() / (4 * parallel::threads())).clamp(tile_rows, TASK_ROWS);
        let task_rows = self.kernel.rows_in_whole_tiles(even_rows);
        // The longest rows come first, so the last tasks are short.
        parallel::for_each(rows.chunks_mut(task_rows).enumerate(), |(task, rows)| {
            if !compute.is_stopped() {
                self.add_to_rows(task * task_rows, rows, sign);
            }
        });
    }

    fn add_to_rows(&self, first_row: usize, rows: &mut [&mut [f32]], sign: f32) {
        let kernel = self.kernel;
        let tile_rows = kernel.tile_rows();
        let strip_width = kernel.strip_width();
        let strip_len = kernel.strip_len(self.depth);
        let unpacked = self.unpack(first_row, rows.len());
        let mut factors: Vec<_> = unpacked.chunks_exact(self.depth).collect();
        // A short tile repeats its last row, and the extra sums are never read.
        factors.resize(
            rows.len().next_multiple_of(tile_rows),
            factors[rows.len() - 1],
        );

        let cached_columns = (kernel.cached_words() / self.depth).min(PANEL_COLUMNS);
        let panel_strips = (cached_columns / strip_width).max(1);
        let all_strips = self.width.div_ceil(strip_width);
        let mut sums = Scratch::<u32>::with_len(tile_rows * PANEL_COLUMNS);
        let mut upcoming = vec![];
        for panel in (first_row / strip_width..all_strips).step_by(panel_strips) {
            let end = all_strips.min(panel + panel_strips);
            let tiles = rows.chunks_mut(tile_rows).zip(factors.chunks(tile_rows));
            for (top, (rows, factors)) in (first_row..).step_by(tile_rows).zip(tiles) {
                // Strips to the left of the diagonal are not needed.
                let start = panel.max(top / strip_width);
                if start >= end {
                    break;
                }
                let first_column = start * strip_width;
                upcoming.clear();
                for (index, row) in (top..).zip(&*rows) {
                    let rest = row.get(first_column.saturating_sub(index)..);
                    let run = Upcoming::of(bytemuck::cast_slice(rest.unwrap_or_default()));
                    upcoming.push(Upcoming {
                        words: run.words.min(PANEL_COLUMNS),
                        ..run
                    });
                }
                let tile = Tile {
                    rows: factors,
                    panel: &self.words[start * strip_len..],
                    strip_len,
                    strips: end - start,
                    sums: &mut sums,
                    sums_stride: PANEL_COLUMNS,
                    resume: false,
                    upcoming: &upcoming,
                };
                kernel.multiply(self.arithmetic, tile);
                let columns = (end - start) * strip_width;
                for ((index, row), sums) in (top..).zip(rows).zip(sums.chunks(PANEL_COLUMNS)) {
                    self.add_sums(index, row, first_column, &sums[..columns], sign);
                }
            }
        }
    }

    /// Copies some columns out of their strips, since a tile reads one of its two factors in rows.
    fn unpack(&self, first: usize, count: usize) -> Scratch<u32> {
        let strip_width = self.kernel.strip_width();
        let mut unpacked = Scratch::with_len(count * self.depth); // (count, depth)
        for (column, out) in (first..).zip(unpacked.chunks_exact_mut(self.depth)) {
            let strip = &self.words[column / strip_width * self.kernel.strip_len(self.depth)..];
            let words = strip[column % strip_width..].iter().step_by(strip_width);
            for (out, word) in out.iter_mut().zip(words) {
                *out = *word;
            }
        }
        unpacked
    }

    /// Adds the sums from `first_column` on to the row at `index`, as far as they lie in it.
    fn add_sums(
        &self,
        index: usize,
        row: &mut [f32],
        first_column: usize,
        sums: &[u32],
        sign: f32,
    ) {
        let start = first_column.max(index);
        let sums = sums.get(start - first_column..).unwrap_or_default();
        let terms = row[start - index..]
            .iter_mut()
            .zip(sums)
            .zip(&self.steps[start..]);
        let factor = sign * self.steps[index];
        vectorized(
            #[inline(always)]
            || match self.arithmetic {
                Arithmetic::I16 => {
                    for ((total, &sum), step) in terms {
                        *total += sum as i32 as f32 * step * factor;
                    }
                }
                Arithmetic::F32 => {
                    for ((total, &sum), _) in terms {
                        *total += f32::from_bits(sum) * factor;
                    }
                }
            },
        );
    }
}

/// The columns that one task packs.
struct ColumnPart<'a> {
    vectors: &'a [&'a [f32]],
    first: usize,
    kernel: Kernel,
    depth: usize,
    words: &'a mut [u32],
}

impl ColumnPart<'_> {
    /// Returns each column's step.
    #[inline(always)]
    fn pack_rounded(&mut self) -> [f32; PACKED_COLUMNS] {
        let count = self.vectors.len();
        let mut energies = [0.0; PACKED_COLUMNS];
        let mut peaks = [0.0; PACKED_COLUMNS];
        for vector in 0..count {
            let values = self.values(vector);
            math::add_squares(&mut energies, &values);
            for (peak, value) in peaks.iter_mut().zip(values) {
                *peak = math::larger(*peak, value.abs());
            }
        }
        let steps = std::array::from_fn(|column| step_for(energies[column], peaks[column], count));
        let factors: [f32; PACKED_COLUMNS] =
            std::array::from_fn(|column| inverse_step(steps[column], peaks[column]));
        for line in 0..count.div_ceil(2) {
            let low = self.values(2 * line);
            let high = self.values(2 * line + 1);
            let mut words = [0; PACKED_COLUMNS];
            for (column, word) in words.iter_mut().enumerate() {
                let rounded = |value: f32| (value * factors[column] + ROUNDER).to_bits() & 0xffff;
                *word = rounded(low[column]) | (rounded(high[column]) << 16);
            }
            self.write_line(line, &words);
        }
        steps
    }

    #[inline(always)]
    fn pack_exact(&mut self) {
        for line in 0..self.vectors.len() {
            self.write_line(line, bytemuck::cast_slice(&self.values(line)));
        }
    }

    /// All that lies beyond the last vector or the last column is zero.
    #[inline(always)]
    fn values(&self, vector: usize) -> [f32; PACKED_COLUMNS] {
        let rest = self
            .vectors
            .get(vector)
            .map_or(&[][..], |all| &all[self.first..]);
        if let Some(whole) = rest.first_chunk() {
            return *whole;
        }
        let mut padded = [0.0; PACKED_COLUMNS];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    }

    #[inline(always)]
    fn write_line(&mut self, line: usize, words: &[u32]) {
        self.kernel.write_line(self.words, self.depth, line, words);
    }
}
