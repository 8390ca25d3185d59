//! Reads the start of one source as often as it is asked, even if the source is a pipe.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};

use super::source::TextSource;

/// A pipe is read at least this far, so that the writer of an ordinary text does not get SIGPIPE.
const PIPE_BYTES: usize = 8 << 20;

pub enum SourceReader {
    Prompt(String),
    /// A file is opened anew for each read, so none of its content is held.
    File(PathBuf),
    Pipe(Mutex<Pipe>),
}

/// A source that cannot be read twice keeps all that it has given.
pub struct Pipe {
    seen: Vec<u8>,
    /// This is `None` once the pipe has ended.
    rest: Option<Box<dyn Read + Send>>,
}

impl SourceReader {
    pub fn open(source: &TextSource) -> Result<Self> {
        let path = match source {
            TextSource::Prompt(prompt) => return Ok(Self::Prompt(prompt.clone())),
            TextSource::File(path) | TextSource::Binary(path) => path,
        };
        if source.is_stdin() {
            return Ok(Self::of_pipe(io::stdin()));
        }
        let status = path.metadata()?;
        ensure!(!status.is_dir(), "it is a directory");
        // On some systems, opening a descriptor again does not rewind the file behind it.
        let is_descriptor = path.starts_with("/dev/fd") || path == Path::new("/dev/stdin");
        if status.is_file() && !is_descriptor {
            Ok(Self::File(path.clone()))
        } else {
            Ok(Self::of_pipe(File::open(path)?))
        }
    }

    fn of_pipe(pipe: impl Read + Send + 'static) -> Self {
        Self::Pipe(Mutex::new(Pipe {
            seen: vec![],
            rest: Some(Box::new(pipe)),
        }))
    }

    /// Returns the first `len` bytes, or fewer if that is all.
    pub fn read_start(&self, len: usize) -> io::Result<Vec<u8>> {
        let start_of = |bytes: &[u8]| bytes[..len.min(bytes.len())].to_vec();
        match self {
            Self::Prompt(prompt) => Ok(start_of(prompt.as_bytes())),
            Self::File(path) => {
                let mut bytes = vec![];
                File::open(path)?.take(len as u64).read_to_end(&mut bytes)?;
                Ok(bytes)
            }
            Self::Pipe(pipe) => {
                let mut pipe = pipe.lock().unwrap_or_else(PoisonError::into_inner);
                pipe.fill_to(len.max(PIPE_BYTES))?;
                Ok(start_of(&pipe.seen))
            }
        }
    }
}

impl Pipe {
    fn fill_to(&mut self, len: usize) -> io::Result<()> {
        let Some(rest) = &mut self.rest else {
            return Ok(());
        };
        let missing = len.saturating_sub(self.seen.len());
        let received = rest.take(missing as u64).read_to_end(&mut self.seen)?;
        if received < missing {
            self.rest = None;
        }
        Ok(())
    }
}
