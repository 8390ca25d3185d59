//! Blends: the ways in which a model with several residual streams makes one vector of them.

pub mod hyper;
pub mod saved;
mod sinkhorn;
