//! The program's one layer loop, and what it asks of a job.

use std::ptr;

use super::checkpoint::{Checkpoints, Snapshot};
use super::plan::Plan;
use super::read_ahead::ReadAhead;
use super::step::{Hooks, Monitor, Pacer, Step};
use crate::kernels::Compute;
use crate::model::{Halt, Model, Sequences, Stage, Stream};

/// Some sequences that go through each stage together, so that its weights are fetched once for all.
pub struct Wave<Payload> {
    /// The stage that runs next.
    pub stage: usize,
    pub sequences: Sequences,
    pub stream: Stream,
    /// Whatever else the job carries from one stage to the next.
    pub payload: Payload,
}

impl<Payload> Wave<Payload> {
    /// Embeds the sequences for the first stage.
    pub fn new(step: Step, sequences: Sequences, payload: Payload) -> Result<Self, Halt> {
        Ok(Self {
            stage: 0,
            stream: step.embed(&sequences, Hooks::none())?,
            sequences,
            payload,
        })
    }
}

/// A use of the forward pass, such as calibrating. Work is counted in tokens through the whole model.
pub trait Job<'model> {
    type Payload;

    /// The model of the current wave, or of the next if there is none.
    fn model(&self) -> &'model Model;

    /// How many of the model's stages a wave goes through.
    fn stage_count(&self) -> usize {
        self.model().stage_count()
    }

    /// Embeds the next wave, if there is one.
    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<Self::Payload>>, Halt>;

    /// Gives the work of the wave's next stage.
    fn stage_work(&self, wave: &Wave<Self::Payload>) -> f64 {
        wave.stream.rows() as f64 * self.model().shares_of_work()[wave.stage]
    }

    /// Runs the wave's next stage. If that halts, the wave must be left fit to run the stage again.
    fn run_stage(
        &mut self,
        wave: &mut Wave<Self::Payload>,
        stage: Stage<'model>,
        step: Step,
    ) -> Result<(), Halt>;

    /// Takes in a wave that has been through all stages.
    fn finish_wave(&mut self, wave: Wave<Self::Payload>);

    /// Decides what follows a halt of the wave. If the job goes on, it returns all the work that is left.
    /// The driver then continues the wave, or starts a new one if the job has dropped it.
    fn recover(
        &mut self,
        _wave: &mut Option<Wave<Self::Payload>>,
        halt: Halt,
    ) -> Result<f64, Halt> {
        Err(halt)
    }

    /// Gives what a checkpoint would hold now, if one is worth writing.
    fn snapshot<'a>(
        &'a self,
        _wave: Option<&'a Wave<Self::Payload>>,
    ) -> Option<Box<dyn Snapshot + 'a>> {
        None
    }
}

pub struct Driver<'a> {
    pub plan: &'a Plan,
    pub compute: Compute<'a>,
    pub monitor: &'a dyn Monitor,
    pub checkpoints: Option<&'a mut Checkpoints>,
}

impl Driver<'_> {
    /// Runs the job to its end, starting with the `unfinished` wave if there is one. After a halt, that is
    /// the wave as its last finished stage left it.
    pub fn run<'model, J: Job<'model>>(
        &mut self,
        job: &mut J,
        unfinished: &mut Option<Wave<J::Payload>>,
    ) -> Result<(), Halt> {
        // Models that fit in the page cache are in it after their first wave.
        let mut cached: Vec<&Model> = vec![];
        loop {
            if unfinished.is_none() {
                *unfinished = job.next_wave(self.step(job.model(), None))?;
            }
            let Some(wave) = unfinished else {
                return Ok(());
            };
            let reads_ahead = !cached.iter().any(|&model| ptr::eq(model, job.model()));
            if reads_ahead && self.plan.is_cached {
                cached.push(job.model());
            }
            if let Err(halt) = self.run_stages(job, wave, reads_ahead) {
                let work_left = job.recover(unfinished, halt)?;
                self.monitor.expect(work_left);
            } else if let Some(wave) = unfinished.take() {
                job.finish_wave(wave);
                self.offer_checkpoint(job, None);
            }
        }
    }

    fn run_stages<'model, J: Job<'model>>(
        &mut self,
        job: &mut J,
        wave: &mut Wave<J::Payload>,
        reads_ahead: bool,
    ) -> Result<(), Halt> {
        let model = job.model();
        let read_ahead =
            reads_ahead.then(|| ReadAhead::start(model, wave.stage, self.plan.read_ahead));
        for stage in model.stages().take(job.stage_count()).skip(wave.stage) {
            if self.compute.is_stopped() {
                return Err(Halt::Stopped);
            }
            if let Some(read_ahead) = &read_ahead {
                read_ahead.reach_stage(wave.stage);
            }
            let pacer = Pacer {
                stage: wave.stage,
                read_ahead: read_ahead.as_ref(),
                monitor: self.monitor,
                work: job.stage_work(wave),
                reported: 0.0,
            };
            job.run_stage(wave, stage, self.step(model, Some(pacer)))?;
            wave.stage += 1;
            if wave.stage < job.stage_count() {
                self.offer_checkpoint(job, Some(wave));
            }
        }
        Ok(())
    }

    fn step<'s>(&'s self, model: &'s Model, pacer: Option<Pacer<'s>>) -> Step<'s> {
        Step {
            model,
            compute: self.compute,
            batch_rows: self.plan.batch_rows,
            pacer,
        }
    }

    fn offer_checkpoint<'model, J: Job<'model>>(
        &mut self,
        job: &J,
        wave: Option<&Wave<J::Payload>>,
    ) {
        if let Some(checkpoints) = &mut self.checkpoints
            && let Some(snapshot) = job.snapshot(wave)
            && let Err(error) = checkpoints.offer(&*snapshot, wave.is_some())
        {
            self.monitor.warn(&format!("{error:#}; the run goes on"));
        }
    }
}

/// Says why a pass ended. `place` names a sequence.
pub fn describe_halt(halt: &Halt, place: impl Fn(usize) -> String) -> String {
    match halt {
        Halt::Stopped => "the run was stopped".into(),
        Halt::Changed(change) => change.to_string(),
        Halt::Failed(cause) => cause.clone(),
        Halt::NotFinite {
            tensor,
            in_weights,
            sequence,
        } => {
            let part = if *in_weights { "weights" } else { "input" };
            let place = place(*sequence);
            format!("NaN or infinity in the {part} of {tensor}, in {place}")
        }
    }
}
