//! The pre-tokenizer, which cuts a text into the pieces within which BPE merges, in linear time.

use anyhow::Result;
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson::WhichCaptures;
use regex_automata::{Anchored, Input};

use super::patterns::{OR_SPACES, expand};

pub struct Splitter {
    stages: Vec<Regex>,
    groups: Option<Groups>,
}

impl Splitter {
    pub fn new(patterns: &[&str], grouping: Option<Grouping>) -> Result<Self> {
        let config = Regex::config()
            .which_captures(WhichCaptures::Implicit)
            .onepass(false)
            .dfa(false);
        let mut stages = vec![];
        for pattern in patterns {
            // Automata have no lookahead for `\s+(?!\S)`. So `\s+` is a second pattern, whose matches `split` shortens.
            let alternatives = match pattern.strip_suffix(OR_SPACES) {
                Some(rest) => vec![expand(rest), r"\s+".to_owned()],
                None => vec![expand(pattern)],
            };
            let regex = Regex::builder()
                .configure(config.clone())
                .build_many(&alternatives)?;
            stages.push(regex);
        }
        let groups = grouping.map(Groups::new).transpose()?;
        Ok(Self { stages, groups })
    }

    /// Trims a partial text so that more text can change only its last few pieces.
    pub fn settled<'t>(&self, text: &'t [u8]) -> &'t [u8] {
        match self.groups {
            Some(_) => without_last_run(text),
            None => text,
        }
    }

    /// Passes on non-empty pieces that add up to `text`, which must be UTF-8.
    pub fn split<'t>(&self, text: &'t [u8], on_piece: &mut dyn FnMut(&'t [u8])) {
        let stages = &self.stages;
        match &self.groups {
            None => split(stages, text, on_piece),
            Some(groups) if groups.grouping == Grouping::Numbers => {
                groups.split(text, &mut |part| split(stages, part, on_piece))
            }
            Some(groups) => split(stages, text, &mut |piece| groups.split(piece, on_piece)),
        }
    }
}

fn split<'t>(stages: &[Regex], text: &'t [u8], on_piece: &mut dyn FnMut(&'t [u8])) {
    if text.is_empty() {
        return;
    }
    let Some((regex, later)) = stages.split_first() else {
        on_piece(text);
        return;
    };
    let mut done = 0;
    while done < text.len() {
        let rest = Input::new(text).range(done..);
        // Most matches start where the last one ended, and an anchored search needs no backward scan.
        let Some(found) = regex
            .search(&rest.clone().anchored(Anchored::Yes))
            .or_else(|| regex.search(&rest))
        else {
            break;
        };
        let mut end = found.end();
        // A run of spaces before more text leaves its last one to the next piece.
        if found.pattern().as_usize() == 1 && end < text.len() {
            let starts_character = |&at: &usize| text[at] & 0xC0 != 0x80;
            end = (found.start() + 1..end)
                .rfind(starts_character)
                .unwrap_or(end);
        }
        split(later, &text[done..found.start()], on_piece);
        split(later, &text[found.start()..end], on_piece);
        done = end;
    }
    split(later, &text[done..], on_piece);
}

const MAX_SPACES: usize = 512;

/// Further cuts within runs of one kind of character.
#[derive(Clone, Copy, PartialEq)]
pub enum Grouping {
    /// Before the patterns apply, numbers are cut into threes from the right. The first group stays
    /// with the text before it.
    Numbers,
    /// In each piece, every three ASCII digits, counted from the right, start a new one.
    AsciiDigits,
    /// A piece of spaces without a line end is cut into powers of two up to 512, the longest first.
    Spaces,
}

/// Applies a [`Grouping`]. Other tokenizers use lookahead for this, which automata lack.
struct Groups {
    grouping: Grouping,
    runs: Regex,
}

impl Groups {
    fn new(grouping: Grouping) -> Result<Self> {
        let pattern = match grouping {
            Grouping::Numbers => "{N}+",
            Grouping::AsciiDigits => "[0-9]+",
            Grouping::Spaces => r"^[\s--[\r\n]]+$",
        };
        let runs = Regex::new(&expand(pattern))?;
        Ok(Self { grouping, runs })
    }

    /// Passes on non-empty pieces that add up to `text`, which must be UTF-8.
    fn split<'t>(&self, text: &'t [u8], on_piece: &mut dyn FnMut(&'t [u8])) {
        let starts_character = |&at: &usize| text[at] & 0xC0 != 0x80;
        let mut done = 0;
        for run in self.runs.find_iter(text) {
            let starts = run.range().filter(starts_character);
            let len = starts.clone().count();
            for (before, at) in starts.chain([run.end()]).enumerate() {
                if at > done && self.cuts(before, len - before) {
                    on_piece(&text[done..at]);
                    done = at;
                }
            }
        }
        if done < text.len() {
            on_piece(&text[done..]);
        }
    }

    /// Whether to cut a run at a place with this many characters `before` and `after` it.
    fn cuts(&self, before: usize, after: usize) -> bool {
        match self.grouping {
            Grouping::Numbers => before > 0 && after.is_multiple_of(3),
            Grouping::AsciiDigits => after > 0 && after.is_multiple_of(3),
            // Each group is longer than all that follow it, so 7 spaces are cut after 4 and 6.
            Grouping::Spaces => {
                before.is_multiple_of(MAX_SPACES) || after < 1 << before.trailing_zeros()
            }
        }
    }
}

/// Drops the run at the end of an unfinished text, since its length is not known yet. A character
/// that was cut in half has become U+FFFD, and may belong to the run.
fn without_last_run(text: &[u8]) -> &[u8] {
    let may_be_in_run = |c: char| c.is_numeric() || c.is_whitespace() || c == '\u{FFFD}';
    let text = str::from_utf8(text).unwrap_or_default();
    text.trim_end_matches(may_be_in_run).as_bytes()
}
