//! Takes all chunks through the base as one wave, and refines each stage's weights on the way.

use super::observer::RefiningObserver;
use super::request::{Refinable, RefineRequest};
use super::state::{RefineSnapshot, RefineState};
use crate::engine::{Hooks, Job, Snapshot, Step, Wave};
use crate::model::{Demand, Halt, Model, Stage};
use crate::rounding::Outcome;

pub struct RefineJob<'a> {
    pub request: &'a RefineRequest<'a>,
    pub state: &'a mut RefineState,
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
                self.state.outcomes[tensor.file].insert(name, outcome);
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
    type Payload = ();

    fn model(&self) -> &'a Model {
        self.request.base
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<()>>, Halt> {
        if self.state.stages > 0 || self.state.have_all_failed() {
            return Ok(None);
        }
        let sequences = self.request.split.sequences.clone();
        Wave::new(step, sequences, ()).map(Some)
    }

    fn run_stage(&mut self, wave: &mut Wave<()>, stage: Stage<'a>, step: Step) -> Result<(), Halt> {
        let Wave {
            sequences, stream, ..
        } = wave;
        let mut observer = RefiningObserver::new(self.request, step.compute, self.state);
        let hooks = Hooks::observed_by(vec![&mut observer]);
        let residual = step.run(sequences, hooks, |pass| match stage {
            Stage::Layer(layer) => layer.run(pass, stream, Demand::Result),
            Stage::Head(head) => head.show_inputs(pass, &stream.residual).map(|()| None),
            Stage::Prediction(_) => Ok(None),
        })?;
        self.commit(observer.finish()?)?;
        // Until here, the stage could be run again.
        if let Some(residual) = residual {
            stream.residual = residual;
        }
        Ok(())
    }

    fn finish_wave(&mut self, _: Wave<()>) {}

    fn recover(&mut self, wave: &mut Option<Wave<()>>, halt: Halt) -> Result<f64, Halt> {
        if !self.state.have_all_failed() {
            return Err(halt);
        }
        *wave = None;
        Ok(0.0)
    }

    fn snapshot<'s>(&'s self, wave: Option<&'s Wave<()>>) -> Option<Box<dyn Snapshot + 's>> {
        Some(Box::new(RefineSnapshot::of(self.state, wave)))
    }
}
