//! The error that ends a command after a request to stop.
//!
//! A repeated request changes nothing, because `timeout` and job schedulers send more than one.

use std::fmt;

use crate::system::{signal_name, stop_signal};

#[derive(Debug)]
pub struct Interrupted {
    /// What has been kept.
    pub(super) outcome: String,
}

impl Interrupted {
    pub fn exit_code(&self) -> u8 {
        128 + stop_signal() as u8
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = signal_name(stop_signal());
        write!(out, "stopped by {name}; {}", self.outcome)
    }
}

impl std::error::Error for Interrupted {}
