//! The layer loop. It is the only one in the program.

use super::checkpoint::keeper::Checkpoints;
use super::job::{Job, Wave};
use super::plan::Plan;
use super::read_ahead::ReadAhead;
use super::step::{Monitor, Pacer, Step};
use crate::kernels::Compute;
use crate::model::{Halt, Model};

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
        unfinished: &mut Option<Wave<J::Cargo>>,
    ) -> Result<(), Halt> {
        // After one trip, a model that fits in the page cache is in it.
        let mut reads_ahead = true;
        loop {
            if unfinished.is_none() {
                *unfinished = job.next_wave(self.step(job.model(), None))?;
            }
            let Some(wave) = unfinished else {
                return Ok(());
            };
            let outcome = self.run_stages(job, wave, reads_ahead);
            reads_ahead = !self.plan.is_cached;
            if let Err(halt) = outcome {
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
        wave: &mut Wave<J::Cargo>,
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

    fn offer_checkpoint<'model, J: Job<'model>>(&mut self, job: &J, wave: Option<&Wave<J::Cargo>>) {
        if let Some(checkpoints) = &mut self.checkpoints
            && let Some(snapshot) = job.snapshot(wave)
            && let Err(error) = checkpoints.offer(&*snapshot, wave.is_some())
        {
            self.monitor.warn(&format!("{error:#}; the run goes on"));
        }
    }
}
