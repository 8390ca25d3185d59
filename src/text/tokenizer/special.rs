//! Special tokens, which are cut out of the raw text before anything else.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter::successors;
use std::sync::OnceLock;

use anyhow::{Result, ensure};

use super::matcher::Matcher;
use super::vocab::{StringTable, TokenKind, token_kinds};
use crate::gguf::Metadata;

/// Bytes of all special tokens, which bound the matcher's memory. Even 65,536 audio tokens stay under 1 MiB.
const MAX_TOTAL_BYTES: usize = 8 << 20;

/// Whether some bytes are a whole text, or the start of a longer one.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Whole,
    Start,
}

pub enum Fragment<'t> {
    Token(u32),
    Text(&'t [u8], Extent),
}

#[derive(Clone, Copy)]
struct Special {
    id: u32,
    len: usize,
    is_control: bool,
    rstrip: bool,
}

/// The bytes `start..end` of a text, which the token `id` has taken.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TokenSpan {
    start: usize,
    end: usize,
    id: u32,
}

/// Tokens in the order in which they claim text: the longest first.
struct SpecialSet {
    tokens: Vec<Special>,
    /// The matcher, built on first use, as a run may need only one of the sets.
    matcher: OnceLock<Matcher>,
}

pub struct SpecialTokens {
    user_defined: SpecialSet,
    all: SpecialSet,
}

impl SpecialTokens {
    pub fn new(metadata: &Metadata, tokens: &StringTable) -> Result<Self> {
        let kinds = token_kinds(metadata, tokens)?;
        let name = metadata
            .str("general.name")
            .ok()
            .flatten()
            .unwrap_or_default()
            .to_ascii_lowercase();
        let phi3 = name.contains("phi-3") || name.contains("phi3");
        let mut all = vec![];
        for (id, text) in (0..).zip(tokens.iter()) {
            let is_special = kinds[id as usize] != TokenKind::Ordinary && !text.is_empty();
            // Of several tokens with one spelling, only the first can be found in a text.
            if is_special && tokens.find(text) == Some(id) {
                all.push(Special {
                    id,
                    len: text.len(),
                    is_control: kinds[id as usize] == TokenKind::Control,
                    rstrip: phi3 && !matches!(text, b"<unk>" | b"<s>" | b"<|endoftext|>"),
                });
            }
        }
        let total: usize = all.iter().map(|token| token.len).sum();
        ensure!(
            total <= MAX_TOTAL_BYTES,
            "the special tokens have {total} bytes; the limit is {MAX_TOTAL_BYTES}"
        );
        all.sort_by_key(|token| Reverse(token.len));
        let user_defined = all.iter().copied().filter(|token| !token.is_control);
        let set = |tokens| SpecialSet {
            tokens,
            matcher: OnceLock::new(),
        };
        Ok(Self {
            user_defined: set(user_defined.collect()),
            all: set(all),
        })
    }

    /// Finds the last control token that a text spells.
    pub fn control_token_in(&self, tokens: &StringTable, text: &[u8]) -> Option<u32> {
        let found = self.all.matcher(tokens).find(text);
        let mut spelled = found.map(|(_, index)| self.all.tokens[index as usize]);
        spelled.find(|token| token.is_control).map(|token| token.id)
    }

    /// Cuts a text into special tokens and the non-empty runs between them. Of a partial text, it leaves out the end
    /// that more text could change.
    pub fn partition<'t>(
        &self,
        tokens: &StringTable,
        text: &'t [u8],
        extent: Extent,
        parse_special: bool,
    ) -> Vec<Fragment<'t>> {
        let set = if parse_special {
            &self.all
        } else {
            &self.user_defined
        };
        let matcher = set.matcher(tokens);
        let mut found: Vec<_> = matcher.find(text).collect();
        let text = if extent == Extent::Whole {
            text
        } else {
            &text[..set.settled_len(text.len(), &found)]
        };
        found.retain(|&(start, _)| start < text.len());

        let mut fragments = vec![];
        let mut done = 0;
        for TokenSpan { start, end, id } in set.claim(matcher, text, found) {
            if done < start {
                fragments.push(Fragment::Text(&text[done..start], Extent::Whole));
            }
            fragments.push(Fragment::Token(id));
            done = end;
        }
        if done < text.len() {
            fragments.push(Fragment::Text(&text[done..], extent));
        }
        fragments
    }
}

impl SpecialSet {
    fn matcher(&self, tokens: &StringTable) -> &Matcher {
        self.matcher.get_or_init(|| {
            let spelling = |token: &Special| tokens.get(token.id);
            Matcher::new(&self.tokens.iter().map(spelling).collect::<Vec<_>>())
        })
    }

    /// Returns the last position that no special token can cross, however the text goes on.
    fn settled_len(&self, text_len: usize, found: &[(usize, u32)]) -> usize {
        let unseen = self.tokens.first().map_or(0, |longest| longest.len);
        let mut cut = text_len.saturating_sub(unseen);
        for &(start, token) in found {
            if start < cut && start + self.tokens[token as usize].len > cut {
                cut = start;
            }
        }
        cut
    }

    /// Lets each token, the longest first, take its occurrences that overlap no earlier one. Returns them in the text's
    /// order.
    fn claim(&self, matcher: &Matcher, text: &[u8], found: Vec<(usize, u32)>) -> Vec<TokenSpan> {
        let mut taken = vec![false; if found.is_empty() { 0 } else { text.len() }];
        let mut queue: BinaryHeap<_> = found
            .into_iter()
            .map(|(start, token)| Reverse((token, start)))
            .collect();
        let mut claims = vec![];
        while let Some(Reverse((token, start))) = queue.pop() {
            if taken[start] {
                continue;
            }
            // Earlier claims are at least as long, so one that overlaps covers the first or the
            // last byte.
            let fits = |&token: &u32| !taken[start + self.tokens[token as usize].len - 1];
            match successors(Some(token), |&token| matcher.shorter(token)).find(fits) {
                Some(fitting) if fitting == token => {
                    let Special {
                        id, len, rstrip, ..
                    } = self.tokens[token as usize];
                    let is_free_space =
                        |&at: &usize| !taken[at] && matches!(text[at], b' ' | b'\t'..=b'\r');
                    let mut end = start + len;
                    if rstrip {
                        end += (end..text.len()).take_while(is_free_space).count();
                    }
                    taken[start..end].fill(true);
                    claims.push(TokenSpan { start, end, id });
                }
                Some(shorter) => queue.push(Reverse((shorter, start))),
                None => {}
            }
        }
        claims.sort_unstable();
        claims
    }
}
