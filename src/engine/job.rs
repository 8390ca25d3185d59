//! What the driver asks of a job.

use super::checkpoint::container::Snapshot;
use super::step::Step;
use crate::model::{Halt, Model, Sequences, Stage, Stream};

/// Some sequences that go through each stage together, so that its weights are fetched once for all.
pub struct Wave<Cargo> {
    /// This stage runs next.
    pub stage: usize,
    pub sequences: Sequences,
    pub stream: Stream,
    /// This is whatever else the job carries from one stage to the next.
    pub cargo: Cargo,
}

/// A use of the forward pass, such as calibrating. Work is counted in tokens through the whole model.
pub trait Job<'model> {
    type Cargo;

    /// Names the model of the current wave, or of the next if there is none.
    fn model(&self) -> &'model Model;

    /// A wave goes through this many of the model's stages.
    fn stage_count(&self) -> usize {
        self.model().stage_count()
    }

    /// Embeds the next wave, if there is one.
    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<Self::Cargo>>, Halt>;

    /// Gives the work of the wave's next stage.
    fn stage_work(&self, wave: &Wave<Self::Cargo>) -> f64;

    /// Runs the wave's next stage. If that halts, the wave must be left fit to run the stage again.
    fn run_stage(
        &mut self,
        wave: &mut Wave<Self::Cargo>,
        stage: Stage<'model>,
        step: Step,
    ) -> Result<(), Halt>;

    /// Takes in a wave that has been through all stages.
    fn finish_wave(&mut self, wave: Wave<Self::Cargo>);

    /// Decides what follows a halt of the wave. If the job goes on, it returns all the work that is left.
    /// The driver then continues the wave, or starts a new one if the job has dropped it.
    fn recover(&mut self, _wave: &mut Option<Wave<Self::Cargo>>, halt: Halt) -> Result<f64, Halt> {
        Err(halt)
    }

    /// Gives what a checkpoint would hold now, if one is worth writing.
    fn snapshot<'a>(
        &'a self,
        _wave: Option<&'a Wave<Self::Cargo>>,
    ) -> Option<Box<dyn Snapshot + 'a>> {
        None
    }
}
