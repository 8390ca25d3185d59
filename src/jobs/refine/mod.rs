//! Refining: rounds the weights of quantized files again, with the covariance of the base's inputs.

pub mod destinations;
pub mod draft;
mod follow;
pub mod job;
pub mod judge;
mod layer;
mod needs;
mod observer;
pub mod request;
pub mod split;
pub mod state;
mod tensors;
