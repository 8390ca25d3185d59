//! Cuts runs of digits or spaces at places that depend on a run's length. Other tokenizers do this
//! by lookahead, which automata lack.

use anyhow::Result;
use regex_automata::meta::Regex;

use super::patterns::expand;
use super::rules::Grouping;

const LONGEST_SPACES: usize = 512;

pub struct Groups {
    pub grouping: Grouping,
    runs: Regex,
}

impl Groups {
    pub fn new(grouping: Grouping) -> Result<Self> {
        let pattern = match grouping {
            Grouping::Numbers => "{N}+",
            Grouping::AsciiDigits => "[0-9]+",
            Grouping::Spaces => r"^[\s--[\r\n]]+$",
        };
        let runs = Regex::new(&expand(pattern))?;
        Ok(Self { grouping, runs })
    }

    /// Passes on non-empty pieces that add up to `text`, which must be UTF-8.
    pub fn split<'t>(&self, text: &'t [u8], on_piece: &mut dyn FnMut(&'t [u8])) {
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

    /// Tells whether to cut where a run has so many characters on either side.
    fn cuts(&self, before: usize, after: usize) -> bool {
        match self.grouping {
            Grouping::Numbers => before > 0 && after.is_multiple_of(3),
            Grouping::AsciiDigits => after > 0 && after.is_multiple_of(3),
            // Each group is longer than all that follow it, so 7 spaces are cut after 4 and 6.
            Grouping::Spaces => {
                before.is_multiple_of(LONGEST_SPACES) || after < 1 << before.trailing_zeros()
            }
        }
    }
}

/// Drops the run at the end of an unfinished text, since its length is not known yet. A character
/// that was cut in half has become U+FFFD, and may belong to the run.
pub fn without_last_run(text: &[u8]) -> &[u8] {
    let may_be_in_run = |c: char| c.is_numeric() || c.is_whitespace() || c == '\u{FFFD}';
    let text = str::from_utf8(text).unwrap_or_default();
    text.trim_end_matches(may_be_in_run).as_bytes()
}
