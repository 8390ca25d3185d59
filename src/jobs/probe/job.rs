//! Takes wave after wave of probes.

use std::collections::BTreeMap;

use super::measure::measure;
use super::rows::ProbeRows;
use super::set::ProbeSet;
use super::view::ProbeView;
use crate::engine::{Hooks, Job, Plan, Snapshot, Step, Wave};
use crate::jobs::checkpoint::StateSnapshot;
use crate::jobs::request::Request;
use crate::jobs::state::{Findings, ProbePayload};
use crate::model::{Demand, Halt, Model, Stage};

pub struct ProbeJob<'a> {
    request: Request<'a>,
    /// The probes, without the sequences that have been skipped.
    set: ProbeSet,
    plan: &'a Plan,
    findings: &'a mut Findings,
    /// A listener for each sequence that is left out for giving NaN or infinity.
    on_skip: &'a dyn Fn(&Halt),
}

impl<'a> ProbeJob<'a> {
    pub fn new(
        request: Request<'a>,
        set: &ProbeSet,
        plan: &'a Plan,
        findings: &'a mut Findings,
        on_skip: &'a dyn Fn(&Halt),
    ) -> Self {
        let set = set.without(&findings.skipped_sequences);
        Self {
            request,
            set,
            plan,
            findings,
            on_skip,
        }
    }

    fn layout(&self, count: usize) -> ProbeRows<'_> {
        ProbeRows::new(&self.set, self.findings.probes.len(), count)
    }
}

impl<'a> Job<'a> for ProbeJob<'a> {
    type Payload = ProbePayload;

    fn model(&self) -> &'a Model {
        self.request.model
    }

    /// No probe reaches the logits through a prediction layer.
    fn stage_count(&self) -> usize {
        self.model().head_stage() + 1
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<ProbePayload>>, Halt> {
        let left = self.set.own.len() - self.findings.probes.len();
        let count = self.set.count_in_wave(self.plan, left);
        if count == 0 {
            return Ok(None);
        }
        let layout = self.layout(count);
        let sequences = layout.sequences(layout.rows_in(0));
        let no_errors = BTreeMap::new();
        let view = ProbeView::new(self.model(), 0, &layout, &no_errors);
        let stream = step.embed(
            &sequences,
            Hooks {
                observers: vec![],
                viewpoint: &view,
            },
        )?;
        let payload = ProbePayload {
            count,
            quant_errors: view.quant_errors(),
            results: vec![],
        };
        Ok(Some(Wave {
            stage: 0,
            sequences,
            stream,
            payload,
        }))
    }

    /// The clean rows are not counted, so the total does not depend on the number of waves.
    fn stage_work(&self, wave: &Wave<ProbePayload>) -> f64 {
        let rows = self.layout(wave.payload.count).rows_in(wave.stage) - self.set.rows();
        rows as f64 * self.set.stage_work[wave.stage]
    }

    fn run_stage(
        &mut self,
        wave: &mut Wave<ProbePayload>,
        stage: Stage,
        step: Step,
    ) -> Result<(), Halt> {
        let model = self.model();
        let layout = self.layout(wave.payload.count);
        let rows = layout.rows_in(wave.stage);
        layout.fork(&mut wave.stream, rows, step.compute.workspace);
        wave.sequences = layout.sequences(rows);

        let view = ProbeView::new(model, wave.stage, &layout, &wave.payload.quant_errors);
        let mut observer = &view;
        let hooks = Hooks {
            observers: vec![&mut observer],
            viewpoint: &view,
        };
        match stage {
            Stage::Layer(layer) => {
                step.run_layer(
                    layer,
                    &wave.sequences,
                    &mut wave.stream,
                    hooks,
                    Demand::Result,
                )?;
                wave.payload.quant_errors = view.quant_errors();
            }
            Stage::Prediction(_) => {}
            Stage::Head(head) => {
                wave.payload.results = step.run(&wave.sequences, hooks, |pass| {
                    if model.has_output_entry() {
                        head.show_inputs(pass, &wave.stream.residual)?;
                    }
                    measure(&layout, &view, head, pass, &wave.stream.residual)
                })?;
            }
        }
        Ok(())
    }

    fn finish_wave(&mut self, wave: Wave<ProbePayload>) {
        self.findings.probes.extend(wave.payload.results);
    }

    fn recover(&mut self, wave: &mut Option<Wave<ProbePayload>>, halt: Halt) -> Result<f64, Halt> {
        let sequences = self.set.sequences.ranges.len();
        let Halt::NotFinite {
            in_weights: false,
            sequence,
            ..
        } = halt
        else {
            return Err(halt);
        };
        if !self.request.skips_bad_chunks || sequences == 1 {
            return Err(halt);
        }
        // Each probe has a copy of the same sequences.
        let skipped = sequence % sequences;
        self.findings.skipped_sequences.push(skipped);
        self.set = self.set.without(&[skipped]);
        *wave = None;
        (self.on_skip)(&halt);
        Ok(self.set.work_left(self.findings.probes.len(), None))
    }

    fn snapshot<'s>(
        &'s self,
        wave: Option<&'s Wave<ProbePayload>>,
    ) -> Option<Box<dyn Snapshot + 's>> {
        Some(Box::new(StateSnapshot {
            model: self.model(),
            findings: self.findings,
            chunk_wave: None,
            probe_wave: wave,
        }))
    }
}
