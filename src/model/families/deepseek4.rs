//! DeepSeek-V4: several residual streams, and attention over pools of tokens.

use super::architecture::Architecture;

pub const ARCHITECTURES: &[Architecture] = &[];
