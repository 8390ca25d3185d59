//! The tensors that share one input, and the refining of their matrices in turn.

use std::slice;
use std::sync::OnceLock;

use super::request::{Refinable, RefineRequest, Refinement};
use crate::kernels::{Compute, parallel};
use crate::model::{Halt, Model, Slot};
use crate::quant::Codebook;
use crate::rounding::{
    DAMPINGS, InputStatistics, MatrixTask, Outcome, QuantizedMatrix, refine_matrices,
};

/// Experts of a tensor that try all dampings. The others take the median of their choices.
const PILOTS: usize = 3;

pub struct SlotTensors<'r, 'a> {
    request: &'r RefineRequest<'r>,
    compute: Compute<'a>,
    pub slot: &'r Slot,
    tensors: Vec<TensorWork<'r>>,
    /// The matrices that wait to be refined side by side.
    waiting: Vec<(usize, InputStatistics)>,
    /// The first failure.
    failure: OnceLock<Halt>,
}

struct TensorWork<'a> {
    tensor: Refinable<'a>,
    dampings: &'static [f32],
    /// The dampings that the pilots chose, in ascending order.
    pilot_dampings: Vec<f32>,
    outcome: Outcome,
}

impl<'r, 'a> SlotTensors<'r, 'a> {
    pub fn new(
        request: &'r RefineRequest<'r>,
        compute: Compute<'a>,
        slot: &'r Slot,
        tensors: Vec<Refinable<'r>>,
    ) -> Self {
        let base = request.base;
        // Feedback adds to the error of a row that is looked up, which the trials do not see.
        let is_looked_up = slot.stage == base.head_stage() && base.has_tied_embedding();
        let work_on = |tensor| TensorWork {
            tensor,
            dampings: if is_looked_up {
                &DAMPINGS[..1]
            } else if request.follows {
                // Trials would judge the weights as they are before they move.
                &DAMPINGS[2..]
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
    pub fn refine(&mut self, matrix: usize, inputs: InputStatistics) {
        self.waiting.push((matrix, inputs));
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

    /// Refines what still waits.
    pub fn flush(&mut self) -> Result<(), Halt> {
        self.refine_waiting();
        if self.has_halted() {
            return Err(self.failure.take().unwrap_or(Halt::Stopped));
        }
        Ok(())
    }

    pub fn outcomes(&self) -> impl Iterator<Item = (Refinable<'r>, Outcome)> {
        self.tensors.iter().map(|work| (work.tensor, work.outcome))
    }

    fn refine_waiting(&mut self) {
        let by_matrix = parallel::map(std::mem::take(&mut self.waiting), |(matrix, inputs)| {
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
                    rescales: self.request.follows,
                });
            refine_matrices(self.compute, &inputs, &tasks.collect::<Vec<_>>())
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

/// One matrix of a tensor, as the rounding reads and writes it.
struct TargetMatrix<'a> {
    tensor: Refinable<'a>,
    file: Refinement<'a>,
    base: &'a Model,
    /// The matrix's first row in the tensor.
    first_row: usize,
    rows: usize,
    row_bytes: usize,
    /// The first failure to write.
    failure: &'a OnceLock<Halt>,
}

impl<'a> TargetMatrix<'a> {
    fn new(
        request: &RefineRequest<'a>,
        slot: &Slot,
        tensor: Refinable<'a>,
        matrix: usize,
        failure: &'a OnceLock<Halt>,
    ) -> Self {
        let all_rows = tensor.quantized.rows();
        let rows = all_rows / slot.matrices;
        Self {
            tensor,
            file: request.files[tensor.file],
            base: request.base,
            first_row: matrix * rows,
            rows,
            row_bytes: tensor.quantized.data.bytes().len() / all_rows,
            failure,
        }
    }
}

impl QuantizedMatrix for TargetMatrix<'_> {
    fn codebook(&self) -> Codebook {
        self.tensor.codebook
    }

    fn rows(&self) -> usize {
        self.rows
    }

    fn read_base(&self, row: usize, values: &mut [f32]) {
        let (original, row) = self
            .tensor
            .pair
            .locate(&self.base.gguf, self.first_row + row);
        self.base.read_row(original, row, values);
    }

    fn read_stored(&self, row: usize) -> Vec<u8> {
        let data = &self.tensor.quantized.data;
        let start = (self.first_row + row) * self.row_bytes;
        let bytes = data.bytes()[start..][..self.row_bytes].to_vec();
        self.base.pager.touched(data, start..start + self.row_bytes);
        bytes
    }

    fn write(&self, first_row: usize, bytes: &[u8]) {
        let source = self.file.source();
        let start = (self.first_row + first_row) * self.row_bytes;
        if let Err(error) = self
            .file
            .draft
            .write(source, self.tensor.quantized, start, bytes)
        {
            self.failure.get_or_init(|| Halt::failed(error));
        }
    }
}
