//! Turns SIGINT and SIGTERM into a request to stop.
//!
//! A repeated signal changes nothing, because `timeout` and job schedulers send more than one.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

#[derive(Default)]
pub struct Signals {
    pub stop: Arc<AtomicBool>,
    received: Arc<AtomicUsize>,
}

#[derive(Debug)]
pub struct Interrupted {
    signal: usize,
    /// What has been kept.
    outcome: String,
}

impl Signals {
    pub fn catch(&self) -> Result<()> {
        let catch = |signal: i32| {
            flag::register_usize(signal, Arc::clone(&self.received), signal as usize)?;
            flag::register(signal, Arc::clone(&self.stop)).map(drop)
        };
        [SIGINT, SIGTERM].into_iter().try_for_each(catch).context("cannot catch signals")
    }

    pub fn interruption(&self, outcome: String) -> Interrupted {
        Interrupted { signal: self.received.load(Ordering::SeqCst), outcome }
    }
}

impl Interrupted {
    pub fn exit_code(&self) -> u8 {
        128 + self.signal as u8
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = if self.signal == SIGINT as usize { "SIGINT" } else { "SIGTERM" };
        write!(out, "stopped by {name}; {}", self.outcome)
    }
}

impl std::error::Error for Interrupted {}
