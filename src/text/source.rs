//! The calibration text: its sources, read no further than needed.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use super::encoding::{self, Flaw, SNIFFED_BYTES};
use super::escapes::unescape;
use crate::{foreign, gguf};

/// How much [`Text::load`] checks. Flaws further on are reported by whatever reads that far.
const CHECKED_BYTES: usize = 1 << 20;
/// A pipe is read at least this far, so that the writer of an ordinary text does not get SIGPIPE.
const PIPE_BYTES: usize = 8 << 20;
/// Covers what the end of a partly read source may get wrong: a character, a line end, an escape.
const UNSETTLED_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TextSource {
    /// `-f`: a text file, however it was saved. `-` is standard input.
    File(PathBuf),
    /// `-bf`: a file's bytes as they are.
    Binary(PathBuf),
    /// `-p`: the text itself.
    Prompt(String),
}

/// Sources that have been checked. Holds no file's content, only what was read from pipes.
pub struct Text {
    /// For each source, its file name without folders, or `stdin`, `pipe` or `prompt`.
    pub names: Vec<String>,
    pub warnings: Vec<String>,
    parts: Vec<Part>,
    escapes: bool,
}

/// The start of a [`Text`], or all of it.
#[derive(Debug, Default)]
pub struct Prefix {
    pub bytes: Vec<u8>,
    pub is_whole: bool,
    /// Where each source that was reached starts in `bytes`.
    pub source_starts: Vec<usize>,
    /// Those that are not in [`Text::warnings`].
    pub warnings: Vec<String>,
}

struct Part {
    source: TextSource,
    /// For a source that cannot be read twice.
    pipe: Option<Mutex<Pipe>>,
}

struct Pipe {
    seen: Vec<u8>,
    rest: Option<Box<dyn Read + Send>>,
}

impl Text {
    pub fn load(sources: &[TextSource], escapes: bool) -> Result<Self> {
        let from_stdin = sources.iter().filter(|source| source.is_stdin()).count();
        ensure!(
            from_stdin <= 1,
            "standard input (-) is given as a text {from_stdin} times"
        );
        let open = |source: &TextSource| Part::open(source).with_context(|| source.read_failure());
        let parts = sources.iter().map(open).collect::<Result<_>>()?;
        let names = sources.iter().map(TextSource::name).collect();
        let mut text = Self {
            names,
            warnings: vec![],
            parts,
            escapes,
        };
        text.warnings = text.prefix(CHECKED_BYTES)?.warnings;
        Ok(text)
    }

    /// The text that the sources' first `raw_len` bytes give. `usize::MAX` reads everything.
    pub fn prefix(&self, raw_len: usize) -> Result<Prefix> {
        let mut prefix = Prefix::default();
        let mut budget = raw_len;
        for (index, part) in self.parts.iter().enumerate() {
            let wanted = budget.max(SNIFFED_BYTES);
            let raw = part
                .read(wanted)
                .with_context(|| part.source.read_failure())?;
            let whole = raw.len() < wanted;
            budget = budget.saturating_sub(raw.len());
            let (bytes, warnings) = part.source.decode(raw, whole);
            let mut bytes = if self.escapes {
                unescape(&bytes)
            } else {
                bytes
            };
            if !whole {
                bytes.truncate(bytes.len().saturating_sub(UNSETTLED_BYTES));
            }
            prefix.warnings.extend(
                warnings
                    .into_iter()
                    .filter(|warning| !self.warnings.contains(warning)),
            );
            prefix.source_starts.push(prefix.bytes.len());
            let is_last = index + 1 == self.parts.len();
            if whole
                && !is_last
                && !bytes.is_empty()
                && !matches!(part.source, TextSource::Binary(_))
            {
                bytes.push(b'\n');
            }
            if prefix.bytes.is_empty() {
                prefix.bytes = bytes;
            } else {
                prefix.bytes.extend(bytes);
            }
            if !whole || (budget == 0 && !is_last) {
                return Ok(prefix);
            }
        }
        Ok(Prefix {
            is_whole: true,
            ..prefix
        })
    }

    /// A string from the command line, spelled as it would be in this text.
    pub(super) fn spell(&self, string: &str) -> Vec<u8> {
        if self.escapes {
            unescape(string.as_bytes())
        } else {
            string.into()
        }
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Text({:?})", self.names)
    }
}

impl TextSource {
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) | Self::Binary(path) => Some(path),
            Self::Prompt(_) => None,
        }
    }

    fn is_stdin(&self) -> bool {
        self.path() == Some(Path::new("-"))
    }

    fn name(&self) -> String {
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

    /// What messages call this source.
    fn label(&self) -> String {
        match self.path() {
            None => "the prompt".to_owned(),
            Some(_) if self.is_stdin() => "standard input".to_owned(),
            Some(path) => path.display().to_string(),
        }
    }

    fn read_failure(&self) -> String {
        format!("cannot read text from {}", self.label())
    }

    /// The text in `raw`, and warnings about it.
    fn decode(&self, raw: Vec<u8>, whole: bool) -> (Vec<u8>, Vec<String>) {
        let label = self.label();
        if raw.is_empty() {
            return (raw, vec![format!("{label} is empty")]);
        }
        if !matches!(self, Self::File(_)) {
            return (raw, vec![]);
        }
        let (mut text, flaws) = encoding::decode(raw, whole);
        text.pop_if(|last| whole && *last == b'\n');
        let describe = |flaw| match flaw {
            Flaw::Invalid { encoding, line } => format!(
                "{label} has invalid {encoding}, first in line {line}; if it is in another encoding, \
                 convert it with `iconv -t UTF-8`"
            ),
            Flaw::CutShort => {
                format!("{label} ends in the middle of a character; it may have been cut short")
            }
            Flaw::Nul => format!("{label} holds NUL characters; it may not be a text file"),
        };
        (text, flaws.into_iter().map(describe).collect())
    }
}

impl Part {
    fn open(source: &TextSource) -> Result<Self> {
        let mut part = Self {
            source: source.clone(),
            pipe: None,
        };
        let Some(path) = source.path() else {
            return Ok(part);
        };
        let pipe = |reader| {
            Some(Mutex::new(Pipe {
                seen: vec![],
                rest: Some(reader),
            }))
        };
        if source.is_stdin() {
            part.pipe = pipe(Box::new(io::stdin()));
        } else {
            let status = path.metadata()?;
            ensure!(!status.is_dir(), "it is a directory");
            // On some systems, opening /dev/stdin again does not rewind the file behind it.
            if !status.is_file() || path.starts_with("/dev/fd") || path == Path::new("/dev/stdin") {
                part.pipe = pipe(Box::new(File::open(path)?));
            }
        }
        let start = part.read(SNIFFED_BYTES)?;
        match foreign::identify(&start) {
            Some(kind) if start.starts_with(gguf::MAGIC) => {
                bail!("it is {kind} (the model goes after -m and the text after -f)")
            }
            Some(kind) => bail!("it is {kind}"),
            None => Ok(part),
        }
    }

    /// The first `len` bytes, or fewer if that is all.
    fn read(&self, len: usize) -> io::Result<Vec<u8>> {
        let start_of = |bytes: &[u8]| bytes[..len.min(bytes.len())].to_vec();
        match (&self.pipe, &self.source) {
            (Some(pipe), _) => {
                let Pipe { seen, rest } = &mut *pipe.lock().unwrap_or_else(PoisonError::into_inner);
                let missing = len.max(PIPE_BYTES).saturating_sub(seen.len());
                if let Some(reader) = rest
                    && reader.take(missing as u64).read_to_end(seen)? < missing
                {
                    *rest = None;
                }
                Ok(start_of(seen))
            }
            (None, TextSource::Prompt(prompt)) => Ok(start_of(prompt.as_bytes())),
            (None, TextSource::File(path) | TextSource::Binary(path)) => {
                let mut bytes = vec![];
                File::open(path)?.take(len as u64).read_to_end(&mut bytes)?;
                Ok(bytes)
            }
        }
    }
}
