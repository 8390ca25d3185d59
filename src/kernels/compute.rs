//! What every operator needs besides its inputs.

use std::sync::atomic::{AtomicBool, Ordering};

use super::tile::kernel::{Arithmetic, Kernel};
use super::workspace::Workspace;

#[derive(Clone, Copy)]
pub struct Compute<'a> {
    pub kernel: Kernel,
    /// Weight products use this arithmetic, except for rows and weights with outliers.
    pub arithmetic: Arithmetic,
    pub workspace: &'a Workspace,
    /// Operators give up soon after this is set.
    pub stop: &'a AtomicBool,
}

impl Compute<'_> {
    pub fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}
