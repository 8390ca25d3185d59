//! One chat template, and what it does with tool calls and reasoning.

use anyhow::{Result, anyhow, ensure};
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::jinja::{self, TEMPLATE_NAME};

/// The trial conversations hold this word where a template may leave something out.
const TRIAL_WORD: &str = "marigold";

/// The spellings that a template has as `bos_token` and `eos_token`.
#[derive(Clone, Debug, Default)]
pub struct TemplateTokens {
    pub bos: String,
    pub eos: String,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    tokens: TemplateTokens,
    /// Some templates write a tool call only if it is in the form of OpenAI's API.
    wants_openai_calls: bool,
    omits_calls: bool,
    omits_reasoning: bool,
}

impl ChatTemplate {
    pub fn new(source: &str, tokens: TemplateTokens) -> Result<Self> {
        let environment = jinja::compile(source)
            .map_err(|error| anyhow!("cannot read the chat template: {}", describe(&error)))?;
        let mut template = Self {
            environment,
            tokens,
            wants_openai_calls: false,
            omits_calls: false,
            omits_reasoning: false,
        };
        template.omits_reasoning = !template.writes_trial_word(trial_reasoning());
        if !template.writes_trial_word(trial_call()) {
            template.wants_openai_calls = true;
            template.omits_calls = !template.writes_trial_word(trial_call());
            template.wants_openai_calls = !template.omits_calls;
        }
        Ok(template)
    }

    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        let template = self.environment.get_template(TEMPLATE_NAME)?;
        let text = template
            .render(Serde(self.variables(conversation)))
            .map_err(|error| anyhow!("the chat template refuses it: {}", describe(&error)))?;
        ensure!(
            !text.trim().is_empty(),
            "the chat template writes nothing for it"
        );
        Ok(text)
    }

    /// Gives all that the template sees of a conversation.
    pub fn variables(&self, conversation: &Conversation) -> Value {
        let mut variables = json!({
            "bos_token": self.tokens.bos,
            "eos_token": self.tokens.eos,
            "tools": null,
            "documents": null,
            "add_generation_prompt": false,
        });
        for (name, value) in &conversation.variables {
            variables[name] = value.clone();
        }
        variables["messages"] = match self.wants_openai_calls {
            true => json!(conversation.openai_messages()),
            false => json!(conversation.messages),
        };
        variables
    }

    /// Warns of the parts of a conversation that the template has no place for.
    pub fn omissions(&self, conversation: &Conversation) -> Vec<String> {
        let mut warnings = vec![];
        for (is_omitted, field, words) in [
            (self.omits_calls, "tool_calls", "tool calls"),
            (self.omits_reasoning, "reasoning_content", "reasoning"),
        ] {
            if is_omitted && conversation.has(field) {
                warnings.push(format!(
                    "the chat template leaves out the {words} of the conversations; --chat-template-file names another"
                ));
            }
        }
        warnings
    }

    fn writes_trial_word(&self, record: Value) -> bool {
        let text = Conversation::from_record(&record).and_then(|trial| self.render(&trial));
        text.is_ok_and(|text| text.contains(TRIAL_WORD))
    }
}

fn trial_reasoning() -> Value {
    json!({"messages": [
        {"role": "user", "content": "Name a flower."},
        {"role": "assistant", "reasoning_content": TRIAL_WORD, "content": "A rose."},
    ]})
}

fn trial_call() -> Value {
    let flower = json!({"type": "string", "description": "Its name."});
    let parameters =
        json!({"type": "object", "properties": {"flower": flower}, "required": ["flower"]});
    // Mistral's templates demand an id of nine characters.
    let id = "call00001";
    json!({
        "tools": [{"name": "sow", "description": "Sows a flower.", "parameters": parameters}],
        "messages": [
            {"role": "user", "content": "Sow one."},
            {"role": "assistant", "tool_calls": [{"id": id, "name": "sow", "arguments": {"flower": TRIAL_WORD}}]},
            {"role": "tool", "tool_call_id": id, "name": "sow", "content": "done"},
            {"role": "assistant", "content": "It is sown."},
        ],
    })
}

fn describe(error: &minijinja::Error) -> String {
    let cause = error
        .detail()
        .map_or_else(|| error.kind().to_string(), str::to_owned);
    match error.line() {
        Some(line) => format!("{cause} (line {line} of the template)"),
        None => cause,
    }
}
