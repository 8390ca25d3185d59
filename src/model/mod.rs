//! The forward pass of a language model, bound to the tensors of a GGUF file.
//!
//! A family in `families/` turns the file's keys into the plain descriptions of `spec/`. The operators in
//! `layers/` are bound from those, and never see a model's name. They compute through a [`Pass`], which asks
//! two questions of the outside: who observes this input ([`Observer`]), and which weights and routing do
//! these rows see ([`Viewpoint`]).

mod binder;
mod families;
mod layers;
mod pass;
mod prediction;
mod runtime;
mod site;
pub mod spec;
mod stages;
mod stream;
mod weight;

use binder::{Binder, Shape};
use layers::norm::Normed;
use stream::{Batch, Shared};

pub use families::{Architecture, ModelFile, ModelOptions, RopeOverrides, Scaling, architectures};
pub use layers::Footprint;
pub use layers::head::Head;
pub use layers::layer::{Layer, Writer};
pub use layers::norm::Norm;
pub use pass::{
    Alteration, AsStored, Assigned, Demand, Halt, Input, KeptInputs, Observer, Pass, ResidualState,
    RowRun, Unobserved, Viewpoint, WithRoundedInputs, Without,
};
pub use prediction::PredictionLayer;
pub use runtime::{CacheShape, RuntimeShape};
pub use site::{Site, Slot, Unused};
pub use stages::{Model, Stage};
pub use stream::{Sequences, Stream};
pub use weight::Weight;
