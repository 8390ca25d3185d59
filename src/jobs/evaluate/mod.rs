//! Evaluating: compares quantized models with their base, a few chunks at a time, so that no logits are stored.
//!
//! The same chunks go through each model in turn, as one wave each. After the last of these, all heads run
//! side by side, one span of the vocabulary at a time.

mod state;

use std::ptr;

pub use self::state::EvaluationState;
use crate::engine::{Hooks, Job, Monitor, Needs, Plan, Snapshot, Step, Wave, describe_halt};
use crate::kernels::Matrix;
use crate::model::{
    AsStored, Demand, Halt, Model, Pass, Sequences, Stage, Viewpoint, WithRoundedInputs,
};
use crate::stats::{Evaluation, Predictions, scored_rows};

/// A model, and the way in which it is run.
#[derive(Clone, Copy)]
pub struct ModelRun<'a> {
    pub model: &'a Model,
    /// Whether activations are rounded to 8 bits, as llama.cpp does on a CPU.
    pub rounds_inputs: bool,
}

impl<'a> ModelRun<'a> {
    pub fn weights_only(model: &'a Model) -> Self {
        Self {
            model,
            rounds_inputs: false,
        }
    }

    fn viewpoint(self) -> &'static dyn Viewpoint {
        if self.rounds_inputs {
            &WithRoundedInputs
        } else {
            &AsStored
        }
    }
}

#[derive(Clone, Copy)]
pub struct EvaluationRequest<'a> {
    /// The runs to compare, the base's first.
    pub runs: &'a [ModelRun<'a>],
    pub chunks: &'a [Vec<u32>],
    /// The positions to score in each chunk, in place of its second half.
    pub positions: Option<&'a [Vec<u32>]>,
    /// Chunks of the text before these, by which messages number them.
    pub chunks_before: usize,
    /// Whether a chunk on which the base gives NaN or infinity is left out, rather than ending the job.
    pub skips_bad_chunks: bool,
}

impl EvaluationRequest<'_> {
    pub fn needs(&self) -> Needs {
        let tokens = self.chunks.iter().map(Vec::len).sum();
        let mut needs = Needs::of_model(self.runs[0].model, tokens);
        for run in &self.runs[1..] {
            let mut other = Needs::of_model(run.model, tokens);
            if run.rounds_inputs {
                // An input and its rounded copy exist together. The weights are those of another run.
                other.footprint.per_wave_row *= 2;
                other.footprint.per_batch_row *= 2;
                other.model_bytes = 0;
            }
            needs.footprint = needs.footprint.then(other.footprint);
            needs.work += other.work;
            needs.model_bytes += other.model_bytes;
            needs.weights += other.weights;
            needs.layers += other.layers;
        }
        // Every run keeps its residual stream and its head's input until all heads have run.
        for ModelRun { model, .. } in self.runs {
            needs.footprint.per_wave_row +=
                residual_width(model) * size_of::<f32>() + model.head.footprint().per_batch_row;
            needs.fixed_bytes += self.result_bytes();
        }
        needs
    }

    /// Bounds the size of a checkpoint in a group of so many rows.
    pub fn checkpoint_bytes(&self, rows: usize) -> usize {
        let of_run = |run: &ModelRun| {
            rows * run.model.stream_widths().sum::<usize>() * size_of::<f32>() + self.result_bytes()
        };
        self.runs.iter().map(of_run).sum()
    }

    fn result_bytes(&self) -> usize {
        let tokens = |lists: &[Vec<u32>]| lists.iter().map(Vec::len).sum::<usize>();
        let scored = self.positions.map_or(tokens(self.chunks) / 2, tokens);
        Evaluation::bytes(scored, self.chunks.len())
    }

    /// Describes a halt whose sequence is one of the chunks.
    pub fn describe(&self, halt: &Halt) -> String {
        describe_halt(halt, |chunk| {
            format!("chunk {}", self.chunks_before + chunk + 1)
        })
    }
}

fn residual_width(model: &Model) -> usize {
    model.stream_widths().next().expect("there is a residual")
}

pub struct EvaluationJob<'a, 's> {
    request: EvaluationRequest<'a>,
    plan: &'s Plan,
    state: &'s mut EvaluationState,
    monitor: &'s dyn Monitor,
    /// The index of the run that a halt would come from.
    current: usize,
}

impl<'a, 's> EvaluationJob<'a, 's> {
    pub fn new(
        request: EvaluationRequest<'a>,
        plan: &'s Plan,
        state: &'s mut EvaluationState,
        monitor: &'s dyn Monitor,
    ) -> Self {
        Self {
            current: state.next_run(),
            request,
            plan,
            state,
            monitor,
        }
    }

    /// Runs all heads. `last` is the residual stream of the run that has just finished its layers.
    fn compare(&mut self, pass: &mut Pass, last: &Matrix) -> Result<(), Halt> {
        let runs = self.request.runs;
        let running = self.state.running();
        let residuals = self.state.waiting.iter().chain([last]);
        let rows = self.scored_rows(pass.sequences);
        let mut all = vec![];
        for (&index, residual) in running.iter().zip(residuals) {
            self.current = index;
            pass.viewpoint = runs[index].viewpoint();
            let head = &runs[index].model.head;
            let rows = rows.clone();
            all.push(match index {
                0 => Predictions::at_once(head, pass, residual, rows, &|_| {})?,
                _ => Predictions::in_batches(head, pass, residual, rows)?,
            });
        }

        let (base, others) = all.split_first_mut().expect("there is a base");
        for span in runs[0].model.head.spans() {
            self.current = 0;
            pass.viewpoint = &AsStored;
            let base_span = base.add_base_span(pass, &span)?;
            for (&index, other) in running[1..].iter().zip(&mut *others) {
                self.current = index;
                pass.viewpoint = runs[index].viewpoint();
                other.add_span(pass, &span, Some(&base_span))?;
            }
        }
        for (&index, predictions) in running.iter().zip(&all) {
            self.current = index;
            runs[index].model.check_unchanged()?;
            predictions.check_finite(pass.sequences)?;
        }
        // Until here, the stage could be run again.
        let members = self.state.members();
        for (result, predictions) in self.state.results.iter_mut().flatten().zip(&all) {
            for (index, &row) in rows.iter().enumerate() {
                let chunk = members[pass.sequences.owners[row as usize] as usize];
                result.add(chunk, &predictions.by_row[index], &all[0].by_row[index]);
            }
        }
        Ok(())
    }

    /// Lists the rows to score among those of the group's `sequences`.
    fn scored_rows(&self, sequences: &Sequences) -> Vec<u32> {
        let Some(positions) = self.request.positions else {
            return scored_rows(sequences);
        };
        let mut rows = vec![];
        for (chunk, range) in self.state.members().into_iter().zip(&sequences.ranges) {
            rows.extend(
                positions[chunk]
                    .iter()
                    .map(|place| range.start as u32 + place),
            );
        }
        rows
    }

    /// Leaves out the current run and any later one of its model.
    fn leave_out_model(&mut self, halt: &Halt) {
        for (index, run) in self.request.runs.iter().enumerate().skip(self.current) {
            if ptr::eq(run.model, self.model()) {
                self.state.results[index] = Err(halt.clone());
            }
        }
    }

    /// Goes back to the base, with a new group from the first chunk that is not done.
    fn restart_group(&mut self) {
        self.state.waiting.clear();
        self.current = 0;
    }

    /// Chooses the next group of chunks that has a token to score, if there is one.
    fn choose_group(&mut self) -> bool {
        for group in self.plan.waves(self.request.chunks, self.state.group.start) {
            self.state.group = group;
            if !self
                .scored_rows(&self.state.sequences(&self.request))
                .is_empty()
            {
                return true;
            }
        }
        false
    }
}

impl<'a> Job<'a> for EvaluationJob<'a, '_> {
    type Payload = ();

    fn model(&self) -> &'a Model {
        self.request.runs[self.current].model
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<()>>, Halt> {
        if self.state.running().len() == 1 || (self.current == 0 && !self.choose_group()) {
            return Ok(None);
        }
        let sequences = self.state.sequences(&self.request);
        Wave::new(step, sequences, ()).map(Some)
    }

    fn run_stage(&mut self, wave: &mut Wave<()>, stage: Stage<'a>, step: Step) -> Result<(), Halt> {
        let Wave {
            sequences, stream, ..
        } = wave;
        let hooks = Hooks {
            observers: vec![],
            viewpoint: self.request.runs[self.current].viewpoint(),
        };
        match stage {
            Stage::Layer(layer) => step.run_layer(layer, sequences, stream, hooks, Demand::Result),
            Stage::Prediction(_) => Ok(()),
            Stage::Head(_) => step.run(sequences, hooks, |pass| match self.state.is_last_run() {
                true => self.compare(pass, &stream.residual),
                false => Ok(()),
            }),
        }
    }

    fn finish_wave(&mut self, wave: Wave<()>) {
        if self.state.is_last_run() {
            self.state.group.start = self.state.group.end;
            return self.restart_group();
        }
        self.state.waiting.push(wave.stream.residual);
        self.current = self.state.next_run();
        if let Err(halt) = self.model().check_unchanged() {
            // The embedding would meet this change too, but a halt there ends the job.
            self.leave_out_model(&halt);
            self.restart_group();
        }
    }

    fn recover(&mut self, wave: &mut Option<Wave<()>>, halt: Halt) -> Result<f64, Halt> {
        let halt = halt.renumbered(|sequence| self.state.members()[sequence]);
        match halt {
            Halt::Stopped => return Err(halt),
            _ if self.current > 0 => self.leave_out_model(&halt),
            Halt::NotFinite {
                in_weights: false,
                sequence: chunk,
                ..
            } if self.request.skips_bad_chunks => {
                self.state.skipped.insert(chunk);
                let cause = self.request.describe(&halt);
                self.monitor
                    .warn(&format!("{cause}; that chunk is skipped"));
            }
            _ => return Err(halt),
        }
        self.restart_group();
        *wave = None;
        Ok(self.state.work_left(&self.request, None))
    }

    fn snapshot<'w>(&'w self, wave: Option<&'w Wave<()>>) -> Option<Box<dyn Snapshot + 'w>> {
        if self.state.group.start == self.request.chunks.len() {
            return None;
        }
        Some(Box::new(self.state.snapshot(&self.request, wave)))
    }
}
