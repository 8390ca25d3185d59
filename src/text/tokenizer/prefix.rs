//! The space that some vocabularies put before a text, so that its first word is spelled like the others.

use std::borrow::Cow;

use anyhow::{Result, bail};

use crate::gguf::Metadata;

/// Which of the texts between special tokens get a space in front.
#[derive(Clone, Copy, PartialEq)]
pub enum SpacePrefix {
    None,
    EachText,
    /// Only one that opens the input, and does not begin with a space.
    OpeningText,
}

impl SpacePrefix {
    pub fn new(metadata: &Metadata, is_sentencepiece: bool) -> Result<Self> {
        const SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
        if is_sentencepiece {
            let is_added = metadata
                .bool("tokenizer.ggml.add_space_prefix")?
                .unwrap_or(true);
            return Ok(if is_added { Self::EachText } else { Self::None });
        }
        Ok(match metadata.str(SCHEME)? {
            Some("first") => Self::OpeningText,
            None | Some("never") => Self::None,
            Some(scheme) => bail!("key {SCHEME} is {scheme:?}, which is not supported"),
        })
    }

    pub fn apply(self, text: &[u8], opens_input: bool) -> Cow<'_, [u8]> {
        let begins_with_space = text.starts_with(b" ") || text.starts_with("▁".as_bytes());
        if self == Self::EachText
            || (self == Self::OpeningText && opens_input && !begins_with_space)
        {
            [b" ", text].concat().into()
        } else {
            text.into()
        }
    }
}
