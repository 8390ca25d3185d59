//! Finds the text or the conversation among a record's fields.

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};

use crate::text::chat::{Conversation, REASONING_FIELDS, first_of, unquoted, unquoted_parts};

const TEXT_FIELDS: [&str; 2] = ["text", "content"];
const PROMPT_FIELDS: [&str; 2] = ["instruction", "prompt"];
/// The context of a prompt, in Alpaca's format and in Dolly's.
const INPUT_FIELDS: [&str; 2] = ["input", "context"];
const ANSWER_FIELDS: [&str; 4] = ["output", "completion", "response", "chosen"];
/// Earlier pairs of a prompt and an answer, in LLaMA-Factory's form.
const HISTORY_FIELD: &str = "history";
/// Fields of metadata, which are never a record's text.
const LABEL_FIELDS: [&str; 11] = [
    "id",
    "uuid",
    "url",
    "label",
    "source",
    "lang",
    "language",
    "category",
    "split",
    "date",
    "timestamp",
];

pub enum RecordContent {
    Text(String),
    Conversation(Conversation),
    /// A prompt and its answer, which can do without a chat template.
    Exchange(Conversation),
}

/// Which fields of one file's records are read. Names match in any case.
#[derive(Clone)]
pub struct FieldChoice<'a> {
    /// The names of `--text-field`, in lower case.
    named: &'a [String],
    /// The only field with text in the first record, if that has none of the usual ones.
    pub sole: Option<String>,
    is_settled: bool,
}

impl<'a> FieldChoice<'a> {
    pub fn new(named: &'a [String]) -> Self {
        Self {
            named,
            sole: None,
            is_settled: false,
        }
    }

    /// Sets `sole` from a file's first record. Later ones are ignored, so that a stray record with only an error
    /// message does not pass for a text.
    pub fn settle(&mut self, record: &Value) {
        if std::mem::replace(&mut self.is_settled, true) || self.knows(record) {
            return;
        }
        let is_candidate = |(name, value): &(String, &Value)| {
            let is_label = LABEL_FIELDS.contains(&name.as_str()) || name.ends_with("_id");
            // The cells of a CSV file are all strings.
            let is_scalar = |text: &str| text.trim().parse::<f64>().is_ok();
            !(is_label
                || value.is_number()
                || value.is_boolean()
                || value.as_str().is_some_and(is_scalar))
        };
        let mut candidates: Vec<_> = fields_of(record).filter(is_candidate).collect();
        if candidates.len() == 1 && !candidates[0].1.is_object() {
            self.sole = candidates.pop().map(|(name, _)| name);
        }
    }

    /// Whether a record has a field of `--text-field`, or the usual fields of some form.
    pub fn knows(&self, record: &Value) -> bool {
        let has =
            |names: &[&str]| fields_of(record).any(|(name, _)| names.contains(&name.as_str()));
        self.named_in(record).next().is_some()
            || has(&Conversation::MESSAGE_FIELDS)
            || has(&TEXT_FIELDS)
            || has(&PROMPT_FIELDS) && has(&ANSWER_FIELDS)
    }

    pub fn named_in(&self, record: &Value) -> impl Iterator<Item = &'a String> {
        let is_in_record = |name: &&String| fields_of(record).any(|(own, _)| own == **name);
        self.named.iter().filter(is_in_record)
    }

    /// Fails if records with these columns have nothing to read.
    pub fn check_columns(&self, record: &Value) -> Result<()> {
        if self.knows(record) || self.sole.is_some() {
            return Ok(());
        }
        Err(unknown_form(record))
    }

    pub fn uses(&self, column: &str) -> bool {
        let column = column.trim().to_lowercase();
        let usual: [&[&str]; 8] = [
            &Conversation::MESSAGE_FIELDS,
            &Conversation::OTHER_FIELDS,
            &TEXT_FIELDS,
            &PROMPT_FIELDS,
            &INPUT_FIELDS,
            &ANSWER_FIELDS,
            &REASONING_FIELDS,
            &[HISTORY_FIELD],
        ];
        usual.concat().contains(&column.as_str())
            || self
                .named
                .iter()
                .chain(&self.sole)
                .any(|name| *name == column)
    }

    pub fn content_of(&self, record: Value) -> Result<RecordContent> {
        let record = match record {
            Value::String(text) => return Ok(RecordContent::Text(text)),
            Value::Array(_) => return content_in(&[&record], &Value::Null).context("it is a list"),
            Value::Object(fields) => {
                let lowered = |(name, value): (String, Value)| (name.trim().to_lowercase(), value);
                Value::from_iter(fields.into_iter().map(lowered))
            }
            _ => bail!("a record must be a string or a JSON object, such as {{\"text\": \"...\"}}"),
        };
        let chosen = self.named.iter().chain(&self.sole);
        let chosen: Vec<_> = chosen.filter_map(|name| record.get(name)).collect();
        if !chosen.is_empty() {
            return content_in(&chosen, &record);
        }
        let has = |names: &[&str]| !first_of(&record, names).is_null();
        if has(&Conversation::MESSAGE_FIELDS) {
            let mut conversation = Conversation::from_record(&record)?;
            if conversation.awaits_answer() && has(&ANSWER_FIELDS) {
                conversation.append(Conversation::new(answer(&record), &Value::Null)?);
            }
            Ok(RecordContent::Conversation(conversation))
        } else if !has(&["text"]) && has(&PROMPT_FIELDS) && has(&ANSWER_FIELDS) {
            exchange(&record)
        } else if TEXT_FIELDS.iter().any(|name| record.get(name).is_some()) {
            content_in(&[first_of(&record, &TEXT_FIELDS)], &record)
        } else {
            Err(unknown_form(&record))
        }
    }
}

fn fields_of(record: &Value) -> impl Iterator<Item = (String, &Value)> {
    let fields = record.as_object().into_iter().flatten();
    fields.map(|(name, value)| (name.trim().to_lowercase(), value))
}

fn unknown_form(record: &Value) -> anyhow::Error {
    let filled = fields_of(record).filter(|(_, value)| !value.is_null());
    let names: Vec<_> = filled.map(|(name, _)| name).take(12).collect();
    match names.is_empty() {
        true => anyhow!("it is empty"),
        false => anyhow!(
            "it has no messages, text, or prompt with an answer, only {}; --text-field names the field to read",
            names.join(", ")
        ),
    }
}

/// Joins the `values` as lines of one text, or as the messages of one conversation.
fn content_in(values: &[&Value], record: &Value) -> Result<RecordContent> {
    let mut items = vec![];
    for &value in values {
        match value {
            Value::Array(several) => items.extend(several),
            Value::Null => {}
            one => items.push(one),
        }
    }
    if items.iter().any(|item| is_message(item)) {
        let messages = items.into_iter().cloned().collect();
        return Conversation::new(messages, record).map(RecordContent::Conversation);
    }
    let lines: Option<Vec<_>> = items.into_iter().map(Value::as_str).collect();
    let lines = lines.context("its text is not a string, nor a list of strings or of messages")?;
    Ok(RecordContent::Text(lines.join("\n")))
}

fn is_message(value: &Value) -> bool {
    first_of(value, &["role", "from"]).is_string()
}

/// Gives the messages that a field holds, or one with this `role` if it holds only content.
fn as_messages(role: &str, field: &Value) -> Vec<Value> {
    match unquoted_parts(field) {
        Value::Array(messages) if messages.iter().any(is_message) => messages,
        message if is_message(&message) => vec![message],
        content => vec![json!({"role": role, "content": content})],
    }
}

fn answer(record: &Value) -> Vec<Value> {
    let mut messages = as_messages("assistant", first_of(record, &ANSWER_FIELDS));
    let reasoning = first_of(record, &REASONING_FIELDS);
    if let Some(Value::Object(last)) = messages.last_mut()
        && reasoning.is_string()
    {
        last.insert("reasoning".into(), reasoning.clone());
    }
    messages
}

fn exchange(record: &Value) -> Result<RecordContent> {
    let history: Option<Vec<[Value; 2]>> = serde_json::from_value(unquoted(&record[HISTORY_FIELD]))
        .ok()
        .context("its history is not a list of pairs")?;
    let mut messages = vec![];
    for [prompt, answer] in history.unwrap_or_default() {
        messages.extend(as_messages("user", &prompt));
        messages.extend(as_messages("assistant", &answer));
    }
    let prompt = first_of(record, &PROMPT_FIELDS);
    let input = first_of(record, &INPUT_FIELDS);
    let prompt = match content_in(&[prompt, input], record) {
        _ if input.is_null() || input == "" => prompt.clone(),
        Ok(RecordContent::Text(text)) => text.into(),
        _ => bail!("its input and its prompt are not both strings"),
    };
    let answer = answer(record);
    // In preference data, the chosen answer often repeats the prompt.
    if !answer.iter().any(|message| message["role"] == "user") {
        messages.extend(as_messages("user", &prompt));
    }
    messages.extend(answer);
    Conversation::new(messages, record).map(RecordContent::Exchange)
}
