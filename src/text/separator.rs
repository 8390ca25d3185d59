//! Cuts a text into documents at the string of `--split-on`.

use anyhow::{Context, Result, ensure};
use regex::bytes::Regex;

use super::joined::Prefix;
use super::tokenizer::Extent;

pub struct Separator {
    pub bytes: Vec<u8>,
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
    pub fn new(bytes: Vec<u8>) -> Result<Self> {
        ensure!(
            !bytes.is_empty(),
            "--split-on needs a string that is not empty"
        );
        let literal: String = bytes.iter().map(|byte| format!(r"\x{byte:02X}")).collect();
        let regex = Regex::new(&format!("(?-u){literal}"))
            .ok()
            .context("the --split-on string is too long")?;
        Ok(Self { bytes, regex })
    }

    pub fn occurs_in(&self, text: &[u8]) -> bool {
        self.regex.is_match(text)
    }

    /// Each source and each separator starts a document.
    pub fn documents<'t>(&self, prefix: &'t Prefix) -> Vec<Document<'t>> {
        let mut documents = vec![];
        for (source, &source_start) in prefix.source_starts.iter().enumerate() {
            let mut add = |stretch: &'t [u8], extent: Extent| {
                if let Some(bytes) = self.document_in(stretch) {
                    documents.push(Document {
                        source,
                        bytes,
                        extent,
                    });
                }
            };
            let next_start = prefix.source_starts.get(source + 1).copied();
            let text = &prefix.bytes[source_start..next_start.unwrap_or(prefix.bytes.len())];
            let mut start = 0;
            for found in self.regex.find_iter(text) {
                add(&text[start..found.start()], Extent::Whole);
                start = found.start();
            }
            let tail = &text[start..];
            if next_start.is_some() || prefix.is_whole {
                add(tail, Extent::Whole);
            } else if tail.len() >= 2 * self.bytes.len() {
                // The last bytes may be the first of a separator, so they are held back. What
                // remains must be long enough to show whether it starts with one.
                add(&tail[..tail.len() - self.bytes.len()], Extent::Start);
            }
        }
        documents
    }

    /// A stretch runs from one separator to the next. Its document includes the separator unless
    /// that is blank, and there is none if the stretch holds nothing else.
    fn document_in<'t>(&self, stretch: &'t [u8]) -> Option<&'t [u8]> {
        let body = stretch.strip_prefix(&self.bytes[..]).unwrap_or(stretch);
        if is_blank(body) {
            None
        } else if is_blank(&self.bytes) {
            Some(body)
        } else {
            Some(stretch)
        }
    }
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(u8::is_ascii_whitespace)
}
