//! Gathers the covariance of each input of a stage, and has a matrix refined as soon as its last row has come.

use std::collections::BTreeMap;
use std::slice;
use std::sync::OnceLock;

use super::needs::judging_rows;
use super::request::{Refinable, RefineRequest};
use super::target::TargetMatrix;
use crate::kernels::{Compute, PrepareRow, Triangle, math, parallel, vectorized};
use crate::model::{Assigned, Halt, Input, Observer, RowRun, Site, Slot};
use crate::rounding::{
    Covariance, DAMPINGS, Evidence, HeldOut, MatrixTask, Outcome, refine_matrices, tune,
};

/// This many matrices of a stack try the dampings, and the others take the median of their choices.
const PILOTS: usize = 3;
/// An expert with fewer held-out rows than this cannot be judged, and keeps its codes.
const LEAST_JUDGING_ROWS: usize = 8;

pub struct RefiningObserver<'a> {
    request: &'a RefineRequest<'a>,
    compute: Compute<'a>,
    slots: Vec<SlotWork<'a>>,
    failure: OnceLock<String>,
}

struct SlotWork<'a> {
    slot: &'a Slot,
    tensors: Vec<TensorWork<'a>>,
    /// These matrices have had some of their rows.
    open: BTreeMap<usize, (Covariance, HeldOut)>,
    /// These have had all, and wait to be refined side by side.
    waiting: Vec<(usize, Evidence)>,
    /// This is the covariance of all rows that the layer's experts share out.
    prior: Option<Triangle>,
}

struct TensorWork<'a> {
    tensor: Refinable<'a>,
    pilot_dampings: Vec<f32>,
    outcome: Outcome,
}

impl<'a> RefiningObserver<'a> {
    pub fn new(request: &'a RefineRequest<'a>, compute: Compute<'a>, stage: usize) -> Self {
        let work_on = |tensor| TensorWork {
            tensor,
            pilot_dampings: vec![],
            outcome: Outcome::default(),
        };
        let slots = request
            .slots()
            .filter(|slot| slot.stage == stage)
            .map(|slot| SlotWork {
                slot,
                tensors: request.refinable(slot).into_iter().map(work_on).collect(),
                open: BTreeMap::new(),
                waiting: vec![],
                prior: None,
            });
        Self {
            request,
            compute,
            slots: slots.collect(),
            failure: OnceLock::new(),
        }
    }

    /// Refines what still waits, and gives each tensor's outcome.
    pub fn finish(mut self) -> Result<Vec<(Refinable<'a>, Outcome)>, Halt> {
        for work in &mut self.slots {
            work.refine_waiting(self.request, self.compute, &self.failure);
        }
        if self.compute.is_stopped() {
            return Err(Halt::Stopped);
        }
        if let Some(failure) = self.failure.take() {
            return Err(Halt::Failed(failure));
        }
        let tensors = self.slots.iter().flat_map(|work| &work.tensors);
        Ok(tensors.map(|work| (work.tensor, work.outcome)).collect())
    }

    fn add_run(&mut self, slot: usize, input: &Input, run: &RowRun) {
        let Self {
            request, compute, ..
        } = *self;
        let split = request.split;
        let work = &mut self.slots[slot];
        let origins = &input.origins[run.rows.clone()];
        let is_fitted = |row: u32| (row as usize) < split.first_held_out_row;
        let mut held_out_rows = split.held_out_rows();
        let mut last_row = split.sequences.rows() as u32 - 1;
        let mut choices: &[Assigned] = &[];
        if let Some(assignment) = input.assignment() {
            let all = &assignment.by_expert[run.matrix];
            held_out_rows = all.len() - all.partition_point(|choice| is_fitted(choice.row));
            last_row = all[all.len() - 1].row;
            if !assignment.weighs_inputs {
                choices = &all[all.partition_point(|choice| choice.row < origins[0])..];
            }
            if held_out_rows < LEAST_JUDGING_ROWS {
                return;
            }
        }

        let width = work.slot.width;
        let (covariance, held_out) = work.open.entry(run.matrix).or_insert_with(|| {
            let workspace = compute.workspace;
            (
                Covariance::new(workspace, width),
                HeldOut::new(workspace, width, held_out_rows, judging_rows(work.slot)),
            )
        });
        let power = power_of(work.slot.site);
        let gate_power = tune("GATE", 1.0);
        let write_row = |index: usize, out: &mut [f32]| {
            out.copy_from_slice(input.values().row(run.rows.start + index));
            weigh(
                out,
                choices
                    .get(index)
                    .map_or(1.0, |choice| choice.weight.abs().powf(gate_power)),
                power,
            );
        };
        let fitted = origins.partition_point(|&row| is_fitted(row));
        covariance.add(compute, fitted, &write_row);
        held_out.add(origins.len() - fitted, &|index, out| {
            write_row(fitted + index, out)
        });

        if origins.last() == Some(&last_row)
            && let Some((covariance, held_out)) = work.open.remove(&run.matrix)
        {
            let mut evidence = Evidence::new(compute, covariance, held_out);
            if let Some(prior) = &work.prior {
                evidence.blend(prior, (tune("PRIOR", 2.0) * width as f32) as usize);
            }
            work.waiting.push((run.matrix, evidence));
            // Pilots go one by one, so that their number does not depend on the threads.
            let is_pilot = work.tensors[0].pilot_dampings.len() < PILOTS;
            if is_pilot || work.waiting.len() == request.matrices_at_once(work.slot) {
                work.refine_waiting(request, compute, &self.failure);
            }
        }
    }
}

fn power_of(site: Site) -> f32 {
    match site {
        Site::Hidden | Site::ExpertHidden => tune("HIDDEN", 0.5),
        _ => tune("POWER", 0.5),
    }
}

fn weigh(row: &mut [f32], gate: f32, power: f32) {
    vectorized(
        #[inline(always)]
        || {
            let energy = math::sum_of_squares(row);
            if energy > 0.0 {
                math::scale(row, gate * energy.powf(-power / 2.0));
            }
        },
    );
}

impl Observer for RefiningObserver<'_> {
    fn input(&mut self, input: &Input) {
        let Some(slot) = self
            .slots
            .iter()
            .position(|work| work.slot.site == input.site)
        else {
            return;
        };
        for run in input.runs() {
            if self.compute.is_stopped() || self.failure.get().is_some() {
                return;
            }
            self.add_run(slot, input, &run);
        }
    }

    fn expert_rows(&mut self, write_row: PrepareRow) {
        let Some(work) = self
            .slots
            .iter_mut()
            .find(|work| work.slot.site == Site::Experts)
        else {
            return;
        };
        let mut covariance = Covariance::new(self.compute.workspace, work.slot.width);
        let power = power_of(Site::Experts);
        covariance.add(
            self.compute,
            self.request.split.first_held_out_row,
            &|row, out| {
                write_row(row, out);
                weigh(out, 1.0, power);
            },
        );
        work.prior = Some(covariance.finish(self.compute));
    }
}

impl SlotWork<'_> {
    fn refine_waiting(
        &mut self,
        request: &RefineRequest,
        compute: Compute,
        failure: &OnceLock<String>,
    ) {
        let waiting = std::mem::take(&mut self.waiting);
        let by_matrix = parallel::map(waiting, |(matrix, evidence)| {
            let mut targets = vec![];
            for work in &self.tensors {
                targets.push(TargetMatrix::new(request, self.slot, work.tensor, matrix, failure));
            }
            let tasks = targets
                .iter()
                .zip(&self.tensors)
                .map(|(matrix, work)| MatrixTask {
                    matrix,
                    dampings: work.dampings(),
                });
            refine_matrices(compute, &evidence, &tasks.collect::<Vec<_>>())
        });
        for results in by_matrix {
            for (work, (damping, outcome)) in self.tensors.iter_mut().zip(results) {
                work.outcome += outcome;
                if work.pilot_dampings.len() < PILOTS {
                    work.pilot_dampings.push(damping);
                    work.pilot_dampings.sort_by(f32::total_cmp);
                    if tune("SHOW", 0.0) > 0.0 {
                        eprintln!(
                            "damping {} {damping} {:.3}",
                            work.tensor.original.name,
                            outcome.after / outcome.before
                        );
                    }
                }
            }
        }
    }
}

impl TensorWork<'_> {
    fn dampings(&self) -> &[f32] {
        if self.pilot_dampings.len() == PILOTS {
            return slice::from_ref(&self.pilot_dampings[PILOTS / 2]);
        }
        if self.tensor.original.name == "token_embd.weight" {
            return &DAMPINGS[..tune("TIED", 1.0) as usize];
        }
        &DAMPINGS[..tune("COUNT", 5.0) as usize]
    }
}
