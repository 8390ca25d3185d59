//! The driver of all weight products, after Goto and van de Geijn's layering.
//!
//! For each part, each of its routes, and each row `c` of its weights:
//!
//! ```text
//! y = scale * (operand[route.input] . weights[c]) + bias[c]
//! result[route.output, part.column + c] = finish(y)
//! ```
//!
//! A task packs one block of weight rows into a panel and runs all of its activation rows past it,
//! so a product decodes each weight once per arithmetic. Idle threads steal row blocks from busy
//! ones.

use std::ops::Range;
use std::sync::OnceLock;

use super::blocked;
use super::operand::{Operand, suits_strassen};
use super::output::PanelOutput;
use super::pack::Packing;
use super::panel::{NonFiniteWeight, PANEL_COLUMNS, Panel, panel_len};
use super::part::{Finish, Part, ProductError, Route};
use super::schedule::ProductSchedule;
use super::strassen::{self, PairedRows, SummedPanel};
use super::taper::Taper;
use crate::kernels::compute::Compute;
use crate::kernels::matrix::Matrix;
use crate::kernels::parallel;
use crate::kernels::shared::SharedRows;
use crate::kernels::thread_bytes::{ThreadBytes, buffer_bytes, worker_buffers};
use crate::kernels::tile::kernel::Arithmetic;

pub struct Product<'a> {
    pub compute: Compute<'a>,
    pub operand: &'a Operand,
    pub parts: &'a [Part<'a>],
    pub finish: Finish,
}

impl Product<'_> {
    /// Bounds the memory of a thread, for rows of `width` values and with any kernel.
    pub fn thread_bytes(width: usize) -> ThreadBytes {
        ThreadBytes {
            buffer: buffer_bytes(buffer_len(width)),
            scratch: Packing::scratch_bytes(width) + blocked::SUMS_BYTES.max(strassen::SUMS_BYTES),
        }
    }

    /// Whether parts of this many columns keep all threads busy under [`Finish::Add`], where they
    /// run in turn.
    pub fn adds_on_all_threads(columns: usize) -> bool {
        columns.div_ceil(PANEL_COLUMNS) >= parallel::threads()
    }

    pub fn run(&self, result: &mut Matrix) -> Result<(), ProductError> {
        let schedule = self.schedule();
        let tasks = schedule.tasks.len();
        let len = buffer_len(self.operand.width());
        let buffers = worker_buffers(self.compute.workspace, len, tasks);
        let run = ProductRun {
            product: self,
            paired_rows: self.pair_rows(&schedule),
            schedule,
            result: SharedRows::new(result),
            workers: buffers.len(),
        };
        let failure = OnceLock::new();
        parallel::for_each_with(buffers, tasks, |buffer, task| {
            if failure.get().is_none()
                && let Err(error) = run.run_task(task, buffer)
            {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// The runs of parts that take Strassen's scheme, which the result's bits cannot reveal.
    #[cfg(test)]
    pub(in crate::kernels) fn strassen_groups(&self) -> Vec<Range<usize>> {
        self.schedule().strassen_groups
    }

    fn schedule(&self) -> ProductSchedule<'_> {
        ProductSchedule::new(self.compute.kernel, self.operand, self.parts, self.finish)
    }

    fn pair_rows(&self, schedule: &ProductSchedule) -> Option<PairedRows<'_>> {
        if schedule.strassen_groups.is_empty() {
            return None;
        }
        let routes: Vec<&[Route]> = schedule
            .strassen_groups
            .iter()
            .map(|parts| schedule.parts[parts.start].rounded_routes.as_slice())
            .collect();
        Some(PairedRows::new(
            self.compute.workspace,
            self.operand,
            &routes,
        ))
    }
}

/// A worker's buffer holds a panel in `f32`, or one in 16 bits with Strassen's sums behind it.
fn buffer_len(width: usize) -> usize {
    let mut rounded = rounded_panel_len(width);
    if suits_strassen(width) {
        rounded += strassen::weight_sums_len(width);
    }
    rounded.max(panel_len(PANEL_COLUMNS, Arithmetic::F32.words(width)))
}

fn rounded_panel_len(width: usize) -> usize {
    panel_len(PANEL_COLUMNS, Arithmetic::I16.words(width))
}

/// What the workers of one product share.
struct ProductRun<'a> {
    product: &'a Product<'a>,
    schedule: ProductSchedule<'a>,
    paired_rows: Option<PairedRows<'a>>,
    result: SharedRows<'a>,
    workers: usize,
}

/// Some columns of one part.
struct Piece {
    part: usize,
    columns: Range<usize>,
    taper: Taper,
}

impl ProductRun<'_> {
    fn run_task(&self, index: usize, buffer: &mut [u32]) -> Result<(), ProductError> {
        let task = &self.schedule.tasks[index];
        let later_tasks = (self.schedule.tasks.len() - 1 - index) / self.workers;
        for part in task.parts.clone() {
            let piece = Piece {
                part,
                columns: task.columns.clone(),
                taper: Taper {
                    threads: parallel::threads(),
                    workers: self.workers,
                    later_panels: later_tasks * task.parts.len() + (task.parts.end - 1 - part),
                },
            };
            self.multiply_rounded(&piece, buffer)?;
            let exact_routes = &self.schedule.parts[part].exact_routes;
            self.pack_and_multiply(&piece, Arithmetic::F32, exact_routes, buffer)?;
            // This comes last, because a stop may have left blocks of rows undone.
            if self.product.compute.is_stopped() {
                return Err(ProductError::Stopped);
            }
        }
        Ok(())
    }

    /// Computes a piece for the rows that were rounded to 16 bits.
    fn multiply_rounded(&self, piece: &Piece, buffer: &mut [u32]) -> Result<(), ProductError> {
        let routes = &self.schedule.parts[piece.part].rounded_routes;
        if routes.is_empty() {
            return Ok(());
        }
        let (words, behind) = buffer.split_at_mut(rounded_panel_len(self.product.operand.width()));
        let panel = self.pack(piece, Arithmetic::I16, words)?;
        if panel.has_outliers() {
            for (columns, arithmetic) in panel.runs_by_arithmetic() {
                let narrower = Piece { columns, ..*piece };
                self.pack_and_multiply(&narrower, arithmetic, routes, buffer)?;
            }
        } else {
            let unpaired = self.multiply_pairs(piece, &panel, behind);
            self.multiply_plain(piece, &panel, unpaired.unwrap_or(routes));
        }
        Ok(())
    }

    fn pack_and_multiply(
        &self,
        piece: &Piece,
        arithmetic: Arithmetic,
        routes: &[Route],
        buffer: &mut [u32],
    ) -> Result<(), ProductError> {
        if !routes.is_empty() {
            self.multiply_plain(piece, &self.pack(piece, arithmetic, buffer)?, routes);
        }
        Ok(())
    }

    fn multiply_plain(&self, piece: &Piece, panel: &Panel, routes: &[Route]) {
        let output = self.output(piece, panel);
        blocked::multiply(self.product.compute, &output, routes, piece.taper);
    }

    /// Uses Strassen's scheme and returns the routes that are left, or `None` if it does not apply.
    fn multiply_pairs(&self, piece: &Piece, panel: &Panel, sums: &mut [u32]) -> Option<&[Route]> {
        let rows = self.paired_rows.as_ref()?;
        let group = &rows.groups[self.schedule.strassen_group_of(piece.part)?];
        if panel.padded_columns() != PANEL_COLUMNS {
            return None;
        }
        let sums = &mut sums[..strassen::weight_sums_len(panel.packing.width)];
        let output = self.output(piece, panel);
        let compute = self.product.compute;
        SummedPanel::new(panel, sums)?.multiply(compute, rows, &group.pairs, &output, piece.taper);
        Some(&group.unpaired)
    }

    fn pack<'b>(
        &self,
        piece: &Piece,
        arithmetic: Arithmetic,
        words: &'b mut [u32],
    ) -> Result<Panel<'b>, ProductError> {
        let packing = Packing {
            kernel: self.product.compute.kernel,
            arithmetic,
            width: self.product.operand.width(),
        };
        let part = piece.part;
        Panel::pack(
            packing,
            &self.product.parts[part],
            piece.columns.clone(),
            words,
        )
        .map_err(|NonFiniteWeight { in_up }| ProductError::NonFiniteWeights { part, in_up })
    }

    fn output<'b>(&'b self, piece: &Piece, panel: &'b Panel) -> PanelOutput<'b> {
        PanelOutput {
            operand: self.product.operand,
            part: &self.product.parts[piece.part],
            panel,
            finish: self.product.finish,
            result: &self.result,
        }
    }
}
