//! Takes all chunks through the base as one wave, and refines each stage's weights on the way.

use std::iter::once;

use super::layer::{LayerRun, refine_layer};
use super::observer::RefiningObserver;
use super::request::{Refinable, RefineRequest};
use super::state::{RefineSnapshot, RefineState, RefineWave};
use crate::engine::{Hooks, Job, Snapshot, Step, Wave};
use crate::model::{Halt, Model, Stage, Stream};
use crate::rounding::Outcome;

pub struct RefineJob<'a> {
    pub request: &'a RefineRequest<'a>,
    pub state: &'a mut RefineState,
    /// Each file's draft as a model, if the files follow the base. It sees new codes as soon as they are written.
    pub drafts: &'a [Model],
}

impl RefineJob<'_> {
    /// Gives the work that is done, and all of it.
    pub fn work(&self) -> (f64, f64) {
        let tokens = self.request.split.sequences.rows() as f64;
        let shares = self.request.base.shares_of_work();
        (
            tokens * shares[..self.state.stages].iter().sum::<f64>(),
            tokens,
        )
    }

    /// Makes a stage count, if no file has changed under it and its rows are safely in the drafts.
    fn commit(&mut self, outcomes: Vec<(Refinable, Outcome)>) -> Result<(), Halt> {
        let request = self.request;
        request.base.check_unchanged()?;
        for file in &request.files {
            file.source().check_unchanged().map_err(Halt::Changed)?;
            file.draft.sync().map_err(Halt::failed)?;
        }
        if let Some((tensor, _)) = outcomes
            .iter()
            .find(|(_, outcome)| !outcome.signal.is_finite())
        {
            return Err(Halt::NotFinite {
                tensor: tensor.quantized.name.clone(),
                in_weights: true,
                sequence: 0,
            });
        }
        for (tensor, outcome) in outcomes {
            let name = tensor.quantized.name.clone();
            if outcome.before.is_finite() {
                *self.state.outcomes[tensor.file].entry(name).or_default() += outcome;
            } else {
                let cause = format!("NaN or infinity in the weights of {name}");
                self.state.failures.insert(tensor.file, cause);
            }
        }
        if self.state.have_all_failed() {
            // `recover` ends the job.
            return Err(Halt::Stopped);
        }
        self.state.stages += 1;
        Ok(())
    }
}

impl<'a> Job<'a> for RefineJob<'a> {
    type Payload = Vec<Stream>;

    fn model(&self) -> &'a Model {
        self.request.base
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<RefineWave>, Halt> {
        if self.state.stages > 0 || self.state.have_all_failed() {
            return Ok(None);
        }
        let base = self.request.base;
        let sequences = self.request.split.sequences.clone();
        let (stream, payload) = step.run(&sequences, Hooks::none(), |pass| {
            // A tied embedding gets its last codes with the head, so no layer can make up for their errors.
            let embed = |draft: &Model| {
                if base.has_tied_embedding() {
                    base.embed(pass)
                } else {
                    draft.embed(pass)
                }
            };
            let followers = self.drafts.iter().map(embed);
            Ok((base.embed(pass)?, followers.collect::<Result<_, _>>()?))
        })?;
        Ok(Some(Wave {
            stage: 0,
            sequences,
            stream,
            payload,
        }))
    }

    fn run_stage(
        &mut self,
        wave: &mut RefineWave,
        stage: Stage<'a>,
        step: Step,
    ) -> Result<(), Halt> {
        let Wave {
            sequences,
            stream,
            payload,
            ..
        } = wave;
        let (request, state) = (self.request, &*self.state);
        let (outcomes, residuals) = match stage {
            Stage::Layer(layer) => step.run(sequences, Hooks::none(), |pass| {
                let mut base = LayerRun::new(layer, stream);
                let layers = self.drafts.iter().map(|draft| &draft.layers[state.stages]);
                let mut followers = Vec::from_iter(
                    layers
                        .zip(&mut *payload)
                        .map(|(layer, stream)| LayerRun::new(layer, stream)),
                );
                let outcomes = refine_layer(request, state, pass, &mut base, &mut followers)?;
                let residuals = once(base).chain(followers).map(|run| run.finish(pass));
                Ok((outcomes, residuals.collect::<Result<_, _>>()?))
            })?,
            Stage::Head(head) => {
                let mut observer = RefiningObserver::new(request, step.compute, state, |_, _| true);
                let hooks = Hooks::observed_by(vec![&mut observer]);
                step.run(sequences, hooks, |pass| {
                    head.show_inputs(pass, &stream.residual)
                })?;
                (observer.finish()?, vec![])
            }
            Stage::Prediction(_) => (vec![], vec![]),
        };
        self.commit(outcomes)?;
        // Until here, the stage could be run again.
        for (stream, residual) in once(stream).chain(payload).zip(residuals) {
            if let Some(residual) = residual {
                stream.residual = residual;
            }
        }
        Ok(())
    }

    fn finish_wave(&mut self, _: RefineWave) {}

    fn recover(&mut self, wave: &mut Option<RefineWave>, halt: Halt) -> Result<f64, Halt> {
        if !self.state.have_all_failed() {
            return Err(halt);
        }
        *wave = None;
        Ok(0.0)
    }

    fn snapshot<'s>(&'s self, wave: Option<&'s RefineWave>) -> Option<Box<dyn Snapshot + 's>> {
        Some(Box::new(RefineSnapshot::of(self.state, wave)))
    }
}
