//! Adds the Gram matrix of some vectors, the sum of their outer products, to a triangle.
//!
//! ```text
//! triangle[i, j] += sign · Σ vectors[t, i] · vectors[t, j]     over all t, for j ≥ i
//! ```
//!
//! The sum runs down the vectors, so each column is rounded with a step of its own.

use super::Triangle;
use crate::kernels::tile::{MAX_STRIP_WIDTH, MAX_TILE_ROWS, Upcoming, strip_lines};
use crate::kernels::workspace::Buffer;
use crate::kernels::{Arithmetic, Compute, Scratch, Tile, parallel, vectorized};

/// Columns that one task packs: whole strips for any kernel.
const PACKED_COLUMNS: usize = 2 * MAX_STRIP_WIDTH;
/// The most rows of the triangle that one task adds to.
const TASK_ROWS: usize = 192;
/// The most columns in one tile.
const PANEL_COLUMNS: usize = 256;

/// Adds the vectors in the arithmetic of `compute`, packing `depth` words of each column at a time.
/// After a stop, the sums are incomplete.
pub fn add_gram(compute: Compute, triangle: &mut Triangle, vectors: &[&[f32]], depth: usize) {
    let arithmetic = compute.arithmetic;
    for vectors in vectors.chunks(depth * arithmetic.values_per_word()) {
        PackedColumns::new(compute, arithmetic, vectors).add_to(&mut triangle.rows_mut(), 1.0);
    }
}

/// The most workspace bytes that [`add_gram`] takes.
pub fn gram_bytes(width: usize, depth: usize) -> usize {
    Buffer::<u32>::bytes(width.next_multiple_of(PACKED_COLUMNS) * strip_lines(depth))
}

/// The most scratch bytes that a thread takes in [`add_gram`].
pub fn gram_scratch_bytes(depth: usize) -> usize {
    (TASK_ROWS * depth + MAX_TILE_ROWS * PANEL_COLUMNS) * size_of::<u32>()
}

pub(super) struct PackedColumns<'a> {
    compute: Compute<'a>,
    arithmetic: Arithmetic,
    width: usize,
    /// Words in each column.
    depth: usize,
    words: Buffer<u32>, // (strips, depth, strip_width)
    steps: Vec<f32>,    // (width)
}

impl<'a> PackedColumns<'a> {
    pub fn new(compute: Compute<'a>, arithmetic: Arithmetic, vectors: &[&[f32]]) -> Self {
        let width = vectors[0].len();
        let depth = arithmetic.words(vectors.len());
        let padded_width = width.next_multiple_of(PACKED_COLUMNS);
        let mut words = compute.workspace.buffer(padded_width * strip_lines(depth));
        let tasks = words.chunks_mut(PACKED_COLUMNS * strip_lines(depth));
        let steps = parallel::map(tasks.enumerate(), |(task, strips)| {
            let steps = vectorized(
                #[inline(always)]
                || {
                    arithmetic.round_columns(
                        vectors.len(),
                        #[inline(always)]
                        |vector| padded_columns(vectors, vector, task * PACKED_COLUMNS),
                        #[inline(always)]
                        |line, words| compute.kernel.write_line(strips, depth, line, words),
                    )
                },
            );
            compute.kernel.offset_weights(arithmetic, strips);
            steps
        });
        Self {
            compute,
            arithmetic,
            width,
            depth,
            words,
            steps: steps.into_flattened(),
        }
    }

    /// `rows` are those of a triangle, with one for each of the first columns.
    pub fn add_to(&self, rows: &mut [&mut [f32]], sign: f32) {
        let tile_rows = self.compute.kernel.tile_rows();
        let even_rows = (rows.len() / (4 * parallel::threads())).clamp(tile_rows, TASK_ROWS);
        let task_rows = self.compute.kernel.rows_in_whole_tiles(even_rows);
        // The longest rows come first, so the last tasks are short.
        parallel::for_each(rows.chunks_mut(task_rows).enumerate(), |(task, rows)| {
            if !self.compute.is_stopped() {
                self.add_to_rows(task * task_rows, rows, sign);
            }
        });
    }

    fn add_to_rows(&self, first_row: usize, rows: &mut [&mut [f32]], sign: f32) {
        let kernel = self.compute.kernel;
        let tile_rows = kernel.tile_rows();
        let strip_width = kernel.strip_width();
        let strip_len = kernel.strip_len(self.depth);
        let unpacked = self.unpack(first_row, rows.len());
        let mut factors: Vec<_> = unpacked.chunks_exact(self.depth).collect();
        let excesses = Vec::from_iter(factors.iter().map(|words| self.excess(words)));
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
                    let start = first_column.max(index);
                    let sums = sums.get(start - first_column..columns).unwrap_or_default();
                    let (steps, step) = (&self.steps[start..], sign * self.steps[index]);
                    let (out, excess) = (&mut row[start - index..], excesses[index - first_row]);
                    vectorized(
                        #[inline(always)]
                        || {
                            self.arithmetic
                                .rescale(sums, excess, steps, step, out, |a, b| *a += b)
                        },
                    );
                }
            }
        }
    }

    /// Copies some columns out of their strips, since a tile reads one of its two factors in rows.
    fn unpack(&self, first: usize, count: usize) -> Scratch<u32> {
        let kernel = self.compute.kernel;
        let strip_width = kernel.strip_width();
        let mut unpacked = Scratch::with_len(count * self.depth); // (count, depth)
        for (column, out) in (first..).zip(unpacked.chunks_exact_mut(self.depth)) {
            let strip = &self.words[column / strip_width * kernel.strip_len(self.depth)..];
            let words = strip[column % strip_width..].iter().step_by(strip_width);
            for (out, word) in out.iter_mut().zip(words) {
                *out = *word;
            }
        }
        // Offsetting again takes the offset away.
        kernel.offset_weights(self.arithmetic, &mut unpacked);
        unpacked
    }

    /// What the strips' offset adds to each sum with these words.
    fn excess(&self, words: &[u32]) -> u32 {
        if self.arithmetic != Arithmetic::I8 {
            return 0;
        }
        let bytes: &[i8] = bytemuck::cast_slice(words);
        let total = bytes.iter().map(|&byte| i32::from(byte)).sum();
        self.compute.kernel.excess(total)
    }
}

/// One vector's columns from `first` on, with zeros past the last column and the last vector.
#[inline(always)]
fn padded_columns(vectors: &[&[f32]], vector: usize, first: usize) -> [f32; PACKED_COLUMNS] {
    let rest = vectors.get(vector).map_or(&[][..], |all| &all[first..]);
    if let Some(whole) = rest.first_chunk() {
        return *whole;
    }
    let mut padded = [0.0; PACKED_COLUMNS];
    padded[..rest.len()].copy_from_slice(rest);
    padded
}
