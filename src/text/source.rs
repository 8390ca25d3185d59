//! One source of calibration text: its names, and a reader that can start over even on a pipe.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TextSource {
    /// `-f`: a text file, however it was saved. `-` is standard input.
    File(PathBuf),
    /// `-bf`: a file's bytes as they are.
    Binary(PathBuf),
    /// `-p`: the text itself.
    Prompt(String),
}

impl TextSource {
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) | Self::Binary(path) => Some(path),
            Self::Prompt(_) => None,
        }
    }

    pub fn is_stdin(&self) -> bool {
        self.path() == Some(Path::new("-"))
    }

    /// Outputs store this name, so it leaves out the folders, which may be private.
    pub(super) fn name(&self) -> String {
        match self.path() {
            None => "prompt".to_owned(),
            Some(_) if self.is_stdin() => "stdin".to_owned(),
            Some(path) if path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd") => {
                "pipe".to_owned()
            }
            Some(path) => path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
        }
    }

    /// Names the source in messages, with its folders.
    pub(super) fn label(&self) -> String {
        match self.path() {
            None => "the prompt".to_owned(),
            Some(_) if self.is_stdin() => "standard input".to_owned(),
            Some(path) => path.display().to_string(),
        }
    }

    pub(super) fn read_failure(&self) -> String {
        format!("cannot read text from {}", self.label())
    }
}

/// The fewest bytes read from a pipe, so that the writer of an ordinary text does not get SIGPIPE.
const PIPE_BYTES: usize = 8 << 20;

pub enum Reader {
    Prompt(String),
    /// A regular file, which is opened again for each read.
    File(PathBuf),
    Pipe(Mutex<Pipe>),
}

/// A source that cannot be read twice, with all that has been read from it.
pub struct Pipe {
    seen: Vec<u8>,
    /// The unread rest, or `None` once the pipe has ended.
    rest: Option<Box<dyn Read + Send>>,
}

impl Reader {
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
