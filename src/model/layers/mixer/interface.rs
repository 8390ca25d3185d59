//! What a sublayer needs of its mixer.

use crate::kernels::Matrix;
use crate::model::footprint::Footprint;
use crate::model::layers::norm::Normed;
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::stream::Batch;

pub trait Mixer: Send + Sync {
    /// Counts the multiply-adds for one token in a sequence of `context`. Those in `f32` count twice.
    fn work(&self, context: usize) -> f64;

    /// Bounds the memory that [`Self::run`] takes besides its input.
    fn footprint(&self, context: usize) -> Footprint;

    /// Maps the batch's rows of `x` to rows of the same width. `shared` is that of the stream.
    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt>;
}
