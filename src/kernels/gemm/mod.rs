//! The product of activations and weights. Start reading at [`driver`].

mod blocked;
pub mod driver;
pub mod operand;
mod output;
mod pack;
mod panel;
pub mod part;
pub mod round;
mod rounds;
mod schedule;
pub mod strassen;
mod taper;
