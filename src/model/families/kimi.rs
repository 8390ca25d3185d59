//! Kimi Linear and its kin: delta nets with a decay per channel, between layers of latent attention.

use super::architecture::Architecture;

pub const ARCHITECTURES: &[Architecture] = &[];
