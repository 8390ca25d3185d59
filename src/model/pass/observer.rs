//! The model's first seam: who observes this input?

use std::ops::Range;

use super::input::Input;
use crate::kernels::Matrix;

/// Sees what goes through one stage, and cannot change it.
pub trait Observer {
    /// Sees an input before any weight is multiplied with it. Each row of a site comes once, in order.
    fn input(&mut self, _input: &Input) {}

    /// Learns which of the layer's experts run next, on a scale from 0 to 1.
    fn experts(&mut self, _shares: Range<f64>) {}

    /// Sees the residual stream as it entered a layer, and after each of the layer's sublayers.
    fn residuals(&mut self, _states: &[&Matrix]) {}
}

/// The observer of a pass that nobody looks at.
pub struct Unobserved;

impl Observer for Unobserved {}

/// Several observers see the same things in turn.
impl Observer for Vec<&mut dyn Observer> {
    fn input(&mut self, input: &Input) {
        self.iter_mut().for_each(|observer| observer.input(input));
    }

    fn experts(&mut self, shares: Range<f64>) {
        self.iter_mut()
            .for_each(|observer| observer.experts(shares.clone()));
    }

    fn residuals(&mut self, states: &[&Matrix]) {
        self.iter_mut()
            .for_each(|observer| observer.residuals(states));
    }
}
