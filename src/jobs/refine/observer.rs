//! Sums the Hessian of each input of a stage, and refines a matrix once its last row has come.
//!
//! Every row is scaled to length 1, so that a few huge ones do not dominate the Hessian. An expert's
//! row is then weighted as the router weighs its result, and a sequence's first row gets more weight.

use std::collections::BTreeMap;

use super::follow::{Misses, RecentMisses};
use super::request::{Refinable, RefineRequest};
use super::split::ChunkSplit;
use super::state::RefineState;
use super::tensors::SlotTensors;
use crate::kernels::{Arithmetic, Compute, PrepareRow, Triangle, math, vectorized};
use crate::model::{Halt, Input, Observer, RowRun, Sequences, Site, Slot};
use crate::rounding::{HeldOutSet, HessianSum, InputStatistics, Outcome};

/// The fewest held-out rows that can judge an expert. With fewer, it keeps its codes.
const LEAST_HELD_OUT_ROWS: usize = 8;
/// The weight of the layer's Hessian in an expert's, in rows per column.
const PRIOR_ROWS_PER_COLUMN: usize = 2;
/// The weight of a sequence's first token, as a share of that of the whole sequence.
const FIRST_TOKEN_SHARE: f32 = 0.25;

pub struct RefiningObserver<'r, 'a> {
    slots: Vec<SlotInputs<'r, 'a>>,
}

struct SlotInputs<'r, 'a> {
    request: &'a RefineRequest<'a>,
    compute: Compute<'a>,
    tensors: SlotTensors<'r, 'a>,
    /// The sums of the matrices that have had only some of their rows.
    open: BTreeMap<usize, (HessianSum, HeldOutSet, RecentMisses)>,
    /// The Hessian of all of the layer's rows, for the experts' first input.
    prior: Option<Triangle>,
    misses: Option<Misses<'a>>,
}

/// The rows of the stream that go through one matrix.
struct MatrixRows {
    /// The count of those that are held out.
    held_out: usize,
    last: u32,
}

impl<'r: 'a, 'a> RefiningObserver<'r, 'a> {
    /// Observes the first stage that `state` has not finished, for the tensors that are `wanted`.
    pub fn new(
        request: &'r RefineRequest<'r>,
        mut compute: Compute<'a>,
        state: &RefineState,
        wanted: impl Fn(&Slot, &Refinable) -> bool,
    ) -> Self {
        // Rounding to 8 bits adds under 2% to a Hessian's diagonal, which is little beside its damping.
        if compute.arithmetic == Arithmetic::I16 && compute.kernel.gains_from_8_bits() {
            compute.arithmetic = Arithmetic::I8;
        }
        let mut slots = vec![];
        for slot in &request.base.slots[request.base.slots_of(state.stages)] {
            let mut tensors = request.refinable(slot);
            tensors.retain(|tensor| {
                wanted(slot, tensor) && !state.failures.contains_key(&tensor.file)
            });
            if !tensors.is_empty() {
                slots.push(SlotInputs {
                    request,
                    compute,
                    tensors: SlotTensors::new(request, compute, slot, tensors),
                    open: BTreeMap::new(),
                    prior: None,
                    misses: None,
                });
            }
        }
        Self { slots }
    }

    pub fn has_work(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Has the one tensor that is observed make up for its misses.
    pub fn follow(&mut self, misses: Misses<'a>) {
        self.slots[0].misses = Some(misses);
    }

    /// Refines what still waits.
    pub fn flush(&mut self) -> Result<(), Halt> {
        self.slots
            .iter_mut()
            .try_for_each(|inputs| inputs.tensors.flush())
    }

    /// The same, and gives each tensor's outcome.
    pub fn finish(mut self) -> Result<Vec<(Refinable<'r>, Outcome)>, Halt> {
        self.flush()?;
        Ok(self
            .slots
            .iter()
            .flat_map(|inputs| inputs.tensors.outcomes())
            .collect())
    }

    fn at(&mut self, site: Site) -> Option<&mut SlotInputs<'r, 'a>> {
        self.slots
            .iter_mut()
            .find(|inputs| inputs.tensors.slot.site == site)
    }
}

impl<'r: 'a, 'a> Observer for RefiningObserver<'r, 'a> {
    fn input(&mut self, input: &Input) {
        let Some(inputs) = self.at(input.site) else {
            return;
        };
        for run in input.runs() {
            if !inputs.tensors.has_halted() {
                inputs.add_run(input, &run);
            }
        }
    }

    fn expert_rows(&mut self, write_row: PrepareRow) {
        let Some(inputs) = self.at(Site::Experts) else {
            return;
        };
        let compute = inputs.compute;
        let mut hessian = HessianSum::new(compute.workspace, inputs.tensors.slot.width, 0);
        hessian.add(
            compute,
            inputs.request.split.first_held_out_row,
            &|row, out| {
                write_row(row, out);
                scale_to(1.0, out, out.len());
            },
        );
        inputs.prior = Some(hessian.finish(compute));
    }
}

impl SlotInputs<'_, '_> {
    fn add_run(&mut self, input: &Input, run: &RowRun) {
        let Self {
            request, compute, ..
        } = *self;
        let (slot, split) = (self.tensors.slot, request.split);
        let rows = MatrixRows::of(input, run, split);
        if input.assignment().is_some() && rows.held_out < LEAST_HELD_OUT_ROWS {
            return;
        }
        let extra = self.misses.as_ref().map_or(0, Misses::width);
        let (hessian, held_out, recent) = self.open.entry(run.matrix).or_insert_with(|| {
            let workspace = compute.workspace;
            let held_out = HeldOutSet::new(
                workspace,
                slot.width + extra,
                rows.held_out,
                request.held_out_rows(slot),
            );
            (
                HessianSum::new(workspace, slot.width, extra),
                held_out,
                RecentMisses::default(),
            )
        });
        let (origins, choices) = (&input.origins[run.rows.clone()], input.choices_from(run));
        let misses = self
            .misses
            .as_ref()
            .map(|misses| (misses, misses.factors(&split.sequences, input, run, recent)));
        let write_row = |index: usize, out: &mut [f32]| {
            out[..slot.width].copy_from_slice(input.values().row(run.rows.start + index));
            if let Some((misses, factors)) = &misses {
                misses.write(
                    origins[index],
                    run.matrix,
                    factors[index],
                    &mut out[slot.width..],
                );
            }
            let mut length = choices.get(index).map_or(1.0, |choice| choice.weight);
            if slot.site != Site::Global {
                length *= emphasis(&split.sequences, origins[index] as usize);
            }
            scale_to(length, out, slot.width);
        };
        let fitted = origins.partition_point(|&row| split.is_fitted(row));
        hessian.add(compute, fitted, &write_row);
        held_out.add(origins.len() - fitted, &|index, out| {
            write_row(fitted + index, out)
        });

        if origins.last() == Some(&rows.last)
            && let Some((hessian, held_out, _)) = self.open.remove(&run.matrix)
        {
            let mut inputs = InputStatistics::new(compute, hessian, held_out);
            if let Some(prior) = &self.prior {
                inputs.blend(prior, PRIOR_ROWS_PER_COLUMN * slot.width);
            }
            self.tensors.refine(run.matrix, inputs);
        }
    }
}

impl MatrixRows {
    fn of(input: &Input, run: &RowRun, split: &ChunkSplit) -> Self {
        let Some(assignment) = input.assignment() else {
            return Self {
                held_out: split.held_out_rows(),
                last: split.sequences.rows() as u32 - 1,
            };
        };
        let all = &assignment.by_expert[run.matrix];
        Self {
            held_out: all.len() - all.partition_point(|choice| split.is_fitted(choice.row)),
            last: all[all.len() - 1].row,
        }
    }
}

/// The factor on a row's length. Every later token attends to a sequence's first, so its errors spread to all of them.
fn emphasis(sequences: &Sequences, row: usize) -> f32 {
    let sequence = &sequences.ranges[sequences.owners[row] as usize];
    match row == sequence.start {
        true => (FIRST_TOKEN_SHARE * sequence.len() as f32).max(1.0).sqrt(),
        false => 1.0,
    }
}

/// Scales the row so that its first `width` values have this L2 norm, unless they are nearly zero.
fn scale_to(length: f32, row: &mut [f32], width: usize) {
    vectorized(
        #[inline(always)]
        || {
            let energy = math::sum_of_squares(&row[..width]);
            if energy.is_normal() {
                math::scale(row, length / energy.sqrt());
            }
        },
    );
}
