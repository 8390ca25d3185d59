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
        match self.failure.take() {
            Some(failure) if failure.kind() != ErrorKind::BrokenPipe => {
                Err(failure).context("cannot write to stdout")
            }
            _ => Ok(()),
        }
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_diverted {
            let _ = io::stderr().write_all(bytes);
        } else if self.failure.is_none() {
            self.failure = io::stdout().write_all(bytes).err();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.failure.is_none() {
            self.failure = io::stdout().flush().err();
        }
        Ok(())
    }
}

/// Writes one line to stderr. Control characters, which names from a file may hold, are shown as
/// escapes.
pub fn line(text: &str) {
    let mut shown = String::new();
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown.push('\n');
    let _ = io::stderr().write_all(shown.as_bytes());
}

/// Writes a warning, even under `--quiet`.
pub fn warn(warning: &str) {
    line(&format!("warning: {warning}"));
}

/// Writes a note, even under `--quiet`.
pub fn note(note: &str) {
    line(&format!("note: {note}"));
}

/// Writes the lines that `--quiet` suppresses.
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
