//! One layer of refining, sublayer by sublayer: first the base's stream, and then those of the files that follow it.

use super::follow::Aim;
use super::observer::RefiningObserver;
use super::request::{Refinable, RefineRequest};
use super::state::RefineState;
use crate::kernels::Matrix;
use crate::model::{Demand, Halt, Layer, Observer, Pass, Slot, Stream, Unobserved};
use crate::rounding::Outcome;

/// A stream on its way through one model's layer. It keeps its residual, so that the layer can run again.
pub struct LayerRun<'a> {
    layer: &'a Layer,
    stream: &'a mut Stream,
    /// The residual after the sublayers so far.
    latest: Option<Matrix>,
}

impl<'a> LayerRun<'a> {
    pub fn new(layer: &'a Layer, stream: &'a mut Stream) -> Self {
        Self {
            layer,
            stream,
            latest: None,
        }
    }

    fn latest(&self) -> &Matrix {
        self.latest.as_ref().unwrap_or(&self.stream.residual)
    }

    fn run(&mut self, index: usize, pass: &mut Pass) -> Result<Matrix, Halt> {
        let Stream { residual, shared } = self.stream;
        let residuals = [&*residual, self.latest.as_ref().unwrap_or(residual)];
        let after = self
            .layer
            .run_sublayer(index, pass, residuals, shared, Demand::Result)?;
        Ok(after.expect("the result is demanded"))
    }

    /// Gives the new residual, unless the layer is empty.
    pub fn finish(self, pass: &mut Pass) -> Option<Matrix> {
        Some(
            self.layer
                .finish(pass, self.latest?, &mut self.stream.shared),
        )
    }
}

/// `followers` has a run of each file's draft, or is empty. A tensor may come with several outcomes, which add up.
pub fn refine_layer<'r>(
    request: &'r RefineRequest<'r>,
    state: &RefineState,
    pass: &mut Pass,
    base: &mut LayerRun,
    followers: &mut [LayerRun],
) -> Result<Vec<(Refinable<'r>, Outcome)>, Halt> {
    let mut outcomes = vec![];
    let Pass {
        compute,
        batch_rows,
        sequences,
        viewpoint,
        ..
    } = *pass;
    for index in 0..base.layer.sublayer_count() {
        let writer = base.layer.writer(index).filter(|_| !followers.is_empty());
        let is_writer =
            |slot: &Slot| writer.is_some_and(|writer| slot.tensors == [writer.weight.tensor]);

        // All other matrices are rounded for the base's inputs, which serve every file.
        let mut observer =
            RefiningObserver::new(request, compute, state, |slot, _| !is_writer(slot));
        let mut observers: Vec<&mut dyn Observer> = vec![&mut observer, &mut *pass.observer];
        let mut observed = Pass {
            compute,
            batch_rows,
            sequences,
            observer: &mut observers,
            viewpoint,
        };
        let after = base.run(index, &mut observed)?;
        outcomes.extend(observer.finish()?);

        for (file, follower) in followers.iter_mut().enumerate() {
            let is_own = |slot: &Slot, tensor: &Refinable| is_writer(slot) && tensor.file == file;
            let mut observer = RefiningObserver::new(request, compute, state, is_own);
            if let Some(writer) = writer.filter(|_| observer.has_work()) {
                let Stream { residual, shared } = &mut *follower.stream;
                let own = follower.latest.as_ref().unwrap_or(residual);
                observer.follow(Aim {
                    writer,
                    compute,
                    sequences,
                    base: [base.latest(), &after],
                    own,
                    routed: vec![],
                });
                let observed = &mut pass.observed_by(&mut observer);
                follower.layer.run_sublayer(
                    index,
                    observed,
                    [residual, own],
                    shared,
                    Demand::InputsOnly,
                )?;
            }
            outcomes.extend(observer.finish()?);
            follower.latest = Some(follower.run(index, &mut pass.observed_by(&mut Unobserved))?);
        }
        base.latest = Some(after);
    }
    Ok(outcomes)
}
