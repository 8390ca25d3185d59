//! The driver of all weight products: cache blocking and threads, after Goto and van de Geijn's layering.
//!
//! A task packs one block of weight rows and runs all of its activation rows past it, so each weight is
//! decoded once. Idle threads steal row blocks from busy ones.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rayon::prelude::*;

use super::buffer::Buffer;
use super::math::{self, Activation};
use super::pack::strip_len;
use super::panel::{NotFinite, PANEL_COLUMNS, Panel};
use super::shared::{SharedRows, ascending};
use super::strassen::{self, Group, Pairs};
use super::tile::{STRIP, TILE_ROWS};
use super::{Arithmetic, Kernel, Matrix, Operand, RowSource, Scratch, Tile, vectorized};

/// With [`DEPTH_BLOCK`], 256 KiB of weights, which stay in the L2 cache.
const PLAIN_COLUMNS: usize = 8 * STRIP;
const DEPTH_BLOCK: usize = 512;
const ROW_BLOCK: usize = 32 * TILE_ROWS;
/// Fewer rows do not repay the sums of the weights.
const STRASSEN_ROWS: usize = 512;
/// Fewer columns do not repay the sums of the rows.
const STRASSEN_COLUMNS: usize = 512;

/// Sends one row of the operand to one row of the result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub input: u32,
    pub output: u32,
    /// The factor on the result under [`Finish::Add`].
    pub weight: f32,
}

/// Weights whose product is multiplied by `scale` and then gets `bias`.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub weights: &'a dyn RowSource,
    pub scale: f32,
    pub bias: Option<&'a [f32]>,
}

pub struct Part<'a> {
    pub factor: Factor<'a>,
    /// Under [`Finish::Activate`], the weights that the activated result is multiplied with.
    pub up: Option<Factor<'a>>,
    pub routes: &'a [Route],
    /// Where in a row of the result this part's columns start.
    pub column: usize,
    /// Multiply in `f32`, whatever the operand's arithmetic.
    pub exact: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Store,
    Activate(Activation),
    /// Adds to the result, in the order of the parts.
    Add,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProductError {
    NonFiniteWeights { part: usize, in_up: bool },
    Stopped,
}

pub struct Product<'a> {
    pub kernel: Kernel,
    pub operand: &'a Operand,
    pub parts: &'a [Part<'a>],
    pub finish: Finish,
    /// Ends the work early once set.
    pub stop: &'a AtomicBool,
}

/// One thread's memory for a panel in each arithmetic, taken when it is first needed.
struct PanelBuffers {
    columns: usize,
    rounded: Option<Buffer>,
    exact: Option<Buffer>,
}

impl Product<'_> {
    /// The most memory that one thread takes, for rows of `width` values.
    pub fn thread_bytes(width: usize) -> usize {
        // A panel in each arithmetic and Strassen's sums of it, one strip on its way there, and a row block's sums.
        let panels = if strassen::suits(width) {
            PANEL_COLUMNS * 19 / 8
        } else {
            PLAIN_COLUMNS * 13 / 8
        };
        (panels + 3 * STRIP) * (width + 16) * 4 + 2 * ROW_BLOCK * PANEL_COLUMNS * 4
    }

    pub fn run(&self, result: &mut Matrix) -> Result<(), ProductError> {
        self.assert_disjoint(result.rows());
        let result = SharedRows::new(result);
        let routes: Vec<(Vec<Route>, Vec<Route>)> = (self.parts.par_iter())
            .map(|part| {
                let is_rounded =
                    |route: &Route| !part.exact && self.operand.is_rounded(route.input as usize);
                part.routes.iter().copied().partition(is_rounded)
            })
            .collect();
        let groups = self.strassen_groups();
        let group_routes: Vec<_> = groups
            .iter()
            .map(|parts| &routes[parts.start].0[..])
            .collect();
        let pairs = (!groups.is_empty()).then(|| Pairs::new(self.operand, &group_routes));
        let panel_columns = if pairs.is_some() {
            PANEL_COLUMNS
        } else {
            PLAIN_COLUMNS
        };
        let (tasks, next_task) = (self.tasks(panel_columns), AtomicUsize::new(0));
        (0..tasks.len().min(rayon::current_num_threads()))
            .into_par_iter()
            .try_for_each(|_| {
                let mut buffers = PanelBuffers {
                    columns: panel_columns,
                    rounded: None,
                    exact: None,
                };
                let mut sums_buffer = None;
                while let Some((parts, columns)) =
                    tasks.get(next_task.fetch_add(1, Ordering::Relaxed))
                {
                    for index in parts.clone() {
                        let part = &self.parts[index];
                        let (rounded_routes, exact_routes) = &routes[index];
                        if !rounded_routes.is_empty() {
                            let panel =
                                self.pack(index, columns.clone(), Arithmetic::I16, &mut buffers)?;
                            if panel.has_outliers() {
                                for (columns, arithmetic) in panel.runs_by_arithmetic() {
                                    let panel =
                                        self.pack(index, columns, arithmetic, &mut buffers)?;
                                    self.multiply_blocks(part, &panel, rounded_routes, &result);
                                }
                            } else {
                                let group = groups.iter().position(|parts| parts.contains(&index));
                                let left = pairs.as_ref().zip(group).and_then(|pairs| {
                                    self.multiply_pairs(
                                        part,
                                        &panel,
                                        pairs,
                                        &mut sums_buffer,
                                        &result,
                                    )
                                });
                                self.multiply_blocks(
                                    part,
                                    &panel,
                                    left.unwrap_or(rounded_routes),
                                    &result,
                                );
                            }
                        }
                        if !exact_routes.is_empty() {
                            let panel =
                                self.pack(index, columns.clone(), Arithmetic::F32, &mut buffers)?;
                            self.multiply_blocks(part, &panel, exact_routes, &result);
                        }
                        // This comes last, because a stop may have left blocks of rows undone.
                        if self.is_stopped() {
                            return Err(ProductError::Stopped);
                        }
                    }
                }
                Ok(())
            })
    }

    /// The runs of parts that take Strassen's scheme. Those of a run have the same routes, and share their sums.
    pub(super) fn strassen_groups(&self) -> Vec<Range<usize>> {
        if !strassen::suits(self.operand.values().columns()) {
            return vec![];
        }
        let (mut groups, mut first, mut tasks) = (vec![], 0, 0);
        // More rows would exceed the memory that `Operand::row_bytes` promises.
        let mut room = self.operand.values().capacity();
        for parts in self
            .parts
            .chunk_by(|a, b| a.routes == b.routes && a.exact == b.exact)
        {
            let factors = parts
                .iter()
                .flat_map(|part| [Some(part.factor), part.up])
                .flatten();
            let (rows, columns) = (
                parts[0].routes.len(),
                factors.map(|factor| factor.weights.rows()).sum::<usize>(),
            );
            if (STRASSEN_ROWS..=room).contains(&rows)
                && columns >= STRASSEN_COLUMNS
                && !parts[0].exact
            {
                groups.push(first..first + parts.len());
                room -= rows;
                let own = columns / PANEL_COLUMNS * rows.div_ceil(2 * strassen::PAIR_BLOCK);
                tasks = if self.finish == Finish::Add {
                    tasks.max(own)
                } else {
                    tasks + own
                };
            }
            first += parts.len();
        }
        // The larger tasks must still keep all threads busy.
        if tasks >= 4 * rayon::current_num_threads() {
            groups
        } else {
            vec![]
        }
    }

    /// Returns the routes that are left, or `None` if this panel takes the plain product.
    fn multiply_pairs<'p>(
        &self,
        part: &Part,
        panel: &Panel,
        (pairs, group): (&'p Pairs, usize),
        buffer: &mut Option<Buffer>,
        result: &SharedRows,
    ) -> Option<&'p [Route]> {
        if panel.strips != strassen::STRIPS {
            return None;
        }
        let strassen = pairs.with_panel(panel.words, buffer)?;
        let place = part.column + panel.columns.start..part.column + panel.columns.end;
        let announce = |routes: &[Route]| {
            routes
                .iter()
                .for_each(|route| result.prefetch(route.output as usize, place.clone()))
        };
        let finish = |routes: &[Route], sums: &[u32]| {
            vectorized(
                #[inline(always)]
                || self.finish_rows(part, panel, routes, sums, result),
            );
        };
        let Group { pairs, unpaired } = &pairs.groups[group];
        let blocks = pairs.len().div_ceil(strassen::PAIR_BLOCK).max(1);
        let block_len = pairs
            .len()
            .div_ceil(blocks)
            .max(1)
            .next_multiple_of(TILE_ROWS);
        let blocks = pairs.par_chunks(block_len).with_max_len(1);
        blocks.for_each(|block| {
            if !self.is_stopped() {
                strassen.multiply(self.kernel, block, announce, finish);
            }
        });
        Some(unpaired)
    }

    /// Each task is a run of parts and a block of their columns. Parts that add up share a task.
    fn tasks(&self, panel_columns: usize) -> Vec<(Range<usize>, Range<usize>)> {
        let run_len = if self.finish == Finish::Add {
            self.parts.len().max(1)
        } else {
            1
        };
        let mut tasks = vec![];
        for (first, part) in self.parts.iter().enumerate().step_by(run_len) {
            let step = if part.up.is_some() {
                panel_columns / 2
            } else {
                panel_columns
            };
            let columns = part.factor.weights.rows();
            let blocks = (0..columns)
                .step_by(step)
                .map(|start| start..columns.min(start + step));
            tasks.extend(blocks.map(|block| (first..first + run_len, block)));
        }
        tasks
    }

    /// Checks what makes the parallel writes safe: values written at the same time are all different.
    fn assert_disjoint(&self, rows: usize) {
        let mut written = BTreeMap::new();
        for (index, part) in self.parts.iter().enumerate() {
            let columns = (part.column, part.column + part.factor.weights.rows());
            let writers = written.entry(columns).or_insert_with(|| vec![0_u32; rows]);
            let writer = if self.finish == Finish::Add {
                index as u32 + 1
            } else {
                1
            };
            for route in part.routes {
                assert_ne!(
                    std::mem::replace(&mut writers[route.output as usize], writer),
                    writer
                );
            }
        }
        let columns: Vec<_> = written.into_keys().map(|(start, end)| start..end).collect();
        assert!(ascending(&columns) && (self.finish != Finish::Add || columns.len() <= 1));
    }

    fn pack<'b>(
        &self,
        index: usize,
        columns: Range<usize>,
        arithmetic: Arithmetic,
        buffers: &'b mut PanelBuffers,
    ) -> Result<Panel<'b>, ProductError> {
        let width = self.operand.values().columns();
        let words = buffers.columns / STRIP * strip_len(arithmetic.words(width));
        let buffer = if arithmetic == Arithmetic::I16 {
            &mut buffers.rounded
        } else {
            &mut buffers.exact
        };
        let buffer = buffer.get_or_insert_with(|| Buffer::new(words));
        Panel::pack(&self.parts[index], columns, width, arithmetic, buffer)
            .map_err(|NotFinite { in_up }| ProductError::NonFiniteWeights { part: index, in_up })
    }

    fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// Runs the rows past the panel in blocks, which idle threads can take.
    fn multiply_blocks(&self, part: &Part, panel: &Panel, routes: &[Route], result: &SharedRows) {
        routes
            .par_chunks(ROW_BLOCK)
            .with_max_len(1)
            .for_each(|block| {
                if !self.is_stopped() {
                    self.multiply(part, panel, block, result);
                }
            });
    }

    fn multiply(&self, part: &Part, panel: &Panel, routes: &[Route], result: &SharedRows) {
        let Panel {
            arithmetic, strips, ..
        } = *panel;
        let depth = arithmetic.words(self.operand.values().columns());
        let usual = DEPTH_BLOCK * PLAIN_COLUMNS / PLAIN_COLUMNS.max(strips * STRIP);
        let depth_block = depth
            .div_ceil(depth.div_ceil(usual + usual / 8))
            .next_multiple_of(16);
        let mut sums = Scratch::new(ROW_BLOCK * PANEL_COLUMNS);
        let sums: &mut [u32] = bytemuck::cast_slice_mut(&mut sums);
        let rows_from = |first: usize, start: usize| {
            let mut rows: [&[u32]; TILE_ROWS] = Default::default();
            for (index, row) in (first..).zip(&mut rows) {
                let words = self
                    .operand
                    .words(
                        routes[index.min(routes.len() - 1)].input as usize,
                        arithmetic,
                    )
                    .0;
                *row = &words[start..depth.min(start + depth_block)];
            }
            rows
        };
        let (place, tiles) = (
            part.column + panel.columns.start,
            routes.len().div_ceil(TILE_ROWS),
        );
        let mut upcoming = rows_from(0, 0);
        for start in (0..depth).step_by(depth_block) {
            let end = depth.min(start + depth_block);
            for (index, routes) in routes.chunks(TILE_ROWS).enumerate() {
                // With one depth block no sums are carried, and the same few stay in the L1 cache.
                let first_sum = if depth <= depth_block {
                    0
                } else {
                    index * TILE_ROWS * PANEL_COLUMNS
                };
                let sums = &mut sums[first_sum..][..TILE_ROWS * PANEL_COLUMNS];
                let rows = upcoming;
                upcoming = if index + 1 < tiles {
                    rows_from((index + 1) * TILE_ROWS, start)
                } else {
                    rows_from(0, end)
                };
                for route in routes.iter().filter(|_| end == depth) {
                    result.prefetch(route.output as usize, place..place + panel.columns.len());
                }
                let (words, strip_len) = (&panel.words[start * STRIP..], strip_len(depth));
                let (sums_stride, resume) = (PANEL_COLUMNS, start > 0);
                let tile = Tile {
                    rows,
                    panel: words,
                    strip_len,
                    strips,
                    sums,
                    sums_stride,
                    resume,
                    upcoming,
                };
                self.kernel.multiply(arithmetic, tile);
                if end == depth {
                    vectorized(
                        #[inline(always)]
                        || self.finish_rows(part, panel, routes, sums, result),
                    );
                }
            }
        }
    }

    #[inline(always)]
    fn finish_rows(
        &self,
        part: &Part,
        panel: &Panel,
        routes: &[Route],
        sums: &[u32],
        result: &SharedRows,
    ) {
        let (columns, len) = (&panel.columns, panel.columns.len());
        let spare = &mut [0.0; PANEL_COLUMNS][..len];
        for (route, sums) in routes.iter().zip(sums.chunks_exact(PANEL_COLUMNS)) {
            let step = self.operand.words(route.input as usize, panel.arithmetic).1;
            let place = part.column + columns.start..part.column + columns.end;
            // SAFETY: tasks differ in their columns or, by `assert_disjoint`, in their rows, and so do the row
            // blocks of one task.
            let out = unsafe { result.part(route.output as usize, place) };
            if self.finish == Finish::Add {
                panel.restore(&part.factor, 0, sums, step, spare);
                math::add_scaled(out, spare, route.weight);
                continue;
            }
            panel.restore(&part.factor, 0, sums, step, out);
            match (self.finish, &part.up) {
                (Finish::Activate(activation), Some(up)) => {
                    panel.restore(up, panel.strips / 2 * STRIP, sums, step, spare);
                    activation.gate(out, spare);
                }
                (Finish::Activate(activation), None) => activation.apply(out),
                _ => {}
            }
        }
    }
}
