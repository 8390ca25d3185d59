//! Architectures with Mamba-2, short convolutions or KDA.

use super::Case;

pub const CASES: &[Case] = &[];
