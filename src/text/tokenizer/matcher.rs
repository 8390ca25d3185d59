//! Finds the longest of many strings that starts at each position of a text, in one pass.
//!
//! This is Aho and Corasick's automaton over the reversed strings, run from the text's end. The
//! usual searches do not fit: leftmost matching skips overlaps, and listing all of them is not
//! linear.

use std::collections::HashMap;

const ROOT: u32 = 0;

/// A state of the automaton, which stands for the last bytes of one or more strings.
#[derive(Clone, Copy)]
struct State {
    /// The failure link: the state of the longest proper prefix of those bytes that has one.
    failure: u32,
    /// The longest string that those bytes start with.
    longest: Option<u32>,
}

pub struct Matcher {
    states: Vec<State>,
    /// The root's edges as a plain table, since most bytes of a text are read there.
    from_root: [u32; 256],
    edges: HashMap<(u32, u8), u32>,
    /// For each string, the longest other one that it starts with.
    shorter: Vec<Option<u32>>,
}

impl Matcher {
    /// Takes non-empty strings, the longest first. Results are indices into this list.
    pub fn new(strings: &[&[u8]]) -> Self {
        let mut matcher = Self {
            states: vec![State {
                failure: ROOT,
                longest: None,
            }],
            from_root: [ROOT; 256],
            edges: HashMap::new(),
            shorter: vec![None; strings.len()],
        };
        // All strings advance a byte at a time, so the shallower states that a new one links to are
        // final.
        let mut reached = vec![ROOT; strings.len()];
        for depth in 1..=strings.first().map_or(0, |longest| longest.len()) {
            let long_enough = strings.iter().take_while(|string| string.len() >= depth);
            for (index, string) in long_enough.enumerate() {
                reached[index] = matcher.extend(reached[index], string[string.len() - depth]);
                if string.len() == depth {
                    let state = reached[index] as usize;
                    matcher.shorter[index] =
                        matcher.states[matcher.states[state].failure as usize].longest;
                    matcher.states[state].longest = Some(index as u32);
                }
            }
        }
        matcher
    }

    /// Yields each position where a string starts, with the longest such string. The last position
    /// comes first.
    pub fn find(&self, text: &[u8]) -> impl Iterator<Item = (usize, u32)> {
        let mut state = ROOT;
        text.iter()
            .enumerate()
            .rev()
            .filter_map(move |(start, &byte)| {
                state = self.step(state, byte);
                self.states[state as usize]
                    .longest
                    .map(|string| (start, string))
            })
    }

    pub fn shorter(&self, string: u32) -> Option<u32> {
        self.shorter[string as usize]
    }

    fn extend(&mut self, parent: u32, byte: u8) -> u32 {
        let new = self.states.len() as u32;
        let child = *self.edges.entry((parent, byte)).or_insert(new);
        if child == new {
            let failure = if parent == ROOT {
                self.from_root[usize::from(byte)] = new;
                ROOT
            } else {
                self.step(self.states[parent as usize].failure, byte)
            };
            self.states.push(State {
                failure,
                longest: self.states[failure as usize].longest,
            });
        }
        child
    }

    fn step(&self, mut state: u32, byte: u8) -> u32 {
        while state != ROOT {
            match self.edges.get(&(state, byte)) {
                Some(&next) => return next,
                None => state = self.states[state as usize].failure,
            }
        }
        self.from_root[usize::from(byte)]
    }
}
