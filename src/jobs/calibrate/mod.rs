//! Calibrating: the chunks of a text go through the model, and observers sum what they see.

pub mod balancing;
pub mod export;
pub mod job;
mod stage;
