//! The forms in which templates want reasoning, tool calls and system messages.

use serde_json::{Value, json};

use super::conversation::Fields;
use super::{Conversation, tojson};

#[derive(Clone, Copy)]
pub struct Dialect {
    pub reasoning: ReasoningForm,
    /// Whether tool calls are as in OpenAI's API: `arguments` is a string, and empty content is null.
    pub has_openai_calls: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ReasoningForm {
    /// In `reasoning_content` and `thinking`.
    Usual,
    /// The same, with `enable_thinking` on, as for DeepSeek.
    Enabled,
    /// The same, with a high `reasoning_effort`, as for Hy3.
    HighEffort,
    /// In a field of this name too.
    Field(&'static str),
    /// In a part of the content, as for Ministral.
    Parts,
    /// In a block of the content, as for Apertus.
    Blocks,
    /// Between `<think>` and `</think>` in the content.
    Inline,
}

impl ReasoningForm {
    pub const UNUSUAL: [Self; 8] = [
        Self::Enabled,
        Self::HighEffort,
        Self::Field("reasoning"),
        Self::Field("thought"),
        Self::Field("tool_plan"),
        Self::Parts,
        Self::Blocks,
        Self::Inline,
    ];

    /// Whether the rendered `text` shows that the template misread this form.
    pub fn is_garbled_in(self, text: &str) -> bool {
        let signs: &[&str] = match self {
            // It printed the structure as Python or JSON.
            Self::Parts | Self::Blocks => &["'text':", "\"text\":"],
            // It wrote tags of its own too.
            Self::Inline => &["think><think>", "think>\n<think>"],
            _ => &[],
        };
        signs.iter().any(|sign| text.contains(sign))
    }

    /// Gives the variables that make a template write reasoning.
    fn switches(self) -> Vec<(&'static str, Value)> {
        match self {
            Self::Enabled | Self::Blocks => vec![("enable_thinking", true.into())],
            Self::HighEffort => vec![("reasoning_effort", "high".into())],
            Self::Field("thought") => vec![("add_thoughts", true.into())],
            _ => vec![],
        }
    }

    fn apply(self, message: &mut Fields) {
        let reasoning = message.get("reasoning_content").cloned();
        let content = message["content"].clone();
        match (self, reasoning) {
            // Apertus wants all answers of a conversation in one form.
            (Self::Blocks, reasoning) if message["role"] == "assistant" => {
                let mut blocks =
                    Vec::from_iter(reasoning.map(|text| json!({"type": "thoughts", "text": text})));
                if content != "" {
                    blocks.push(json!({"type": "response", "text": content}));
                }
                message["content"] = json!({"blocks": blocks});
            }
            (_, None) => {}
            (Self::Parts, Some(reasoning)) => {
                message["content"] = json!([
                    {"type": "thinking", "thinking": reasoning},
                    {"type": "text", "text": content},
                ]);
            }
            (Self::Inline, Some(reasoning)) => {
                let [reasoning, content] = [&reasoning, &content].map(text);
                message["content"] = format!("<think>\n{reasoning}\n</think>\n\n{content}").into();
            }
            (_, Some(reasoning)) => {
                if let Self::Field(name) = self {
                    message.insert(name.into(), reasoning.clone());
                }
                message.insert("thinking".into(), reasoning);
            }
        }
    }
}

impl Dialect {
    /// Gives the template's variables, with `messages` among them.
    pub fn variables(self, conversation: Conversation) -> Fields {
        let Conversation {
            mut messages,
            mut variables,
        } = conversation;
        let has_reasoning = |message: &Fields| message.contains_key("reasoning_content");
        if messages.iter().any(has_reasoning) {
            for (name, value) in self.reasoning.switches() {
                variables.entry(name).or_insert(value);
            }
            for message in &mut messages {
                self.reasoning.apply(message);
            }
        }
        if self.has_openai_calls {
            messages.iter_mut().for_each(use_openai_calls);
        }
        variables.insert("messages".into(), messages.into());
        variables
    }
}

fn use_openai_calls(message: &mut Fields) {
    let Some(Value::Array(calls)) = message.get_mut("tool_calls") else {
        return;
    };
    for call in calls {
        let arguments = &mut call["function"]["arguments"];
        if !arguments.is_string() {
            *arguments = tojson::with_spaces(arguments).into();
        }
    }
    if message["content"] == "" {
        message["content"] = Value::Null;
    }
}

/// Where system messages go.
#[derive(Clone, Copy, PartialEq)]
pub enum SystemForm {
    AsGiven,
    /// The leading ones are joined into one, and each later one is put before the next user message's text.
    OneAtStart,
    /// Each is put before the next user message's text, as llama.cpp does for a template without the role.
    InUserMessages,
}

impl SystemForm {
    pub fn apply(self, mut conversation: Conversation) -> Conversation {
        if self == Self::AsGiven {
            return conversation;
        }
        let is_system = |message: &Fields| message["role"] == "system";
        let mut messages = conversation.messages;
        let leading = messages.iter().take_while(|it| is_system(it)).count();
        let is_first_kept = self == Self::OneAtStart && leading > 0;
        if is_first_kept {
            let texts = messages[..leading].iter().map(|it| text(&it["content"]));
            messages[0]["content"] = texts.collect::<Vec<_>>().join("\n\n").into();
            messages.drain(1..leading);
        }
        // Going backwards, the next user's message is the one that was seen last.
        let mut kept: Vec<Fields> = vec![];
        let mut next_user: Option<usize> = None;
        for (index, message) in messages.into_iter().enumerate().rev() {
            if let Some(user) = next_user
                && is_system(&message)
                && !(is_first_kept && index == 0)
            {
                let content = &mut kept[user]["content"];
                *content = format!("{}\n{}", text(&message["content"]), text(content)).into();
                continue;
            }
            if message["role"] == "user" {
                next_user = Some(kept.len());
            }
            kept.push(message);
        }
        kept.reverse();
        conversation.messages = kept;
        conversation
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
