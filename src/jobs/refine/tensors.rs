//! The tensors that share one input, and the refining of their matrices in turn.

use std::slice;
use std::sync::OnceLock;

use super::request::{Refinable, RefineRequest};
use super::target::TargetMatrix;
use crate::kernels::{Compute, parallel};
use crate::model::{Halt, Slot};
use crate::rounding::{DAMPINGS, Evidence, MatrixTask, Outcome, refine_matrices};

/// This many matrices of a stack try the dampings, and the others take the median of their choices.
const PILOTS: usize = 3;

pub struct SlotTensors<'a> {
    request: &'a RefineRequest<'a>,
    compute: Compute<'a>,
    pub slot: &'a Slot,
    tensors: Vec<TensorWork<'a>>,
    /// These matrices wait to be refined side by side.
    waiting: Vec<(usize, Evidence)>,
    /// This keeps the first failure to write.
    failure: OnceLock<Halt>,
}

struct TensorWork<'a> {
    tensor: Refinable<'a>,
    dampings: &'static [f32],
    /// These are in ascending order.
    pilot_dampings: Vec<f32>,
    outcome: Outcome,
}

impl<'a> SlotTensors<'a> {
    pub fn new(
        request: &'a RefineRequest<'a>,
        compute: Compute<'a>,
        slot: &'a Slot,
        tensors: Vec<Refinable<'a>>,
    ) -> Self {
        let base = request.base;
        // Feedback adds to the error of a row that is looked up, which the trials do not see.
        let is_looked_up = slot.stage == base.head_stage() && base.has_tied_embedding();
        let work_on = |tensor| TensorWork {
            tensor,
            dampings: if is_looked_up {
                &DAMPINGS[..1]
            } else {
                &DAMPINGS
            },
            pilot_dampings: vec![],
            outcome: Outcome::default(),
        };
        Self {
            request,
            compute,
            slot,
            tensors: tensors.into_iter().map(work_on).collect(),
            waiting: vec![],
            failure: OnceLock::new(),
        }
    }

    /// Has this matrix of each tensor refined, now or with later ones.
    pub fn refine(&mut self, matrix: usize, evidence: Evidence) {
        self.waiting.push((matrix, evidence));
        // Pilots go one by one, so that their number does not depend on the threads.
        let is_pilot = self.tensors[0].pilot_dampings.len() < PILOTS;
        if is_pilot || self.waiting.len() == self.request.matrices_at_once(self.slot) {
            self.refine_waiting();
        }
    }

    /// Whether further work would be in vain.
    pub fn has_halted(&self) -> bool {
        self.compute.is_stopped() || self.failure.get().is_some()
    }

    /// Refines what still waits, and gives each tensor's outcome.
    pub fn finish(mut self) -> Result<Vec<(Refinable<'a>, Outcome)>, Halt> {
        self.refine_waiting();
        if self.has_halted() {
            return Err(self.failure.take().unwrap_or(Halt::Stopped));
        }
        Ok(self
            .tensors
            .iter()
            .map(|work| (work.tensor, work.outcome))
            .collect())
    }

    fn refine_waiting(&mut self) {
        let by_matrix = parallel::map(std::mem::take(&mut self.waiting), |(matrix, evidence)| {
            let mut targets = vec![];
            for work in &self.tensors {
                targets.push(TargetMatrix::new(
                    self.request,
                    self.slot,
                    work.tensor,
                    matrix,
                    &self.failure,
                ));
            }
            let tasks = targets
                .iter()
                .zip(&self.tensors)
                .map(|(matrix, work)| MatrixTask {
                    matrix,
                    dampings: work.dampings_to_try(),
                });
            refine_matrices(self.compute, &evidence, &tasks.collect::<Vec<_>>())
        });
        for results in by_matrix {
            for (work, (damping, outcome)) in self.tensors.iter_mut().zip(results) {
                work.outcome += outcome;
                if work.pilot_dampings.len() < PILOTS {
                    work.pilot_dampings.push(damping);
                    work.pilot_dampings.sort_by(f32::total_cmp);
                }
            }
        }
    }
}

impl TensorWork<'_> {
    fn dampings_to_try(&self) -> &[f32] {
        match self.pilot_dampings.len() {
            PILOTS => slice::from_ref(&self.pilot_dampings[PILOTS / 2]),
            _ => self.dampings,
        }
    }
}
