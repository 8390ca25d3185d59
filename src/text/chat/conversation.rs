//! Converts the conversations of data sets to the form that `transformers` gives to a chat template.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

/// The names that data sets have for a message's reasoning. A [`Conversation`] uses the first.
pub const REASONING_FIELDS: [&str; 5] = [
    "reasoning_content",
    "thinking",
    "reasoning",
    "thought",
    "tool_plan",
];
/// Messages per conversation. The longest agent traces have a few thousand.
const MAX_MESSAGES: usize = 10_000;

pub(super) type Fields = Map<String, Value>;

#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    /// Objects with a `role` and a string as `content`. The `arguments` of a tool call are an object.
    pub(super) messages: Vec<Fields>,
    /// The template's other variables, such as `tools`.
    pub(super) variables: Fields,
}

impl Conversation {
    /// The fields in which a record may have its messages.
    pub const MESSAGE_FIELDS: [&str; 3] = ["messages", "conversations", "conversation"];
    pub const OTHER_FIELDS: [&str; 6] = [
        "system",
        "system_prompt",
        "tools",
        "functions",
        "documents",
        "chat_template_kwargs",
    ];

    pub fn from_record(record: &Value) -> Result<Self> {
        let written = first_of(record, &Self::MESSAGE_FIELDS);
        let Value::Array(written) = unquoted(written) else {
            bail!("its messages are not a list");
        };
        Self::new(written, record)
    }

    /// Takes the system prompt, tools and other variables from `record`.
    pub fn new(written: Vec<Value>, record: &Value) -> Result<Self> {
        ensure!(!written.is_empty(), "its list of messages is empty");
        ensure!(
            written.len() <= MAX_MESSAGES,
            "it has {} messages, and the limit is {MAX_MESSAGES}",
            written.len()
        );
        let mut messages = vec![];
        for (number, written) in (1..).zip(written) {
            let written = unquoted(&written);
            messages.push(message(written).with_context(|| format!("message {number}"))?);
        }
        let system = first_of(record, &["system", "system_prompt"]);
        if !system.is_null() {
            let system = json!({"role": "system", "content": unquoted_parts(system)});
            let system = message(system).context("its system prompt")?;
            if system["content"] != "" && system["content"] != messages[0]["content"] {
                messages.insert(0, system);
            }
        }
        Ok(Self {
            messages,
            variables: variables(record)?,
        })
    }

    pub fn awaits_answer(&self) -> bool {
        self.messages
            .last()
            .is_some_and(|last| last["role"] == "user")
    }

    /// Adds the messages of a conversation that continues this one.
    pub fn append(&mut self, rest: Self) {
        self.messages.extend(rest.messages);
    }

    /// Gives the words of all messages without their roles, for a model that has no template.
    pub fn plain_text(&self) -> String {
        let parts = self.messages.iter().flat_map(|message| {
            ["reasoning_content", "content"].map(|name| message.get(name)?.as_str())
        });
        parts.flatten().collect::<Vec<_>>().join("\n")
    }
}

/// Gives the first of these fields that has a value, or null.
pub fn first_of<'v>(record: &'v Value, names: &[&str]) -> &'v Value {
    let mut values = names.iter().map(|name| &record[name]);
    values
        .find(|value| !value.is_null())
        .unwrap_or(&Value::Null)
}

/// Parses a string of JSON. Data sets often store lists and objects so, to give a column one type.
pub fn unquoted(value: &Value) -> Value {
    match value.as_str() {
        Some("") => Value::Null,
        Some(text) => serde_json::from_str(text).unwrap_or_else(|_| value.clone()),
        None => without_nulls(value),
    }
}

/// Unquotes a list of typed parts or messages. Any other string is a text, even if it is JSON.
pub fn unquoted_parts(value: &Value) -> Value {
    let parts = unquoted(value);
    match first_of(&parts[0], &["type", "role", "from"]).is_string() {
        true => parts,
        false => value.clone(),
    }
}

/// Arrow gives every object of a column the same fields, and fills in null for those that one did not have.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        Value::Object(fields) => {
            let filled = fields.iter().filter(|(_, value)| !value.is_null());
            filled
                .map(|(name, value)| (name, without_nulls(value)))
                .collect()
        }
        other => other.clone(),
    }
}

fn variables(record: &Value) -> Result<Fields> {
    let mut variables = match unquoted(&record["chat_template_kwargs"]) {
        Value::Object(variables) => variables,
        Value::Null => Fields::new(),
        _ => bail!("its chat_template_kwargs are not an object"),
    };
    for (name, written) in [
        ("tools", first_of(record, &["tools", "functions"])),
        ("documents", &record["documents"]),
    ] {
        let mut items = match unquoted(written) {
            Value::Array(items) if !items.is_empty() => items,
            Value::Array(_) | Value::Null => continue,
            _ => bail!("its {name} are not a list"),
        };
        if name == "tools" {
            items = items.into_iter().map(as_function).collect();
        }
        variables.insert(name.into(), items.into());
    }
    Ok(variables)
}

fn message(written: Value) -> Result<Fields> {
    let Value::Object(mut fields) = written else {
        bail!("it is not an object");
    };
    fields.retain(|_, value| !value.is_null());
    let role = take(&mut fields, &["role", "from"]);
    let role = role
        .as_ref()
        .and_then(Value::as_str)
        .context("it has no role")?
        .trim();
    let mut content = take(&mut fields, &["content", "value", "text"]);
    let mut calls = vec![];
    // In ShareGPT's form, a call is a message of its own.
    if matches!(role, "function_call" | "tool_call") {
        calls.extend(content.take());
    }
    for name in ["tool_calls", "function_call"] {
        calls.extend(fields.shift_remove(name));
    }
    let mut reasoning = vec![];
    for name in REASONING_FIELDS {
        reasoning.extend(fields.shift_remove(name).map(text_of).transpose()?);
    }
    if let Some(Value::Array(parts)) = &mut content {
        reasoning.push(take_out_of_parts(parts, &mut calls));
    }

    let calls = tool_calls(&calls)?;
    if !calls.is_empty() {
        fields.insert("tool_calls".into(), calls.into());
    }
    // Some data sets have the same reasoning under several names.
    reasoning.retain(|text| !text.is_empty());
    reasoning.dedup();
    if !reasoning.is_empty() {
        fields.insert("reasoning_content".into(), reasoning.join("\n\n").into());
    }
    let content = match content {
        Some(content) => text_of(content)?,
        None if !reasoning.is_empty() || fields.contains_key("tool_calls") => String::new(),
        None => bail!("it has no content"),
    };
    fields.shift_insert(0, "role".into(), standard_role(role).into());
    fields.shift_insert(1, "content".into(), content.into());
    Ok(fields)
}

fn take(fields: &mut Fields, names: &[&str]) -> Option<Value> {
    names.iter().find_map(|&name| fields.shift_remove(name))
}

/// Removes reasoning and tool calls from the parts of a message's content. Returns the reasoning.
fn take_out_of_parts(parts: &mut Vec<Value>, calls: &mut Vec<Value>) -> String {
    let mut reasoning = String::new();
    parts.retain(|part| {
        let kind = part["type"].as_str().unwrap_or_default();
        match (kind, first_of(part, &["value", "text", kind])) {
            ("reasoning" | "thinking", Value::String(text)) => reasoning += text,
            ("tool_call" | "tool_use", Value::Null) => calls.push(part.clone()),
            ("tool_call", call) => calls.push(call.clone()),
            _ => return true,
        }
        false
    });
    reasoning
}

fn standard_role(role: &str) -> &str {
    match role.to_ascii_lowercase().as_str() {
        "system" | "developer" => "system",
        "user" | "human" | "prompter" => "user",
        "assistant" | "gpt" | "chatgpt" | "bard" | "bing" | "model" | "bot" | "chatbot" | "ai"
        | "function_call" | "tool_call" => "assistant",
        "tool" | "observation" | "function" | "function_response" | "tool_response"
        | "tool_result" | "ipython" => "tool",
        _ => role,
    }
}

fn text_of(content: Value) -> Result<String> {
    match content {
        Value::String(text) => Ok(text),
        Value::Array(parts) if parts.iter().all(|part| part["type"].is_string()) => {
            let mut text = String::new();
            for part in &parts {
                let kind = &part["type"];
                let piece = part["text"].as_str().or(part["value"].as_str());
                let piece =
                    piece.filter(|_| kind.as_str().is_some_and(|kind| kind.ends_with("text")));
                text += piece.with_context(|| {
                    format!("it has a part of type {kind}, and only text is read")
                })?;
            }
            Ok(text)
        }
        // A tool's result may be any value.
        other => Ok(super::tojson::with_spaces(&other)),
    }
}

/// Each of `written` is a call or a list of them.
fn tool_calls(written: &[Value]) -> Result<Vec<Value>> {
    let mut calls = vec![];
    for written in written {
        match unquoted(written) {
            Value::Null => {}
            Value::Array(several) => calls.extend(several.into_iter().map(as_function)),
            single => calls.push(as_function(single)),
        }
    }
    for call in &mut calls {
        let function = call["function"].as_object_mut();
        let function = function
            .filter(|function| function.get("name").is_some_and(Value::is_string))
            .context("it has a tool call without a name")?;
        let arguments = take(function, &["arguments", "parameters", "input", "args"]);
        let arguments = match arguments.unwrap_or_default() {
            quoted @ Value::String(_) => unquoted(&quoted),
            given => given,
        };
        let arguments = if arguments.is_null() {
            json!({})
        } else {
            arguments
        };
        function.insert("arguments".into(), arguments);
    }
    Ok(calls)
}

/// Templates expect a tool or a call under the key `function`, which some data sets leave out.
fn as_function(item: Value) -> Value {
    let item = if item.is_string() {
        unquoted(&item)
    } else {
        item
    };
    if item.get("function").is_some() {
        return item;
    }
    match item.get("id") {
        Some(id) => json!({"id": id, "type": "function", "function": item}),
        None => json!({"type": "function", "function": item}),
    }
}
