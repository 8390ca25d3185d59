//! Turns the signals that terminals and job schedulers send to end a job into a request to stop.
//!
//! A repeated signal changes nothing, because `timeout` and job schedulers send more than one.

use std::ffi::c_int;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use signal_hook::consts::signal::*;
use signal_hook::flag;
use signal_hook::low_level::signal_name;

#[derive(Clone, Default)]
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
    /// All pipelines share them, so that a signal between two steps of a command is not lost.
    pub fn of_process() -> Self {
        static SIGNALS: LazyLock<Signals> = LazyLock::new(Signals::default);
        SIGNALS.clone()
    }

    pub fn catch(&self) -> Result<()> {
        let catch = |signal: c_int| {
            flag::register_usize(signal, Arc::clone(&self.received), signal as usize)?;
            flag::register(signal, Arc::clone(&self.stop)).map(drop)
        };
        [SIGINT, SIGTERM]
            .into_iter()
            .chain(other_signals())
            .try_for_each(catch)
            .context("cannot catch signals")
    }

    pub fn interruption(&self, outcome: String) -> Interrupted {
        Interrupted {
            signal: self.received.load(Ordering::SeqCst),
            outcome,
        }
    }
}

/// A terminal sends SIGHUP and SIGQUIT. Schedulers warn of a limit with SIGUSR1, SIGUSR2 or
/// SIGXCPU, and SIGALRM ends a job that has set a timer on itself. Any that the parent has us
/// ignore, as `nohup` does, stays ignored.
#[cfg(unix)]
fn other_signals() -> Vec<c_int> {
    [SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM]
        .into_iter()
        .filter(|&signal| !is_ignored(signal))
        .collect()
}

#[cfg(not(unix))]
fn other_signals() -> Vec<c_int> {
    vec![]
}

#[cfg(unix)]
fn is_ignored(signal: c_int) -> bool {
    use std::io::IsTerminal;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    match mask {
        Some(mask) => mask >> (signal - 1) & 1 == 1,
        // Only Linux tells. Elsewhere a terminal on stdout rules out `nohup`, which would have
        // redirected it.
        None => signal == SIGHUP && !std::io::stdout().is_terminal(),
    }
}

impl Interrupted {
    pub fn exit_code(&self) -> u8 {
        128 + self.signal as u8
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = signal_name(self.signal as c_int).unwrap_or("a signal");
        write!(out, "stopped by {name}; {}", self.outcome)
    }
}

impl std::error::Error for Interrupted {}
