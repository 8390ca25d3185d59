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
use super::panel::{NonFiniteWeight, PLAIN_COLUMNS, Panel, WIDE_COLUMNS, panel_len};
use super::part::{Finish, Part, ProductError, Route};
use super::schedule::ProductSchedule;
use super::strassen::{self, PairedRows, SummedPanel};
use crate::kernels::compute::Compute;
use crate::kernels::matrix::Matrix;
use crate::kernels::parallel::{self, Claims};
use crate::kernels::pool::{self, Buffer};
use crate::kernels::shared::SharedRows;
use crate::kernels::tile::kernel::Arithmetic;

pub struct Product<'a> {
    pub compute: Compute<'a>,
    pub operand: &'a Operand,
    pub parts: &'a [Part<'a>],
    pub finish: Finish,
}

impl Product<'_> {
    /// The most memory that one thread takes, for rows of `width` values and with any kernel. It
    /// counts the thread's scratch memory as well as what comes from the workspace.
    pub fn thread_bytes(width: usize) -> usize {
        let pooled = |words: usize| pool::buffer_bound(words * size_of::<u32>());
        let mut columns = PLAIN_COLUMNS;
        let mut weight_sums = 0;
        if suits_strassen(width) {
            columns = WIDE_COLUMNS;
            weight_sums = pooled(strassen::weight_sums_len(width));
        }
        let rounded_panel = pooled(panel_len(columns, Arithmetic::I16.words(width)));
        let exact_panel = pooled(panel_len(columns, Arithmetic::F32.words(width)));
        let block_sums = blocked::SUMS_BYTES.max(strassen::SUMS_BYTES);
        rounded_panel + exact_panel + weight_sums + Packing::scratch_bytes(width) + block_sums
    }

    pub fn run(&self, result: &mut Matrix) -> Result<(), ProductError> {
        let schedule = ProductSchedule::new(self.operand, self.parts, self.finish, result.rows());
        let run = ProductRun {
            product: self,
            paired_rows: self.pair_rows(&schedule),
            schedule,
            result: SharedRows::new(result),
        };
        // Buffers belong to workers and not to tasks, so that there is at most one set per thread.
        let failure = OnceLock::new();
        parallel::with_workers(run.schedule.tasks.len(), usize::MAX, &|claims| {
            if let Err(error) = run.work(claims) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// The runs of parts that take Strassen's scheme, which the result's bits cannot reveal.
    #[cfg(test)]
    pub(in crate::kernels) fn strassen_groups(&self, result: &Matrix) -> Vec<Range<usize>> {
        ProductSchedule::new(self.operand, self.parts, self.finish, result.rows()).strassen_groups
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

/// What the workers of one product share.
struct ProductRun<'a> {
    product: &'a Product<'a>,
    schedule: ProductSchedule<'a>,
    paired_rows: Option<PairedRows<'a>>,
    result: SharedRows<'a>,
}

/// One worker's memory for a panel in each arithmetic, taken when it is first needed.
#[derive(Default)]
struct PanelBuffers {
    rounded: Option<Buffer<u32>>,
    exact: Option<Buffer<u32>>,
}

impl ProductRun<'_> {
    /// Claims tasks until none is left.
    fn work(&self, claims: Claims) -> Result<(), ProductError> {
        let mut buffers = PanelBuffers::default();
        let mut weight_sums = None;
        for task in claims.map(|task| &self.schedule.tasks[task]) {
            for index in task.parts.clone() {
                self.multiply_rounded(index, &task.columns, &mut buffers, &mut weight_sums)?;
                self.multiply_exact(index, &task.columns, &mut buffers)?;
                // This comes last, because a stop may have left blocks of rows undone.
                if self.product.compute.is_stopped() {
                    return Err(ProductError::Stopped);
                }
            }
        }
        Ok(())
    }

    /// Computes `columns` of part `index` for the rows that were rounded to 16 bits.
    fn multiply_rounded(
        &self,
        index: usize,
        columns: &Range<usize>,
        buffers: &mut PanelBuffers,
        weight_sums: &mut Option<Buffer<u32>>,
    ) -> Result<(), ProductError> {
        let routes = &self.schedule.parts[index].rounded_routes;
        if routes.is_empty() {
            return Ok(());
        }
        let panel = self.pack(index, columns, Arithmetic::I16, buffers)?;
        if panel.has_outliers() {
            for (columns, arithmetic) in panel.runs_by_arithmetic() {
                let panel = self.pack(index, &columns, arithmetic, buffers)?;
                self.multiply_plain(index, &panel, routes);
            }
        } else {
            let unpaired = self.multiply_pairs(index, &panel, weight_sums);
            self.multiply_plain(index, &panel, unpaired.unwrap_or(routes));
        }
        Ok(())
    }

    /// Computes `columns` of part `index` for the rows that stay in `f32`.
    fn multiply_exact(
        &self,
        index: usize,
        columns: &Range<usize>,
        buffers: &mut PanelBuffers,
    ) -> Result<(), ProductError> {
        let routes = &self.schedule.parts[index].exact_routes;
        if !routes.is_empty() {
            let panel = self.pack(index, columns, Arithmetic::F32, buffers)?;
            self.multiply_plain(index, &panel, routes);
        }
        Ok(())
    }

    fn multiply_plain(&self, index: usize, panel: &Panel, routes: &[Route]) {
        blocked::multiply(self.product.compute, &self.output(index, panel), routes);
    }

    /// Uses Strassen's scheme and returns the routes that are left, or `None` if it does not apply.
    fn multiply_pairs(
        &self,
        index: usize,
        panel: &Panel,
        weight_sums: &mut Option<Buffer<u32>>,
    ) -> Option<&[Route]> {
        let rows = self.paired_rows.as_ref()?;
        let group = &rows.groups[self.schedule.strassen_group_of(index)?];
        if panel.padded_columns() != WIDE_COLUMNS {
            return None;
        }
        let compute = self.product.compute;
        let len = strassen::weight_sums_len(panel.packing.width);
        let buffer = weight_sums.get_or_insert_with(|| compute.workspace.buffer(len));
        let summed = SummedPanel::new(panel, buffer)?;
        summed.multiply(compute, rows, &group.pairs, &self.output(index, panel));
        Some(&group.unpaired)
    }

    fn pack<'b>(
        &self,
        index: usize,
        columns: &Range<usize>,
        arithmetic: Arithmetic,
        buffers: &'b mut PanelBuffers,
    ) -> Result<Panel<'b>, ProductError> {
        let compute = self.product.compute;
        let packing = Packing {
            kernel: compute.kernel,
            arithmetic,
            width: self.product.operand.width(),
        };
        let buffer = match arithmetic {
            Arithmetic::I16 => &mut buffers.rounded,
            Arithmetic::F32 => &mut buffers.exact,
        };
        let len = panel_len(self.schedule.panel_columns, packing.depth());
        let words = buffer.get_or_insert_with(|| compute.workspace.buffer(len));
        Panel::pack(packing, &self.product.parts[index], columns.clone(), words).map_err(
            |NonFiniteWeight { in_up }| ProductError::NonFiniteWeights { part: index, in_up },
        )
    }

    fn output<'b>(&'b self, index: usize, panel: &'b Panel) -> PanelOutput<'b> {
        PanelOutput {
            operand: self.product.operand,
            part: &self.product.parts[index],
            panel,
            finish: self.product.finish,
            result: &self.result,
        }
    }
}
