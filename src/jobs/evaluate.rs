//! Evaluating: compares quantized models with their base, a few chunks at a time, so that no logits are stored.
//!
//! The same chunks go through each model in turn, as one wave each. After the last of these, all heads run
//! side by side, one span of the vocabulary at a time.

use std::ops::Range;

use crate::engine::{Job, Needs, Plan, Seams, Step, Wave};
use crate::model::{
    AsStored, Demand, Halt, Model, Pass, Sequences, Stage, Viewpoint, WithRoundedInputs,
};
use crate::stats::{Evaluation, Predictions, scored_rows};

/// A model, and the way in which it is run.
#[derive(Clone, Copy)]
pub struct Contestant<'a> {
    pub model: &'a Model,
    /// Whether activations are rounded to 8 bits, as llama.cpp does on a CPU.
    pub rounds_inputs: bool,
}

impl<'a> Contestant<'a> {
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

    fn seams<'s>(self) -> Seams<'s> {
        Seams {
            observers: vec![],
            viewpoint: self.viewpoint(),
        }
    }
}

pub struct EvaluationJob<'a> {
    /// The base comes first.
    contestants: &'a [Contestant<'a>],
    chunks: &'a [Vec<u32>],
    plan: &'a Plan,
    /// The models are working on chunks from this one on.
    first_chunk: usize,
    /// Each model that has had those chunks has left its head's input here.
    waiting: Vec<Predictions<'a>>,
    /// The index of the contestant that is being worked on.
    current: usize,
    /// Each contestant's figures, or the halt for which it was left out. Only the base's halt ends the job.
    pub results: Vec<Result<Evaluation, Halt>>,
}

impl<'a> EvaluationJob<'a> {
    pub fn needs(contestants: &[Contestant], tokens: usize) -> Needs {
        let mut needs = Needs::of_model(contestants[0].model, tokens);
        for contestant in &contestants[1..] {
            let mut other = Needs::of_model(contestant.model, tokens);
            if contestant.rounds_inputs {
                // An input and its rounded copy exist together. The weights are those of another contestant.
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
        // Every head's input is kept until all heads have run.
        for contestant in contestants {
            needs.footprint.per_wave_row += contestant.model.head.footprint().per_batch_row;
            needs.fixed_bytes += Evaluation::bytes(tokens);
        }
        needs
    }

    pub fn new(contestants: &'a [Contestant<'a>], chunks: &'a [Vec<u32>], plan: &'a Plan) -> Self {
        let results = vec![Ok(Evaluation::default()); contestants.len()];
        Self {
            contestants,
            chunks,
            plan,
            first_chunk: 0,
            waiting: vec![],
            current: 0,
            results,
        }
    }

    /// Lists the contestants that have not been left out.
    fn running(&self) -> Vec<usize> {
        (0..self.results.len())
            .filter(|&index| self.results[index].is_ok())
            .collect()
    }

    fn compare(&mut self, pass: &mut Pass) -> Result<(), Halt> {
        let running = self.running();
        let mut all = std::mem::take(&mut self.waiting);
        let (base, others) = all.split_first_mut().expect("there is a base");
        for span in self.contestants[0].model.head.spans() {
            self.current = 0;
            pass.viewpoint = &AsStored;
            let base_span = base.add_base_span(pass, &span)?;
            for (&index, other) in running[1..].iter().zip(&mut *others) {
                self.current = index;
                pass.viewpoint = self.contestants[index].viewpoint();
                other.add_span(pass, &span, Some(&base_span))?;
            }
        }
        for (&index, predictions) in running.iter().zip(&all) {
            self.current = index;
            self.contestants[index].model.check_unchanged()?;
            predictions.check_finite(pass.sequences)?;
        }
        // Until here, these chunks could be run again.
        for (result, predictions) in self.results.iter_mut().flatten().zip(&all) {
            for (own, base) in predictions.by_row.iter().zip(&all[0].by_row) {
                result.add(own, base);
            }
        }
        Ok(())
    }

    /// Leaves out the current contestant and any later one of its model. The others start these chunks again.
    fn leave_out(&mut self, halt: Halt) {
        for index in self.current..self.contestants.len() {
            if std::ptr::eq(self.contestants[index].model, self.model()) {
                self.results[index] = Err(halt.clone());
            }
        }
        self.waiting.clear();
        self.current = 0;
    }
}

impl<'a> Job<'a> for EvaluationJob<'a> {
    /// A wave holds these chunks.
    type Cargo = Range<usize>;

    fn model(&self) -> &'a Model {
        self.contestants[self.current].model
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<Self::Cargo>>, Halt> {
        if self.running().len() == 1 {
            return Ok(None);
        }
        for chunks in self.plan.waves(self.chunks, self.first_chunk) {
            let sequences = Sequences::new(&self.chunks[chunks.clone()]);
            if !scored_rows(&sequences).is_empty() {
                self.first_chunk = chunks.start;
                let stream = step.embed(&sequences, Seams::none())?;
                return Ok(Some(Wave {
                    stage: 0,
                    sequences,
                    stream,
                    cargo: chunks,
                }));
            }
        }
        Ok(None)
    }

    fn stage_work(&self, wave: &Wave<Self::Cargo>) -> f64 {
        wave.stream.rows() as f64 * self.model().shares_of_work()[wave.stage]
    }

    fn run_stage(
        &mut self,
        wave: &mut Wave<Self::Cargo>,
        stage: Stage<'a>,
        step: Step,
    ) -> Result<(), Halt> {
        let Wave {
            sequences, stream, ..
        } = wave;
        let seams = self.contestants[self.current].seams();
        match stage {
            Stage::Layer(layer) => step.run_layer(layer, sequences, stream, seams, Demand::Result),
            Stage::Prediction(_) => Ok(()),
            Stage::Head(head) => step.run(sequences, seams, |pass| {
                let rows = scored_rows(sequences);
                self.waiting.push(match self.current {
                    0 => Predictions::at_once(head, pass, &stream.residual, rows, &|_| {})?,
                    _ => Predictions::in_batches(head, pass, &stream.residual, rows)?,
                });
                if self.waiting.len() == self.running().len() {
                    self.compare(pass)?;
                }
                Ok(())
            }),
        }
    }

    fn finish_wave(&mut self, wave: Wave<Self::Cargo>) {
        self.current = self.running()[self.waiting.len()];
        if self.waiting.is_empty() {
            self.first_chunk = wave.cargo.end;
        } else if let Err(halt) = self.model().check_unchanged() {
            // The embedding would meet this change too, but a halt there ends the job.
            self.leave_out(halt);
        }
    }

    fn recover(&mut self, wave: &mut Option<Wave<Self::Cargo>>, halt: Halt) -> Result<f64, Halt> {
        let halt = halt.renumbered(|sequence| self.first_chunk + sequence);
        if self.current == 0 || halt == Halt::Stopped {
            return Err(halt);
        }
        self.leave_out(halt);
        *wave = None;
        let tokens: usize = self.chunks[self.first_chunk..].iter().map(Vec::len).sum();
        Ok((tokens * self.running().len()) as f64)
    }
}
