//! The two output streams. Neither can end a run by failing.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// Keeps its first failure for the end, so that hours of work do not hang on a pipe.
#[derive(Default)]
pub struct Stdout {
    failure: Option<io::Error>,
    is_diverted: bool,
}

impl Stdout {
    /// Sends all text to stderr from now on, because stdout carries a file.
    pub fn divert(&mut self) {
        self.is_diverted = true;
    }

    /// A reader that has gone away is no error.
    pub fn finish(&mut self) -> Result<()> {
        self.flush()?;
        let failure = self
            .failure
            .take()
            .filter(|failure| failure.kind() != ErrorKind::BrokenPipe);
        failure
            .map_or(Ok(()), Err)
            .context("cannot write to stdout")
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_diverted {
            let _ = io::stderr().write_all(bytes);
        } else {
            self.failure = self
                .failure
                .take()
                .or_else(|| io::stdout().write_all(bytes).err());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.failure = self.failure.take().or_else(|| io::stdout().flush().err());
        Ok(())
    }
}

/// Writes one line to stderr. Control characters, which names from a file may hold, are shown as escapes.
pub fn line(text: &str) {
    let shown = |c: char| {
        if c.is_control() {
            c.escape_default().to_string()
        } else {
            c.to_string()
        }
    };
    let _ = io::stderr().write_all((text.chars().map(shown).collect::<String>() + "\n").as_bytes());
}

/// Shown even under `--quiet`.
pub fn warn(warning: &str) {
    line(&format!("warning: {warning}"));
}

/// Also shown under `--quiet`.
pub fn note(note: &str) {
    line(&format!("note: {note}"));
}

#[derive(Clone, Copy)]
pub struct Console {
    pub is_quiet: bool,
}

impl Console {
    pub fn new(is_quiet: bool) -> Self {
        Self { is_quiet }
    }

    pub fn say(self, text: &str) {
        if !self.is_quiet {
            line(text);
        }
    }
}
