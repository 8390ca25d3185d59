//! Cuts a text into the pieces within which BPE merges, in linear time.

use anyhow::Result;
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson::WhichCaptures;
use regex_automata::{Anchored, Input};

use super::groups::{Groups, without_last_run};
use super::patterns::{OR_SPACES, expand};
use super::rules::Grouping;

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
            // Automata have no lookahead. A run of spaces is a pattern of its own, so that a match
            // tells when to give back the last space.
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

    /// Returns the start of an unfinished text in which more text can only change the last few
    /// pieces.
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
        // Most matches start where the last one ended, and an anchored search needs no backward
        // scan.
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
