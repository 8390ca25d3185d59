//! The one layer driver: waves, the memory plan, read-ahead and checkpoints.

mod memory;

pub use memory::Memory;
