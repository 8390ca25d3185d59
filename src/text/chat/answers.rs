//! Finds the assistant's answers among token ids, by the tokens that the chat template writes around them.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Conversation, ModelTemplates};
use crate::gguf::Metadata;
use crate::text::tokenizer::Tokenizer;

pub struct AnswerMarks {
    /// The tokens from the end of a user's text up to an answer.
    opening: Vec<u32>,
    /// The runs of tokens of which any ends an answer.
    closings: Vec<Vec<u32>>,
}

impl AnswerMarks {
    /// Renders trial conversations that differ in one message. What their ids share is the template's own.
    pub fn new(
        templates: &ModelTemplates,
        tokenizer: &Tokenizer,
        metadata: &Metadata,
    ) -> Result<Self> {
        let ids_of = |texts: &[&str]| -> Result<Vec<u32>> {
            let roles = ["user", "assistant"].into_iter().cycle();
            let message = |(role, text)| json!({"role": role, "content": text});
            let messages = Vec::from_iter(roles.zip(texts).map(message));
            let mut conversation = Conversation::from_record(&json!({"messages": messages}))?;
            let is_open = texts.len() % 2 == 1;
            let variables = &mut conversation.variables;
            variables.insert("add_generation_prompt".into(), is_open.into());
            let text = templates.usual.render(&conversation)?.text;
            Ok(tokenizer.encode(text.as_bytes(), true))
        };
        let whole = ids_of(&["Which", "Rose", "Why", "Red"])?;

        // A prompt may go on into a block of reasoning, which earlier answers lack.
        let prompt = ids_of(&["Which"])?;
        let after_question = prompt.len() - shared_end(&prompt, &ids_of(&["2"])?);
        let opening = prompt.get(after_question..shared_start(&prompt, &whole));

        let after_answer =
            whole.len() - shared_end(&whole, &ids_of(&["Which", "2", "Why", "Red"])?);
        let next_question = shared_start(&whole, &ids_of(&["Which", "Rose", "2", "Red"])?);
        let mut closing = whole.get(after_answer..next_question).unwrap_or_default();
        // After its first control token, the last answer of a conversation differs from the others.
        if let Some(place) = closing.iter().position(|&id| tokenizer.is_control(id)) {
            closing = &closing[place..=place];
        }

        let opening = opening.unwrap_or_default().to_vec();
        ensure!(
            !opening.is_empty() && !closing.is_empty(),
            "the chat template does not mark where an answer starts and ends"
        );
        let mut closings = vec![closing.to_vec()];
        // A tool call may end with another token than a message to the user.
        for role in ["eos", "eot", "eom"] {
            let id = metadata.usize(&format!("tokenizer.ggml.{role}_token_id"))?;
            closings.extend(id.map(|id| vec![id as u32]));
        }
        Ok(Self { opening, closings })
    }

    /// Lists the positions whose next token belongs to an answer or closes it. An answer that began in an earlier chunk
    /// does not count, since the model cannot see that the turn is its own.
    pub fn positions_in(&self, chunk: &[u32]) -> Vec<u32> {
        let mut positions = vec![];
        let mut is_in_answer = false;
        for len in 1..chunk.len() {
            let seen = &chunk[..len];
            let has_closed = self.closings.iter().any(|marks| seen.ends_with(marks));
            is_in_answer = seen.ends_with(&self.opening) || (is_in_answer && !has_closed);
            if is_in_answer {
                positions.push(len as u32 - 1);
            }
        }
        positions
    }
}

fn shared_start(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

fn shared_end(a: &[u32], b: &[u32]) -> usize {
    let pairs = a.iter().rev().zip(b.iter().rev());
    pairs.take_while(|(a, b)| a == b).count()
}
