//! One layer of refining, sublayer by sublayer: first the base's stream, and then those of the files that follow it.

use super::follow::Misses;
use super::observer::RefiningObserver;
use super::request::{Refinable, RefineRequest};
use super::state::RefineState;
use crate::kernels::{Arithmetic, Compute, Matrix};
use crate::model::{
    Halt, KeptInputs, Layer, Observer, Pass, Slot, Stream, Unobserved, Without, Writer,
};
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

    /// Takes the stream through one sublayer, and gives its residual.
    fn run(&mut self, index: usize, pass: &mut Pass) -> Result<&mut Matrix, Halt> {
        let Stream { residual, shared } = self.stream;
        let residuals = [&*residual, self.latest.as_ref().unwrap_or(residual)];
        let after = self.layer.run_sublayer(index, pass, residuals, shared)?;
        Ok(self.latest.insert(after))
    }

    /// The same for a draft, whose writer is rounded on the way, so that the residual comes near to the base's `target`.
    /// `writer` is the base's.
    fn follow<'r: 'o, 'o>(
        &mut self,
        index: usize,
        pass: &Pass,
        (writer, target): (Writer<'o>, &Matrix),
        observer: &mut RefiningObserver<'r, 'o>,
    ) -> Result<(), Halt> {
        let own_weight = self
            .layer
            .writer(index)
            .expect("a draft has the base's layout")
            .weight;
        let mut inputs = KeptInputs::new(pass, own_weight, writer.uses)?;
        let mut without_writer = Pass {
            viewpoint: &Without(own_weight),
            ..pass.observed_by(&mut inputs)
        };
        let own = self.run(index, &mut without_writer)?;

        observer.follow(Misses::new(pass, writer, &inputs, [target, own])?);
        // A Hessian takes the values as they are, and in `f32` an input is not rounded.
        let compute = Compute {
            arithmetic: Arithmetic::F32,
            ..pass.compute
        };
        let mut unobserved = Unobserved;
        let unrounded = Pass {
            compute,
            ..pass.observed_by(&mut unobserved)
        };
        inputs.replay(&unrounded, |input| {
            observer.input(input);
            Ok(())
        })?;
        observer.flush()?;
        // The draft now has the new codes.
        inputs.replay(pass, |input| {
            pass.add_products(input, own_weight, |weight| weight * writer.scale, own)
        })
    }

    /// Gives the new residual, unless the layer is empty.
    pub fn finish(self, pass: &mut Pass) -> Result<Option<Matrix>, Halt> {
        let finish = |end| self.layer.finish(pass, end, &mut self.stream.shared);
        self.latest.map(finish).transpose()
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
    let compute = pass.compute;
    for index in 0..base.layer.sublayer_count() {
        let writer = base.layer.writer(index).filter(|_| !followers.is_empty());
        let is_writer =
            |slot: &Slot| writer.is_some_and(|writer| slot.tensors == [writer.weight.tensor]);

        // All other matrices are rounded for the base's inputs, which serve every file.
        let mut observer =
            RefiningObserver::new(request, compute, state, |slot, _| !is_writer(slot));
        let mut observers: Vec<&mut dyn Observer> = vec![&mut observer, &mut *pass.observer];
        let target = base.run(
            index,
            &mut Pass {
                observer: &mut observers,
                ..*pass
            },
        )?;
        outcomes.extend(observer.finish()?);

        for (file, follower) in followers.iter_mut().enumerate() {
            let is_own = |slot: &Slot, tensor: &Refinable| is_writer(slot) && tensor.file == file;
            let mut observer = RefiningObserver::new(request, compute, state, is_own);
            match writer.filter(|_| observer.has_work()) {
                Some(writer) => follower.follow(index, pass, (writer, target), &mut observer)?,
                None => _ = follower.run(index, &mut pass.observed_by(&mut Unobserved))?,
            }
            outcomes.extend(observer.finish()?);
        }
    }
    Ok(outcomes)
}
