//! Plain descriptions of a model's parts. Families write them, and operators are bound from them.
//!
//! A description holds numbers, choices and the names of tensors. It never says which model it is of.

mod attention;
mod compressed;
mod ffn;
mod latent;
mod layer;
mod mixer;
mod ngram;
mod norm;
mod prediction;
mod recurrent;
mod rope;

pub use attention::*;
pub use compressed::*;
pub use ffn::*;
pub use latent::*;
pub use layer::*;
pub use mixer::*;
pub use ngram::*;
pub use norm::*;
pub use prediction::*;
pub use recurrent::*;
pub use rope::*;
