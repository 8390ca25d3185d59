//! One chat template, and the search for the form of conversation of which it drops the least.

use anyhow::{Result, anyhow, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use super::dialect::{Dialect, ReasoningForm, SystemForm};
use super::jinja::TEMPLATE_NAME;
use super::omissions::{MarkedConversation, SYSTEM};
use super::{Conversation, Omissions, StepLimit, jinja};

/// The spellings that a template has as `bos_token` and `eos_token`.
#[derive(Clone, Debug, Default)]
pub struct TemplateTokens {
    pub bos: String,
    pub eos: String,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    tokens: TemplateTokens,
    dialect: Dialect,
    steps: StepLimit,
}

#[derive(Debug)]
pub struct Rendered {
    pub text: String,
    /// The variables that the template was given.
    pub variables: Value,
    pub omissions: Omissions,
}

impl ChatTemplate {
    /// Finds the template's dialect by trying each on short conversations. One run takes at most `memory` bytes.
    pub fn new(source: &str, tokens: TemplateTokens, memory: usize) -> Result<Self> {
        let steps = StepLimit::within(memory);
        let environment = jinja::compile(source, steps)
            .map_err(|error| anyhow!("cannot read the chat template: {}", describe(&error)))?;
        let mut template = Self {
            environment,
            tokens,
            steps,
            dialect: Dialect {
                reasoning: ReasoningForm::Usual,
                has_openai_calls: false,
            },
        };
        let with_openai_calls = Dialect {
            has_openai_calls: true,
            ..template.dialect
        };
        template.adopt_if_better(with_openai_calls, &[trial_call("")])?;
        for reasoning in ReasoningForm::UNUSUAL {
            let trials = match reasoning {
                // Any template would copy the tags, but a model knows them only if its template names them.
                ReasoningForm::Inline if !source.contains("<think>") => continue,
                ReasoningForm::Inline => vec![trial_answer()],
                _ => vec![trial_answer(), trial_call("It needs sowing.")],
            };
            let dialect = Dialect {
                reasoning,
                ..template.dialect
            };
            template.adopt_if_better(dialect, &trials)?;
        }
        template.check_eos()?;
        Ok(template)
    }

    /// Changes to `dialect` if the trials then lose fewer parts.
    fn adopt_if_better(&mut self, dialect: Dialect, trials: &[Value]) -> Result<()> {
        let losses_in = |dialect: Dialect| -> Result<usize> {
            let mut losses = 0;
            for trial in trials {
                let marked = MarkedConversation::new(&Conversation::from_record(trial)?);
                let variables = self.variables_in(dialect, marked.conversation.clone());
                let text = unless_endless(self.write(&variables))?.unwrap_or_default();
                if dialect.reasoning.is_garbled_in(&text) {
                    return Ok(usize::MAX);
                }
                losses += marked.omissions_in(&text).all_lost();
            }
            Ok(losses)
        };
        if losses_in(dialect)? < losses_in(self.dialect)? {
            self.dialect = dialect;
        }
        Ok(())
    }

    /// Without its EOS, a template would run the turns together.
    fn check_eos(&self) -> Result<()> {
        let mut variables = self.variables(&Conversation::from_record(&trial_answer())?);
        let as_given = self.write(&variables).ok();
        variables["eos_token"] = "</s>".into();
        ensure!(
            !self.tokens.eos.is_empty() || self.write(&variables).ok() == as_given,
            "the chat template writes eos_token, but the model names none; \
             give it with --override-kv tokenizer.ggml.eos_token_id=int:ID"
        );
        Ok(())
    }

    /// Moves system messages only if the template refuses or drops them where they are.
    pub fn render(&self, conversation: &Conversation) -> Result<Rendered> {
        let mut best = unless_endless(self.render_as(SystemForm::AsGiven, conversation))?;
        let mut roles = conversation.messages.iter().map(|it| &it["role"]);
        if !roles.any(|role| role == "system") {
            return best;
        }
        let losses = |outcome: &Result<Rendered>| match outcome {
            Ok(rendered) => rendered.omissions.lost(SYSTEM),
            Err(_) => usize::MAX,
        };
        for form in [SystemForm::OneAtStart, SystemForm::InUserMessages] {
            if losses(&best) == 0 {
                break;
            }
            let other = unless_endless(self.render_as(form, conversation))?;
            if losses(&other) < losses(&best) {
                best = other;
            }
        }
        best
    }

    fn render_as(&self, form: SystemForm, conversation: &Conversation) -> Result<Rendered> {
        let variables_of =
            |it: &Conversation| self.variables_in(self.dialect, form.apply(it.clone()));
        let marked = MarkedConversation::new(conversation);
        let omissions = match unless_endless(self.write(&variables_of(&marked.conversation)))? {
            Ok(text) => marked.omissions_in(&text),
            Err(_) => Omissions::unknown(),
        };
        drop(marked);
        let variables = variables_of(conversation);
        let text = self.write(&variables)?;
        ensure!(
            !text.trim().is_empty(),
            "the chat template writes nothing for it"
        );
        Ok(Rendered {
            text,
            variables,
            omissions,
        })
    }

    /// Gives the template's variables for a conversation, with system messages left where they are.
    pub fn variables(&self, conversation: &Conversation) -> Value {
        self.variables_in(self.dialect, conversation.clone())
    }

    fn variables_in(&self, dialect: Dialect, conversation: Conversation) -> Value {
        let mut variables = json!({
            "bos_token": self.tokens.bos,
            "eos_token": self.tokens.eos,
            "tools": null,
            "documents": null,
            "add_generation_prompt": false,
        });
        for (name, value) in dialect.variables(conversation) {
            variables[name] = value;
        }

        variables
    }

    fn write(&self, variables: &Value) -> Result<String> {
        let template = self.environment.get_template(TEMPLATE_NAME)?;
        template
            .render(Serde(variables))
            .map_err(|error| match error.kind() {
                ErrorKind::OutOfFuel => anyhow!(describe(&error)).context(self.steps),
                _ => anyhow!("the chat template refuses it: {}", describe(&error)),
            })
    }
}

/// Makes running out of fuel the outer error, which is fatal. Any other is the inner one, since another form of the
/// conversation may be accepted.
fn unless_endless<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.is::<StepLimit>() => Err(error),
        outcome => Ok(outcome),
    }
}

fn trial_answer() -> Value {
    json!({"messages": [
        {"role": "user", "content": "Name a flower."},
        {"role": "assistant", "reasoning_content": "Roses are flowers.", "content": "A rose."},
    ]})
}

fn trial_call(reasoning: &str) -> Value {
    let flower = json!({"type": "string", "description": "Its name."});
    let parameters =
        json!({"type": "object", "properties": {"flower": flower}, "required": ["flower"]});
    // Mistral's templates demand an id of nine characters.
    let id = "call00001";
    let call = json!({"id": id, "name": "sow", "arguments": {"flower": "rose"}});
    json!({
        "tools": [{"name": "sow", "description": "Sows a flower.", "parameters": parameters}],
        "messages": [
            {"role": "user", "content": "Sow one."},
            {"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]},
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
