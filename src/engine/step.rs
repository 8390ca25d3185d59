//! One stage of one wave, as the driver hands it to a job.

use std::ops::Range;

use super::read_ahead::ReadAhead;
use crate::kernels::Compute;
use crate::model::{
    AsStored, Demand, Halt, Layer, Model, Observer, Pass, Sequences, Stream, Viewpoint,
};

/// Hears how a job gets on. Work is counted in tokens through the whole model.
pub trait Monitor {
    /// Adds the work that has been done since the last call.
    fn advance(&self, work: f64);
    /// Sets the work that is left, after a setback.
    fn expect(&self, work: f64);
    fn warn(&self, warning: &str);
}

/// How a job takes part in a pass: who observes the inputs, and which weights the rows see.
pub struct Hooks<'a> {
    pub observers: Vec<&'a mut dyn Observer>,
    pub viewpoint: &'a dyn Viewpoint,
}

impl<'a> Hooks<'a> {
    /// Nobody observes, and all rows see the stored weights.
    pub fn none() -> Self {
        Self::observed_by(vec![])
    }

    pub fn observed_by(observers: Vec<&'a mut dyn Observer>) -> Self {
        Self {
            observers,
            viewpoint: &AsStored,
        }
    }
}

pub struct Step<'a> {
    pub(super) model: &'a Model,
    pub compute: Compute<'a>,
    pub(super) batch_rows: usize,
    /// `None` while a new wave is embedded.
    pub(super) pacer: Option<Pacer<'a>>,
}

/// Keeps the progress and the reading ahead in step with the work inside one stage.
pub(super) struct Pacer<'a> {
    pub stage: usize,
    pub read_ahead: Option<&'a ReadAhead>,
    pub monitor: &'a dyn Monitor,
    pub work: f64,
    /// The share of the work that the monitor has been told of.
    pub reported: f64,
}

impl Step<'_> {
    /// Makes the stream that enters the first stage.
    pub fn embed(self, sequences: &Sequences, hooks: Hooks) -> Result<Stream, Halt> {
        let model = self.model;
        self.run(sequences, hooks, |pass| model.embed(pass))
    }

    /// Takes the stream through a layer. After a halt its residual is as it was.
    pub fn run_layer(
        self,
        layer: &Layer,
        sequences: &Sequences,
        stream: &mut Stream,
        hooks: Hooks,
        demand: Demand,
    ) -> Result<(), Halt> {
        if let Some(residual) =
            self.run(sequences, hooks, |pass| layer.run(pass, stream, demand))?
        {
            stream.residual = residual;
        }
        Ok(())
    }

    /// Does `work` in a pass. Its result is returned only if the model's file has not changed meanwhile.
    pub fn run<T>(
        mut self,
        sequences: &Sequences,
        hooks: Hooks,
        work: impl FnOnce(&mut Pass) -> Result<T, Halt>,
    ) -> Result<T, Halt> {
        let mut observers: Vec<&mut dyn Observer> = vec![];
        for observer in hooks.observers {
            observers.push(observer);
        }
        if let Some(pacer) = &mut self.pacer {
            observers.push(pacer);
        }
        let outcome = work(&mut Pass {
            compute: self.compute,
            batch_rows: self.batch_rows,
            sequences,
            observer: &mut observers,
            viewpoint: hooks.viewpoint,
        });
        // A changed file explains any other halt, so it comes first.
        self.model.check_unchanged()?;
        let result = outcome?;
        if let Some(pacer) = &mut self.pacer {
            pacer.report(1.0);
        }
        Ok(result)
    }
}

impl Pacer<'_> {
    fn report(&mut self, share: f64) {
        self.monitor.advance((share - self.reported) * self.work);
        self.reported = share;
    }
}

impl Observer for Pacer<'_> {
    fn experts(&mut self, shares: Range<f64>) {
        self.report(shares.start);
        if let Some(read_ahead) = self.read_ahead {
            read_ahead.reach_experts(self.stage, shares);
        }
    }
}
