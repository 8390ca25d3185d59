//! Turns a panel's sums into values and writes them to the result.
//!
//! ```text
//! y = sum * row_step * weight_step * scale + bias
//!
//! Store:     result  = y
//! Activate:  result  = activation(y), times the y of `up` if the part has one
//! Add:       result += route.weight * y
//! ```

use std::ops::Range;

use super::operand::Operand;
use super::panel::{PANEL_COLUMNS, Panel};
use super::part::{Factor, Finish, Part, Route};
use crate::kernels::math;
use crate::kernels::parallel::{self, TraceEvent};
use crate::kernels::shared::SharedRows;
use crate::kernels::simd::vectorized;
use crate::kernels::tile::kernel::Upcoming;

/// One panel of one part, with the place where its results go. It must belong to a task of a
/// `ProductSchedule`, and threads that share it must write different routes.
pub struct PanelOutput<'a> {
    pub operand: &'a Operand,
    pub part: &'a Part<'a>,
    pub panel: &'a Panel<'a>,
    pub finish: Finish,
    pub result: &'a SharedRows<'a>,
}

impl PanelOutput<'_> {
    /// Names a route's place in the result.
    #[inline(always)]
    pub fn upcoming(&self, route: &Route) -> Upcoming {
        self.result
            .upcoming(route.output as usize, self.result_columns())
    }

    /// Tells a tracer of a block of `rows`, which reads `reads` times as much as they and the panel hold.
    pub fn note_traffic(&self, rows: usize, reads: f64) {
        let columns = self.panel.columns.len();
        let weight_rows = columns * self.part.factor_count();
        let operands = ((rows + weight_rows) * self.panel.packing.depth()) as f64 * reads;
        let results = rows * columns * if self.finish == Finish::Add { 2 } else { 1 };
        parallel::tell(TraceEvent::Traffic {
            bytes: (operands as usize + results) * size_of::<u32>(),
            multiply_adds: rows * weight_rows * self.panel.packing.width,
        });
    }

    /// `sums` has the shape (routes, the panel's padded columns).
    pub fn write<'r>(&self, routes: impl Iterator<Item = &'r Route>, sums: &[u32]) {
        vectorized(
            #[inline(always)]
            || {
                let spare = &mut [0.0; PANEL_COLUMNS][..self.panel.columns.len()];
                for (route, sums) in routes.zip(sums.chunks_exact(self.panel.padded_columns())) {
                    self.write_row(route, sums, spare);
                }
            },
        );
    }

    #[inline(always)]
    fn write_row(&self, route: &Route, sums: &[u32], spare: &mut [f32]) {
        let row_step = self.operand.step(route.input as usize);
        // SAFETY: `ProductSchedule::new` has checked that tasks differ in their columns or in their
        // rows, and that the routes of a part, which its blocks divide, have different outputs.
        let out = unsafe {
            self.result
                .part(route.output as usize, self.result_columns())
        };
        if self.finish == Finish::Add {
            self.restore(&self.part.factor, sums, 0, row_step, spare);
            math::add_scaled(out, spare, route.weight);
            return;
        }
        self.restore(&self.part.factor, sums, 0, row_step, out);
        if let Finish::Activate(activation) = self.finish {
            match &self.part.up {
                Some(up) => {
                    self.restore(up, sums, self.panel.up_offset, row_step, spare);
                    activation.gate(out, spare);
                }
                None => activation.apply(out),
            }
        }
    }

    /// Computes `y` for the factor whose sums start at `offset`.
    #[inline(always)]
    fn restore(&self, factor: &Factor, sums: &[u32], offset: usize, row_step: f32, y: &mut [f32]) {
        self.panel.restore(sums, offset, row_step, y);
        if let Some(bias) = factor.bias {
            math::add_scaled(y, &bias[self.panel.columns.clone()], 1.0);
        }
    }

    #[inline(always)]
    fn result_columns(&self) -> Range<usize> {
        let columns = &self.panel.columns;
        self.part.column + columns.start..self.part.column + columns.end
    }
}
