//! What the checkpoints of calibrating and probing hold. docs/formats.md has the layout.

pub mod header;
pub mod read;
pub mod salvage;
pub mod write;
