//! Checkpoint files. A job decides what they hold, and this folder frames, times and names them.

pub mod container;
pub mod keeper;
pub mod stored;
