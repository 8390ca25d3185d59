//! Probing: how far the logits move when one tensor is quantized coarsely and all others left exact.
//!
//! Many probes share one pass through the model. Each has its own copy of a few short sequences, whose rows
//! alone see the coarse weights.

pub mod coarse;
pub mod job;
mod measure;
pub mod rows;
pub mod set;
mod view;
