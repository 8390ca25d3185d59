//! Descriptions of attention over a window and over pools of earlier tokens.

#[derive(Clone, Debug)]
pub struct CompressedSpec {}
