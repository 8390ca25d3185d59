//! Finds what a template leaves out of a conversation.
//!
//! Templates trim, escape and rearrange, so a search for a message's own words would mislead. Instead, a copy of the
//! conversation gets a numbered mark in each part, and the marks are looked for in its text.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::Conversation;

pub const SYSTEM: &str = "messages of the role system";
const REASONING: &str = "reasoning";
/// The string on both sides of a mark's number. It is all letters, which survive any escaping.
const MARK: &str = "qzjxq";
/// Warnings per run. There is one per role, and a data set may make each speaker's name a role.
const MAX_WARNINGS: usize = 8;

/// A conversation with a mark in each part.
pub struct MarkedConversation {
    pub conversation: Conversation,
    /// The kind and the length in characters of each part, by the number of its mark.
    parts: Vec<(String, usize)>,
}

#[derive(Debug, Default)]
pub struct Omissions {
    by_kind: BTreeMap<String, Counts>,
    /// Number of conversations that the template refused once they were marked, as one that parses messages may.
    unchecked: usize,
}

#[derive(Debug, Default)]
struct Counts {
    given: usize,
    lost: usize,
    lost_characters: usize,
}

impl MarkedConversation {
    pub fn new(conversation: &Conversation) -> Self {
        let mut conversation = conversation.clone();
        let mut parts = vec![];
        let mut mark = |kind: &str, text: &str| {
            if text.trim().is_empty() {
                return String::new();
            }
            parts.push((kind.to_owned(), text.chars().count()));
            format!("{MARK}{}{MARK}", parts.len() - 1)
        };
        for message in &mut conversation.messages {
            let role = message["role"].as_str().unwrap_or_default().to_owned();
            if let Some(Value::String(reasoning)) = message.get_mut("reasoning_content") {
                *reasoning += &mark(REASONING, reasoning);
            }
            if let Value::String(content) = &mut message["content"] {
                let (thought, answer) = match content.rsplit_once("</think>") {
                    Some(halves) if role == "assistant" => halves,
                    _ => ("", content.as_str()),
                };
                let thought_len = thought.len();
                let thought_mark = mark(REASONING, thought.trim().trim_start_matches("<think>"));
                *content += &mark(&format!("messages of the role {role}"), answer);
                content.insert_str(thought_len, &thought_mark);
            }
            for call in items(message.get_mut("tool_calls")) {
                let whole = call["function"].to_string();
                if let Some(Value::String(text)) = argument_or_name(call) {
                    *text += &mark("tool calls", &whole);
                }
            }
        }
        for (variable, kind, pointer) in [
            ("tools", "tool definitions", "/function/name"),
            ("documents", "documents", "/text"),
        ] {
            for item in items(conversation.variables.get_mut(variable)) {
                let whole = item.to_string();
                let pointer = if item.is_string() { "" } else { pointer };
                if let Some(Value::String(text)) = item.pointer_mut(pointer) {
                    *text += &mark(kind, &whole);
                }
            }
        }
        Self {
            conversation,
            parts,
        }
    }

    /// `text` is what a template wrote for the marked conversation.
    pub fn omissions_in(&self, text: &str) -> Omissions {
        let numbers = text.split(MARK).filter_map(|piece| piece.parse().ok());
        let written: BTreeSet<usize> = numbers.collect();
        let mut omissions = Omissions::default();
        for (number, (kind, characters)) in self.parts.iter().enumerate() {
            let counts = omissions.by_kind.entry(kind.clone()).or_default();
            counts.given += 1;
            if !written.contains(&number) {
                counts.lost += 1;
                counts.lost_characters += characters;
            }
        }
        omissions
    }
}

/// The arguments are the greater part of a call, so the mark goes into one if it can.
fn argument_or_name(call: &mut Value) -> Option<&mut Value> {
    let function = call.get_mut("function")?;
    let has_text = |arguments: &Map<_, _>| arguments.values().any(Value::is_string);
    if !function["arguments"].as_object().is_some_and(has_text) {
        return function.get_mut("name");
    }
    let mut arguments = function["arguments"].as_object_mut()?.values_mut();
    arguments.find(|argument| argument.is_string())
}

fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

impl Omissions {
    pub fn unknown() -> Self {
        Self {
            unchecked: 1,
            ..Self::default()
        }
    }

    pub fn lost(&self, kind: &str) -> usize {
        self.by_kind.get(kind).map_or(0, |counts| counts.lost)
    }

    pub fn all_lost(&self) -> usize {
        self.by_kind.values().map(|counts| counts.lost).sum()
    }

    pub fn add(&mut self, other: Self) {
        self.unchecked += other.unchecked;
        for (kind, counts) in other.by_kind {
            let sums = self.by_kind.entry(kind).or_default();
            sums.given += counts.given;
            sums.lost += counts.lost;
            sums.lost_characters += counts.lost_characters;
        }
    }

    /// Gives a line for each kind with a loss, the greatest first.
    pub fn warnings(&self) -> Vec<String> {
        let mut losses: Vec<_> = self.by_kind.iter().filter(|(_, it)| it.lost > 0).collect();
        losses.sort_by_key(|(_, counts)| std::cmp::Reverse(counts.lost_characters));
        let mut warnings = vec![];
        for (kind, counts) in losses.iter().take(MAX_WARNINGS) {
            warnings.push(format!(
                "the chat template leaves out the {kind}: {} of {}, with {} characters",
                counts.lost, counts.given, counts.lost_characters
            ));
        }
        if losses.len() > MAX_WARNINGS {
            warnings.push(format!(
                "the chat template leaves out {} further kinds of parts",
                losses.len() - MAX_WARNINGS
            ));
        }
        if self.unchecked > 0 {
            warnings.push(format!(
                "cannot tell what the chat template leaves out of {} conversations",
                self.unchecked
            ));
        }
        warnings
    }
}
