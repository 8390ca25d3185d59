//! Mamba-2, alone or between or beside layers of attention.

use super::architecture::Architecture;

pub const ARCHITECTURES: &[Architecture] = &[];
