//! LFM2: short convolutions between layers of attention.

use super::architecture::Architecture;

pub const ARCHITECTURES: &[Architecture] = &[];
