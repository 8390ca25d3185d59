//! The model's first seam: who observes this input?

use std::ops::Range;

use super::Input;
use crate::kernels::{Matrix, PrepareRow, math};

/// The residual stream between two sublayers.
#[derive(Clone, Copy)]
pub struct ResidualState<'a> {
    pub streams: &'a Matrix, // (rows, streams, width), and perhaps a few carried weights
    /// Earlier parts of the residual that some models set aside.
    pub saved: &'a [Matrix], // each (rows, width)
}

impl ResidualState<'_> {
    /// Adds up one row's streams and saved parts. Sublayers add to that sum as they do to a single stream.
    pub fn write_sum(&self, row: usize, out: &mut [f32]) {
        let (first, others) = self.streams.row(row).split_at(out.len());
        out.copy_from_slice(first);
        let saved = self.saved.iter().map(|saved| saved.row(row));
        for part in others.chunks_exact(out.len()).chain(saved) {
            math::add_scaled(out, part, 1.0);
        }
    }
}

/// Sees what goes through one stage, and cannot change it.
pub trait Observer {
    /// Sees an input before any weight is multiplied with it. Each row of a site comes once, in order.
    fn input(&mut self, _input: &Input) {}

    /// Gets a function that writes any row of the stream as the experts' input, before routing.
    fn expert_rows(&mut self, _write_row: PrepareRow) {}

    /// Gets the experts that run next, as a range of shares of the layer's experts from 0 to 1.
    fn experts(&mut self, _shares: Range<f64>) {}

    /// Sees the residual stream as it entered a layer, and after each of the layer's sublayers.
    fn residuals(&mut self, _states: &[ResidualState]) {}
}

/// The observer that ignores everything.
pub struct Unobserved;

impl Observer for Unobserved {}

/// Several observers see the same things in turn.
impl Observer for Vec<&mut dyn Observer> {
    fn input(&mut self, input: &Input) {
        self.iter_mut().for_each(|observer| observer.input(input));
    }

    fn expert_rows(&mut self, write_row: PrepareRow) {
        self.iter_mut()
            .for_each(|observer| observer.expert_rows(write_row));
    }

    fn experts(&mut self, shares: Range<f64>) {
        self.iter_mut()
            .for_each(|observer| observer.experts(shares.clone()));
    }

    fn residuals(&mut self, states: &[ResidualState]) {
        self.iter_mut()
            .for_each(|observer| observer.residuals(states));
    }
}
