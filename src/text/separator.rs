//! Cuts a text into documents at the string of `--split-on` or `--separator`.

use anyhow::{Context, Result, ensure};
use regex::bytes::Regex;

use super::joined::{Prefix, Text};
use super::tokenizer::Extent;

/// A string that marks where documents start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Marker {
    /// `--split-on`: it is the start of the next document.
    Kept(String),
    /// `--separator`: it belongs to no document.
    Dropped(String),
}

pub struct Separator {
    flag: &'static str,
    bytes: Vec<u8>,
    is_kept: bool,
    regex: Regex,
}

pub struct Document<'t> {
    /// The index of the source that it lies in.
    pub source: usize,
    pub bytes: &'t [u8],
    /// The last document of a prefix may go on beyond it.
    pub extent: Extent,
}

impl Separator {
    pub fn new(marker: &Marker, text: &Text) -> Result<Self> {
        let (flag, string) = match marker {
            Marker::Kept(string) => ("--split-on", string),
            Marker::Dropped(string) => ("--separator", string),
        };
        let bytes = text.spell(string);
        ensure!(!bytes.is_empty(), "{flag} needs a string that is not empty");
        let literal: String = bytes.iter().map(|byte| format!(r"\x{byte:02X}")).collect();
        let regex = Regex::new(&format!("(?-u){literal}"))
            .ok()
            .with_context(|| format!("the {flag} string is too long"))?;
        Ok(Self {
            flag,
            is_kept: matches!(marker, Marker::Kept(_)) && !is_blank(&bytes),
            bytes,
            regex,
        })
    }

    /// Warns if it does not occur, which may be for lack of `-e`.
    pub fn warning_about(&self, text: &[u8]) -> Option<String> {
        if self.regex.is_match(text) {
            return None;
        }
        let shown = String::from_utf8_lossy(&self.bytes);
        let mut warning = format!(
            "{} {shown:?} does not occur in the text that is used",
            self.flag
        );
        if shown.contains('\\') {
            warning.push_str("; escapes such as \\n need -e");
        }
        Some(warning)
    }

    /// Each source and each separator starts a document.
    pub fn documents<'t>(&self, prefix: &'t Prefix) -> Vec<Document<'t>> {
        let mut documents = vec![];
        for source in 0..prefix.source_starts.len() {
            let mut add = |stretch: &'t [u8], extent: Extent| {
                if let Some(bytes) = self.document_in(stretch) {
                    documents.push(Document {
                        source,
                        bytes,
                        extent,
                    });
                }
            };
            let (text, extent) = prefix.source(source);
            let mut start = 0;
            for found in self.regex.find_iter(text) {
                add(&text[start..found.start()], Extent::Whole);
                start = found.start();
            }
            let tail = &text[start..];
            if extent == Extent::Whole {
                add(tail, Extent::Whole);
            } else if tail.len() >= 2 * self.bytes.len() {
                // The last bytes may be the first of a separator, so they are held back. What
                // remains must be long enough to show whether it starts with one.
                add(&tail[..tail.len() - self.bytes.len()], Extent::Start);
            }
        }
        documents
    }

    /// A stretch runs from one separator to the next. It has no document if it holds nothing else.
    fn document_in<'t>(&self, stretch: &'t [u8]) -> Option<&'t [u8]> {
        let body = stretch.strip_prefix(&self.bytes[..]).unwrap_or(stretch);
        if is_blank(body) {
            None
        } else if self.is_kept {
            Some(stretch)
        } else {
            Some(body)
        }
    }
}

/// Without a separator, each source is one document.
pub fn whole_sources(prefix: &Prefix) -> Vec<Document<'_>> {
    let mut documents = vec![];
    for source in 0..prefix.source_starts.len() {
        let (bytes, extent) = prefix.source(source);
        if !is_blank(bytes) {
            documents.push(Document {
                source,
                bytes,
                extent,
            });
        }
    }
    documents
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(u8::is_ascii_whitespace)
}
