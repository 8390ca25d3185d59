//! The product of activations and weights, blocked as by Goto and van de Geijn.
//!
//! For each part, each of its routes, and each row `c` of its weights:
//!
//! ```text
//! y = scale * (operand[route.input] . weights[c]) + bias[c]
//! result[route.output, part.columns.start + c] = finish(y)
//! ```
//!
//! A task packs some rows of the weights into a *panel* and runs all of the part's routes past it,
//! so each weight is decoded once per arithmetic. Idle threads take blocks of routes from busy ones.

mod block;
mod operand;
mod panel;
mod schedule;
pub(super) mod strassen;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use self::block::Taper;
pub use self::operand::{BalancedRows, Operand, PrepareRow, SQUARES_BLOCK};
use self::panel::{PANEL_COLUMNS, Panel};
use self::schedule::Schedule;
use self::strassen::PairedRows;
use super::shared::SharedRows;
use super::tile::strip_lines;
use super::workspace::Buffer;
use super::{Activation, Arithmetic, Compute, Matrix, ThreadBytes, parallel};

/// A weight matrix in any storage. Row `c` gives column `c` of a part's result.
pub trait Weights: Sync {
    /// The tensor's name, for errors.
    fn name(&self) -> &str;

    fn decode(&self, row: usize, out: &mut [f32]);

    /// Called once `rows` are decoded, so that their pages can be released.
    fn finished(&self, _rows: Range<usize>) {}

    fn scale(&self) -> f32 {
        1.0
    }

    fn bias(&self) -> Option<&[f32]> {
        None
    }
}

/// Sends one row of the operand to one row of the result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub input: u32,
    pub output: u32,
    /// The factor on the row under [`Finish::Add`].
    pub weight: f32,
}

/// One weight matrix, or a gate with its `up`, and the rows that go through it.
pub struct Part<'a> {
    pub weights: Box<dyn Weights + 'a>,
    /// The second matrix of a gated MLP, for [`Finish::Activate`].
    pub up: Option<Box<dyn Weights + 'a>>,
    pub routes: Cow<'a, [Route]>,
    /// The part's columns of the result, one for each row of the weights.
    pub columns: Range<usize>,
    /// Whether it is multiplied in `f32`, whatever the operand's arithmetic.
    pub is_exact: bool,
}

impl Part<'_> {
    /// The weights and any `up`, which share a panel equally.
    fn matrices(&self) -> Vec<&dyn Weights> {
        let matrices = [&self.weights].into_iter().chain(&self.up);
        matrices.map(Box::as_ref).collect()
    }
}

/// What becomes of each value `y` of a product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    /// `result = y`
    Store,
    /// `result = activation(y)`, times the `y` of `up` if there is one.
    Activate(Activation),
    /// `result += route.weight * y`, in the order of the parts.
    Add,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProductError {
    /// The weights' name, and the first row of the operand that goes through them.
    NonFiniteWeights(String, usize),
    Stopped,
}

pub struct Product<'a> {
    pub compute: Compute<'a>,
    pub operand: &'a Operand,
    pub parts: &'a [Part<'a>],
    pub finish: Finish,
}

impl Product<'_> {
    /// The most memory that a thread takes for rows of `width` values, in any kernel and arithmetic.
    pub fn thread_bytes(width: usize) -> ThreadBytes {
        ThreadBytes {
            buffer: Buffer::<u32>::bytes(buffer_len(width)),
            scratch: panel::scratch_bytes(width) + block::SUMS_BYTES,
        }
    }

    /// Whether parts of this many columns keep all threads busy under [`Finish::Add`], where they
    /// run in turn.
    pub fn adds_on_all_threads(columns: usize) -> bool {
        columns.div_ceil(PANEL_COLUMNS) >= parallel::threads()
    }

    /// Panics if two parts or routes would write the same value at the same time.
    pub fn run(&self, result: &mut Matrix) -> Result<(), ProductError> {
        let schedule = Schedule::new(self);
        let tasks = schedule.tasks.len();
        let len = buffer_len(self.operand.width());
        let buffers = self.compute.workspace.worker_buffers(len, tasks);
        let run = Run {
            product: self,
            paired_rows: PairedRows::new(self, &schedule),
            schedule,
            result: SharedRows::new(result),
            workers: buffers.len(),
        };
        let failure = OnceLock::new();
        parallel::for_each_with(buffers, tasks, |buffer, task| {
            if failure.get().is_none()
                && let Err(error) = run.task(task, buffer)
            {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// The rows that take Strassen's scheme, which the result's bits cannot reveal.
    #[cfg(test)]
    pub(super) fn strassen_groups(&self) -> Vec<strassen::Group> {
        PairedRows::new(self, &Schedule::new(self)).map_or(vec![], |rows| rows.groups)
    }
}

/// The words of a worker's buffer: a panel in any arithmetic, and Strassen's sums behind it.
fn buffer_len(width: usize) -> usize {
    let len = |arithmetic| panel_len(arithmetic, width) + strassen::sums_len(arithmetic, width);
    Arithmetic::ALL.map(len).into_iter().fold(0, usize::max)
}

fn panel_len(arithmetic: Arithmetic, width: usize) -> usize {
    PANEL_COLUMNS * strip_lines(arithmetic.words(width))
}

/// What the workers of one product share.
struct Run<'a> {
    product: &'a Product<'a>,
    schedule: Schedule,
    paired_rows: Option<PairedRows<'a>>,
    result: SharedRows<'a>,
    workers: usize,
}

impl Run<'_> {
    fn task(&self, index: usize, buffer: &mut [u32]) -> Result<(), ProductError> {
        let task = &self.schedule.tasks[index];
        let later_tasks = (self.schedule.tasks.len() - 1 - index) / self.workers;
        for part in task.parts.clone() {
            let taper = Taper {
                threads: parallel::threads(),
                workers: self.workers,
                later_panels: later_tasks * task.parts.len() + (task.parts.end - 1 - part),
            };
            self.multiply(part, task.weight_rows.clone(), taper, buffer)?;
            // A stop may have left blocks undone.
            if self.product.compute.is_stopped() {
                return Err(ProductError::Stopped);
            }
        }
        Ok(())
    }

    /// Multiplies all routes of part `index` with one panel's worth of its weights.
    fn multiply(
        &self,
        index: usize,
        weight_rows: Range<usize>,
        taper: Taper,
        buffer: &mut [u32],
    ) -> Result<(), ProductError> {
        let (product, result) = (self.product, &self.result);
        let part = &product.parts[index];
        let routes = &self.schedule.routes[index];
        if !routes.ordinary.is_empty() {
            let arithmetic = product.operand.arithmetic();
            let (words, spare) =
                buffer.split_at_mut(panel_len(arithmetic, product.operand.width()));
            let panel = Panel::pack(product, part, arithmetic, weight_rows.clone(), words)?;
            if panel.has_outliers() {
                for (rows, arithmetic) in panel.runs_by_arithmetic() {
                    let panel = Panel::pack(product, part, arithmetic, rows, buffer)?;
                    panel.multiply(&routes.ordinary, result, taper);
                }
            } else {
                let unpaired = self
                    .paired_rows
                    .as_ref()
                    .and_then(|pairs| pairs.multiply(index, &panel, spare, result, taper));
                panel.multiply(unpaired.unwrap_or(&routes.ordinary), result, taper);
            }
        }
        if !routes.exact.is_empty() {
            let panel = Panel::pack(product, part, Arithmetic::F32, weight_rows, buffer)?;
            panel.multiply(&routes.exact, result, taper);
        }
        Ok(())
    }
}
