//! Architectures with several residual streams.

use super::Case;

pub const CASES: &[Case] = &[];
