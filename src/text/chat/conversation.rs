//! A conversation in the form that `transformers` gives to a template, from the forms that data sets have.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

/// Templates read a message's reasoning under either of the first two names.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

type Fields = Map<String, Value>;

#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    /// Each has a `role`, and a string as its `content`. The `arguments` of a tool call are an object.
    pub(super) messages: Vec<Fields>,
    /// These are the template's other variables, such as `tools`.
    pub(super) variables: Fields,
}

impl Conversation {
    /// A record has its messages in one of these.
    pub const MESSAGE_FIELDS: [&str; 3] = ["messages", "conversations", "conversation"];
    pub const OTHER_FIELDS: [&str; 4] = ["system", "tools", "documents", "chat_template_kwargs"];

    pub fn is_in(record: &Value) -> bool {
        messages_in(record).is_some()
    }

    pub fn from_record(record: &Value) -> Result<Self> {
        let Some(Value::Array(written)) = messages_in(record).map(unquoted) else {
            bail!("its messages are not a list");
        };
        ensure!(!written.is_empty(), "its list of messages is empty");
        let mut messages = vec![];
        for (number, written) in (1..).zip(written) {
            messages.push(message(written).with_context(|| format!("message {number}"))?);
        }
        if let Some(system) = record["system"].as_str().filter(|text| !text.is_empty())
            && messages[0]["role"] != "system"
        {
            messages.insert(0, message(json!({"role": "system", "content": system}))?);
        }
        Ok(Self {
            messages,
            variables: variables(record)?,
        })
    }

    /// Whether any message has something in this field.
    pub(super) fn has(&self, field: &str) -> bool {
        let is_filled = |message: &Fields| message.get(field).is_some_and(|value| value != "");
        self.messages.iter().any(is_filled)
    }

    /// Gives the messages as OpenAI's API has them: arguments are a string, and a bare call has null as content.
    pub(super) fn openai_messages(&self) -> Vec<Fields> {
        let mut messages = self.messages.clone();
        for message in &mut messages {
            let Some(Value::Array(calls)) = message.get_mut("tool_calls") else {
                continue;
            };
            for call in calls {
                let arguments = &mut call["function"]["arguments"];
                if !arguments.is_string() {
                    *arguments = super::tojson::with_spaces(arguments).into();
                }
            }
            if message["content"] == "" {
                message["content"] = Value::Null;
            }
        }
        messages
    }
}

fn messages_in(record: &Value) -> Option<&Value> {
    let mut fields = Conversation::MESSAGE_FIELDS
        .iter()
        .map(|name| &record[name]);
    fields.find(|value| !value.is_null())
}

/// Data sets often store a list or an object as a string of JSON, to give its column one type.
fn unquoted(value: &Value) -> Value {
    match value.as_str() {
        Some("") => Value::Null,
        Some(text) => serde_json::from_str(text).unwrap_or_else(|_| value.clone()),
        None => value.clone(),
    }
}

fn variables(record: &Value) -> Result<Fields> {
    let mut variables = match unquoted(&record["chat_template_kwargs"]) {
        Value::Object(variables) => variables,
        Value::Null => Fields::new(),
        _ => bail!("its chat_template_kwargs are not an object"),
    };
    for name in ["tools", "documents"] {
        let mut items = match unquoted(&record[name]) {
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
    let mut take = |names: [&str; 2]| names.iter().find_map(|&name| fields.shift_remove(name));
    let role = take(["role", "from"]);
    let role = role
        .as_ref()
        .and_then(Value::as_str)
        .context("it has no role")?
        .trim();
    let mut content = take(["content", "value"]);
    if let Some(Value::Array(parts)) = &mut content {
        move_parts_to_fields(parts, &mut fields);
    }

    // In ShareGPT's form, a call is a message of its own.
    let calls = match role {
        "function_call" => content.take(),
        _ => fields.shift_remove("tool_calls"),
    };
    let calls = tool_calls(&calls.unwrap_or_default())?;
    if !calls.is_empty() {
        fields.insert("tool_calls".into(), calls.into());
    }
    let reasoning = REASONING_FIELDS
        .iter()
        .find_map(|&name| fields.get(name))
        .cloned();
    if let Some(reasoning) = &reasoning {
        fields.entry("thinking").or_insert(reasoning.clone());
        fields.insert("reasoning_content".into(), reasoning.clone());
    }
    let content = match content {
        Some(content) => text_of(content)?,
        None if reasoning.is_some() || fields.contains_key("tool_calls") => String::new(),
        None => bail!("it has no content"),
    };
    fields.shift_insert(0, "role".into(), standard_role(role).into());
    fields.shift_insert(1, "content".into(), content.into());
    Ok(fields)
}

/// Some data sets have reasoning and calls among the parts of the content, where templates do not look for them.
fn move_parts_to_fields(parts: &mut Vec<Value>, fields: &mut Fields) {
    let mut reasoning = String::new();
    let mut calls = vec![];
    parts.retain(|part| {
        let kind = part["type"].as_str().unwrap_or_default();
        let payload = ["value", "text", kind]
            .iter()
            .find_map(|&name| part.get(name));
        match (kind, payload) {
            ("reasoning" | "thinking", Some(Value::String(text))) => reasoning += text,
            ("tool_call", Some(call)) => calls.push(unquoted(call)),
            _ => return true,
        }
        false
    });
    if !reasoning.is_empty() {
        fields.insert("reasoning_content".into(), reasoning.into());
    }
    if !calls.is_empty() {
        fields.insert("tool_calls".into(), calls.into());
    }
}

fn standard_role(role: &str) -> &str {
    match role.to_ascii_lowercase().as_str() {
        "system" => "system",
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "bard" | "bing" | "model" | "function_call" => {
            "assistant"
        }
        "tool" | "observation" | "function" | "function_response" => "tool",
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

fn tool_calls(written: &Value) -> Result<Vec<Value>> {
    let calls = match unquoted(written) {
        Value::Null => vec![],
        Value::Array(calls) => calls,
        single => vec![single],
    };
    let mut calls: Vec<_> = calls.into_iter().map(as_function).collect();
    for call in &mut calls {
        ensure!(
            call["function"]["name"].is_string(),
            "it has a tool call without a name"
        );
        let arguments = &mut call["function"]["arguments"];
        *arguments = match unquoted(arguments) {
            Value::Null => json!({}),
            given => given,
        };
    }
    Ok(calls)
}

/// Templates expect a tool or a call under the key `function`, which some data sets leave out.
fn as_function(item: Value) -> Value {
    if item.get("function").is_some() {
        return item;
    }
    match item.get("id") {
        Some(id) => json!({"id": id, "type": "function", "function": item}),
        None => json!({"type": "function", "function": item}),
    }
}
