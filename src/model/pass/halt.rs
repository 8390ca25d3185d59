//! The ways in which a pass can end early.

use crate::gguf::FileChanged;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Halt {
    /// The stop flag was set.
    Stopped,
    /// There is NaN or infinity in a tensor's weights, or else in its input.
    NotFinite {
        tensor: String,
        in_weights: bool,
        sequence: usize,
    },
    /// The model's file is no longer what was opened.
    Changed(FileChanged),
    /// The job cannot go on, for this cause outside the pass.
    Failed(String),
}

impl Halt {
    pub fn failed(error: anyhow::Error) -> Self {
        Self::Failed(format!("{error:#}"))
    }

    /// Gives the sequence its number outside the pass.
    pub fn renumbered(mut self, number: impl FnOnce(usize) -> usize) -> Self {
        if let Self::NotFinite { sequence, .. } = &mut self {
            *sequence = number(*sequence);
        }
        self
    }
}
