//! The model's second seam: which weights and which routing do these rows see?

use std::ops::Range;

use crate::model::weight::Weight;

/// Lets some rows of the stream see another model than the file holds.
pub trait Viewpoint: Sync {
    /// Says how some rows see one matrix of a weight, if not as it is stored. It is asked after the observer
    /// has seen the product's input, and the answer is dropped when the product is done.
    fn alteration(&self, weight: &Weight, matrix: usize) -> Option<Box<dyn Alteration + '_>>;

    /// Names the row whose choice of experts this row takes. That row must choose for itself.
    fn routed_like(&self, row: usize) -> usize;

    /// Whether a quantized weight gets its input in 8 bits, as it does in llama.cpp on a CPU.
    fn rounds_inputs(&self) -> bool {
        false
    }
}

pub trait Alteration: Sync {
    /// These rows of the stream see the altered weights.
    fn stream_rows(&self) -> Range<usize>;

    /// Changes a row of the weight that has just been decoded. `first_column` is a multiple of 256.
    fn apply(&self, row: usize, first_column: usize, values: &mut [f32]);
}

/// Every row sees the stored weights, and chooses its own experts.
pub struct AsStored;

impl Viewpoint for AsStored {
    fn alteration(&self, _: &Weight, _: usize) -> Option<Box<dyn Alteration + '_>> {
        None
    }

    fn routed_like(&self, row: usize) -> usize {
        row
    }
}

/// The same, but with llama.cpp's rounding of the inputs.
pub struct WithRoundedInputs;

impl Viewpoint for WithRoundedInputs {
    fn alteration(&self, _: &Weight, _: usize) -> Option<Box<dyn Alteration + '_>> {
        None
    }

    fn routed_like(&self, row: usize) -> usize {
        row
    }

    fn rounds_inputs(&self) -> bool {
        true
    }
}
