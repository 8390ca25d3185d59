//! Blends: the ways in which a model with several residual streams makes one vector of them.

pub mod end;
pub mod hyper;
pub mod low_rank;
pub mod opened;
pub mod saved;
mod sinkhorn;
