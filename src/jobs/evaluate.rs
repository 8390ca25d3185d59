//! Evaluating: compares quantized models with their base, a few chunks at a time, so that no logits are stored.
//!
//! The same chunks go through each model in turn, as one wave each. After the last of these, all heads run
//! side by side, one span of the vocabulary at a time.

use std::ops::Range;

use crate::engine::{Job, Needs, Plan, Seams, Step, Wave};
use crate::model::{Demand, Halt, Model, Pass, Sequences, Stage};
use crate::stats::{Predictions, RunningMean, scored_rows};

/// Each mean has one sample per scored token.
#[derive(Clone, Debug, Default)]
pub struct Evaluation {
    pub loss: RunningMean,
    pub divergence: RunningMean,
    /// A sample is 1 if the likeliest token is the base's, and 0 if not.
    pub agreement: RunningMean,
}

pub struct EvaluationJob<'a> {
    /// The base comes first.
    models: &'a [&'a Model],
    chunks: &'a [Vec<u32>],
    plan: &'a Plan,
    /// The models are working on chunks from this one on.
    first_chunk: usize,
    /// Each model that has had those chunks has left its head's input here.
    waiting: Vec<Predictions<'a>>,
    /// The index of the model that is being worked on. After a halt, it is the one at fault.
    pub current: usize,
    /// There is one per model.
    pub results: Vec<Evaluation>,
}

impl<'a> EvaluationJob<'a> {
    pub fn needs(models: &[&Model], tokens: usize) -> Needs {
        let mut needs = Needs::of_model(models[0], tokens);
        for model in &models[1..] {
            let other = Needs::of_model(model, tokens);
            needs.footprint = needs.footprint.then(other.footprint);
            needs.work += other.work;
            needs.model_bytes += other.model_bytes;
            needs.weights += other.weights;
            needs.layers += other.layers;
        }
        // Every head's input is kept until all heads have run.
        for model in models {
            needs.footprint.per_wave_row += model.head.footprint().per_batch_row;
        }
        needs
    }

    pub fn new(models: &'a [&'a Model], chunks: &'a [Vec<u32>], plan: &'a Plan) -> Self {
        let results = vec![Evaluation::default(); models.len()];
        Self {
            models,
            chunks,
            plan,
            first_chunk: 0,
            waiting: vec![],
            current: 0,
            results,
        }
    }

    fn compare(&mut self, pass: &Pass) -> Result<(), Halt> {
        let mut all = std::mem::take(&mut self.waiting);
        let (base, others) = all.split_first_mut().expect("there is a base");
        for span in self.models[0].head.spans() {
            self.current = 0;
            let base_span = base.add_base_span(pass, &span)?;
            for other in &mut *others {
                self.current += 1;
                other.add_span(pass, &span, Some(&base_span))?;
            }
        }
        for (index, predictions) in all.iter().enumerate() {
            self.current = index;
            self.models[index].check_unchanged()?;
            predictions.check_finite(pass.sequences)?;
            let result = &mut self.results[index];
            for (own, base) in predictions.by_row.iter().zip(&all[0].by_row) {
                result.loss.add(own.loss(), 1.0);
                result.divergence.add(own.divergence(base), 1.0);
                result
                    .agreement
                    .add(f64::from(own.top_token == base.top_token), 1.0);
            }
        }
        Ok(())
    }
}

impl<'a> Job<'a> for EvaluationJob<'a> {
    /// A wave holds these chunks.
    type Cargo = Range<usize>;

    fn model(&self) -> &'a Model {
        self.models[self.current]
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<Self::Cargo>>, Halt> {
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
        match stage {
            Stage::Layer(layer) => {
                step.run_layer(layer, sequences, stream, Seams::none(), Demand::Result)
            }
            Stage::Prediction(_) => Ok(()),
            Stage::Head(head) => step.run(sequences, Seams::none(), |pass| {
                let rows = scored_rows(sequences);
                self.waiting.push(match self.current {
                    0 => Predictions::at_once(head, pass, &stream.residual, rows, &|_| {})?,
                    _ => Predictions::in_batches(head, pass, &stream.residual, rows)?,
                });
                if self.waiting.len() == self.models.len() {
                    self.compare(pass)?;
                }
                Ok(())
            }),
        }
    }

    fn finish_wave(&mut self, wave: Wave<Self::Cargo>) {
        self.current = self.waiting.len();
        if self.waiting.is_empty() {
            self.first_chunk = wave.cargo.end;
        }
    }

    fn recover(&mut self, _: &mut Option<Wave<Self::Cargo>>, halt: Halt) -> Result<f64, Halt> {
        Err(halt.renumbered(|sequence| self.first_chunk + sequence))
    }
}
