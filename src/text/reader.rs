//! The calibration text: its sources joined in order, and read no further than needed.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::encoding;
use super::encoding::{Decoded, START_BYTES};
use super::source::{Reader, TextSource};
use super::tokenizer::{Extent, OutOfMemory};
use crate::{foreign, gguf};

/// Bytes that [`Text::load`] checks. Later flaws are reported when they are read.
const CHECKED_BYTES: usize = 1 << 20;
/// Bytes dropped from the end of a partly read source, which may stop inside a character, a line end or an escape.
const UNSETTLED_BYTES: usize = 16;
const JSON_FLAW: &str = "is JSON, so its braces and escapes become part of the text; to use its records, \
                         give it to --dataset";

/// Checked sources of text. Files are read on demand, and only what came from pipes is held.
pub struct Text {
    /// For each source, its file name without folders, or `stdin`, `pipe` or `prompt`.
    pub names: Vec<String>,
    pub warnings: Vec<String>,
    sources: Vec<(TextSource, Reader)>,
    escapes: bool,
}

/// The start of a [`Text`], or all of it.
#[derive(Debug, Default)]
pub struct Prefix {
    pub bytes: Vec<u8>,
    pub is_whole: bool,
    /// The offset in `bytes` of each source that was reached.
    pub source_starts: Vec<usize>,
    /// Warnings other than those in [`Text::warnings`].
    pub warnings: Vec<String>,
}

impl Text {
    pub fn load(sources: &[TextSource], escapes: bool) -> Result<Self> {
        let from_stdin = sources.iter().filter(|source| source.is_stdin()).count();
        ensure!(
            from_stdin <= 1,
            "standard input (-) is given as a text {from_stdin} times"
        );
        let mut text = Self {
            names: sources.iter().map(TextSource::name).collect(),
            warnings: vec![],
            sources: vec![],
            escapes,
        };
        for source in sources {
            let reader = open_checked(source).with_context(|| source.read_failure())?;
            text.sources.push((source.clone(), reader));
        }
        text.warnings = text.prefix(CHECKED_BYTES)?.warnings;
        Ok(text)
    }

    /// Returns the text that the sources' first `raw_len` bytes give. `usize::MAX` reads everything.
    pub fn prefix(&self, raw_len: usize) -> Result<Prefix> {
        let mut prefix = Prefix::default();
        let mut budget = raw_len;
        for (index, (source, reader)) in self.sources.iter().enumerate() {
            let wanted = budget.max(START_BYTES);
            let raw = reader
                .read_start(wanted)
                .with_context(|| source.read_failure())?;
            let is_whole = raw.len() < wanted;
            budget = budget.saturating_sub(raw.len());

            let Decoded {
                mut bytes,
                mut flaws,
            } = decode(source, raw, is_whole)?;
            if source.path().is_some() && foreign::is_json(&bytes) {
                flaws.push(JSON_FLAW.to_owned());
            }
            for flaw in flaws {
                let warning = format!("{} {flaw}", source.label());
                if !self.warnings.contains(&warning) {
                    prefix.warnings.push(warning);
                }
            }
            if self.escapes {
                bytes = unescape(&bytes);
            }

            let is_last = index + 1 == self.sources.len();
            let is_binary = matches!(source, TextSource::Binary(_));
            if !is_whole {
                bytes.truncate(bytes.len().saturating_sub(UNSETTLED_BYTES));
            } else if !is_last && !is_binary && !bytes.is_empty() {
                bytes.push(b'\n');
            }
            prefix.push_source(bytes);
            if !is_whole || (budget == 0 && !is_last) {
                return Ok(prefix);
            }
        }
        prefix.is_whole = true;
        Ok(prefix)
    }

    /// Gives the bytes of a string from the command line, with the same escapes as the text.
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

impl Prefix {
    /// Gives the bytes of one source, and says whether they are all of it.
    pub(super) fn source(&self, index: usize) -> (&[u8], Extent) {
        let start = self.source_starts[index];
        match self.source_starts.get(index + 1) {
            Some(&end) => (&self.bytes[start..end], Extent::Whole),
            None if self.is_whole => (&self.bytes[start..], Extent::Whole),
            None => (&self.bytes[start..], Extent::Start),
        }
    }

    fn push_source(&mut self, bytes: Vec<u8>) {
        self.source_starts.push(self.bytes.len());
        // Most texts have one source, which can be large, so the first is moved rather than copied.
        if self.bytes.is_empty() {
            self.bytes = bytes;
        } else {
            self.bytes.extend(bytes);
        }
    }
}

/// Opens a source, unless its start shows that it is no text.
fn open_checked(source: &TextSource) -> Result<Reader> {
    let reader = Reader::open(source)?;
    if matches!(source, TextSource::Prompt(_)) {
        return Ok(reader);
    }
    let start = reader.read_start(START_BYTES)?;
    if let Some(kind) = foreign::identify(&start) {
        if start.starts_with(gguf::MAGIC) {
            bail!("it is {kind} (the model goes after -m and the text after -f)");
        }
        bail!("it is {kind}");
    }
    if matches!(source, TextSource::File(_)) {
        encoding::check_start(&start)?;
    }
    Ok(reader)
}

/// Only the files of `-f` are decoded. As in llama.cpp, they lose their final line end.
fn decode(source: &TextSource, raw: Vec<u8>, is_whole: bool) -> Result<Decoded> {
    if raw.is_empty() || !matches!(source, TextSource::File(_)) {
        let flaws = Vec::from_iter(raw.is_empty().then(|| "is empty".to_owned()));
        return Ok(Decoded { bytes: raw, flaws });
    }
    let mut text = encoding::decode(&raw, is_whole)?;
    if is_whole && text.bytes.ends_with(b"\n") {
        text.bytes.pop();
    }
    Ok(text)
}

/// Bytes read per wanted token. Prose has about four, so the first read is usually enough.
const BYTES_PER_TOKEN: usize = 5;
/// Bytes of memory per byte of text while it is decoded or normalized.
const COPIES_OF_TEXT: usize = 3;

/// Reads ever longer prefixes until `cut` makes `enough` items of one, or the text ends. `cut` gets
/// the memory that the prefix leaves.
pub fn read_enough<T>(
    text: &Text,
    memory: usize,
    expected_tokens: usize,
    enough: usize,
    cut: impl Fn(&Prefix, usize) -> Result<Vec<T>, OutOfMemory>,
) -> Result<(Vec<T>, Prefix)> {
    let longest = memory / COPIES_OF_TEXT;
    let mut len = expected_tokens.saturating_mul(BYTES_PER_TOKEN);
    loop {
        let prefix = text.prefix(len.min(longest))?;
        let room = memory.saturating_sub(COPIES_OF_TEXT * prefix.bytes.len());
        match cut(&prefix, room) {
            Ok(items) if prefix.is_whole || items.len() >= enough => return Ok((items, prefix)),
            Ok(_) if len < longest => len = len.saturating_mul(2),
            _ => return Err(too_long(memory)),
        }
    }
}

pub fn too_long(memory: usize) -> anyhow::Error {
    anyhow!(
        "the text is too long to tokenize in the {} MiB of memory that are left; \
         take fewer chunks of it with --chunks, or raise --memory-limit",
        memory >> 20
    )
}

/// Replaces backslash escapes, as llama.cpp's `-e` does.
fn unescape(mut text: &[u8]) -> Vec<u8> {
    let hex = |digit: u8| char::from(digit).to_digit(16);
    let mut plain = Vec::with_capacity(text.len());
    while let Some(&first) = text.first() {
        let (byte, len) = match *text {
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', quoted @ (b'\'' | b'"' | b'\\'), ..] => (quoted, 2),
            [b'\\', b'x', high, low, ..] => match hex(high).zip(hex(low)) {
                Some((high, low)) => ((high * 16 + low) as u8, 4),
                None => (first, 1),
            },
            _ => (first, 1),
        };
        plain.push(byte);
        text = &text[len..];
    }
    plain
}
