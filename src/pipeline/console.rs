//! The two output streams. Neither can end a run by failing.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

use crate::imatrix::printable;

/// Standard output, which keeps its first failure for the end, so that hours of work do not hang on a pipe.
#[derive(Default)]
pub struct Stdout {
    failure: Option<io::Error>,
    is_diverted: bool,
    is_muted: bool,
}

impl Stdout {
    /// Drops all text, for a job that is only a step of a command.
    pub fn muted() -> Self {
        Self {
            is_muted: true,
            ..Self::default()
        }
    }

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
        let text = without_commands(bytes);
        if self.is_diverted {
            let _ = io::stderr().write_all(&text);
        } else if self.failure.is_none() && !self.is_muted {
            self.failure = io::stdout().write_all(&text).err();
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

/// Spells all control characters but tabs and line feeds as JSON does, which leaves some of them raw. So JSON keeps
/// its meaning, and no text commands a terminal. A file that goes to stdout does not pass through here.
fn without_commands(bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(bytes.len());
    for piece in bytes.utf8_chunks() {
        for character in piece.valid().chars() {
            if character.is_control() && !matches!(character, '\t' | '\n') {
                text.extend(format!("\\u{:04x}", u32::from(character)).bytes());
            } else {
                text.extend(character.encode_utf8(&mut [0; 4]).bytes());
            }
        }
        text.extend(piece.invalid());
    }
    text
}

/// Writes one line to stderr. Control characters, which names from a file may hold, are shown as
/// escapes.
pub fn line(text: &str) {
    let _ = io::stderr().write_all((printable(text) + "\n").as_bytes());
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
    pub fn say(self, text: &str) {
        if !self.is_quiet {
            line(text);
        }
    }
}
