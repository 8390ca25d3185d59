//! What differs between operating systems. `unix.rs` and `windows.rs` offer the same items.
#![allow(unsafe_code)]

#[cfg(unix)]
mod bus_error;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

#[cfg(windows)]
pub use self::windows::*;
#[cfg(unix)]
pub use self::{bus_error::ReadGuard, unix::*};

/// How a range of a mapped file is about to be read.
#[derive(Clone, Copy)]
pub enum Reading {
    /// All of it, which large pages make cheaper.
    Whole,
    /// A little here and there, so that the system's own read-ahead would be wasted.
    Scattered,
    /// Just these bytes, and at once.
    Now,
}

/// Set once the user or a scheduler has asked the process to end, after [`catch_stop_requests`].
pub static STOP: AtomicBool = AtomicBool::new(false);
static STOP_SIGNAL: AtomicI32 = AtomicI32::new(0);

/// It only stores atomics, so a signal handler may call it.
fn request_stop(signal: i32) {
    STOP_SIGNAL.store(signal, SeqCst);
    STOP.store(true, SeqCst);
}

/// The Unix number of the latest request to stop.
pub fn stop_signal() -> i32 {
    STOP_SIGNAL.load(SeqCst)
}
