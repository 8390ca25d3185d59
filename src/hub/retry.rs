//! Which failures are worth another attempt, and how long to wait before it.

use std::time::Duration;
use std::{fmt, thread};

use backon::ExponentialBuilder;

use super::event::Event;

/// A failure that another attempt may not have.
#[derive(Debug)]
pub struct Transient {
    pub cause: String,
    pub requested_wait: Option<Duration>,
}

impl Transient {
    pub fn new(cause: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            requested_wait: None,
        }
    }

    /// Waits for as long as the server has asked, if it has. Our own pause comes on top, since the
    /// server's figure is rounded.
    pub fn wait_as_requested(&self, progress: &mut dyn FnMut(Event)) {
        if let Some(wait) = self.requested_wait {
            let note = format!("{self}; waiting {} s, as it asks", wait.as_secs());
            progress(Event::Note(&note));
            thread::sleep(wait);
        }
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.cause)
    }
}

impl std::error::Error for Transient {}

/// There is one pause before each retry, and each is twice as long as the one before.
pub fn pauses(first: Duration, retries: usize) -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_times(retries)
}
