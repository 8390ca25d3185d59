//! The model's second seam: which weights and which routing do these rows see?

use std::ops::Range;

use crate::model::weight::Weight;

/// Lets some rows of the stream see another model than the file holds. By default none does.
pub trait Viewpoint: Sync {
    /// How some rows see one matrix of a weight, if not as it is stored. It is asked after the
    /// observer has seen the product's input, and the answer is dropped when the product is done.
    fn alteration(&self, _weight: &Weight, _matrix: usize) -> Option<Box<dyn Alteration + '_>> {
        None
    }

    /// Whether the products with a sublayer's last weight give zeros.
    fn leaves_out(&self, _weight: &Weight) -> bool {
        false
    }

    /// The row whose choice of experts this row takes. That row must choose for itself.
    fn routed_like(&self, row: usize) -> usize {
        row
    }

    /// The rows of the stream that balances are learned from.
    fn sample(&self) -> Range<usize> {
        0..0
    }

    /// The factors that balance the input of one matrix, without which it is not multiplied in 8 bits. `sample`
    /// has the input's rows among [`Self::sample`].
    fn balance(&self, _weight: &Weight, _matrix: usize, _sample: &[&[f32]]) -> Option<Vec<f32>> {
        None
    }

    /// Whether a quantized weight gets its input in 8 bits, as it does in llama.cpp on a CPU.
    fn rounds_inputs(&self) -> bool {
        false
    }
}

pub trait Alteration: Send + Sync {
    /// The rows of the stream that see the altered weights.
    fn stream_rows(&self) -> Range<usize>;

    /// Changes a row of the weight that has just been decoded. `first_column` is a multiple of 256.
    fn apply(&self, row: usize, first_column: usize, values: &mut [f32]);
}

/// The model as the file holds it.
pub struct AsStored;

impl Viewpoint for AsStored {}

/// The stored model, with llama.cpp's rounding of the inputs.
pub struct WithRoundedInputs;

impl Viewpoint for WithRoundedInputs {
    fn rounds_inputs(&self) -> bool {
        true
    }
}
