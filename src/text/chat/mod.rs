//! Conversations, and the chat templates that render them.

mod answers;
mod conversation;
mod dialect;
mod jinja;
mod omissions;
mod template;
mod tojson;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::jinja::MAX_SOURCE_BYTES;
use super::encoding;
use super::tokenizer::Tokenizer;
use crate::foreign;
use crate::gguf::Metadata;

pub use answers::AnswerMarks;
pub use conversation::{Conversation, REASONING_FIELDS, first_of, unquoted, unquoted_parts};
pub use jinja::StepLimit;
pub use omissions::Omissions;
pub use template::{ChatTemplate, TemplateTokens};

const KEY: &str = "tokenizer.chat_template";

pub struct ModelTemplates {
    usual: ChatTemplate,
    /// The `tool_use` template, which some models have for conversations with tools.
    for_tools: Option<ChatTemplate>,
}

impl ModelTemplates {
    /// `replacement` is the source of a template that takes the place of the model's.
    pub fn new(
        tokenizer: &Tokenizer,
        metadata: &Metadata,
        replacement: Option<&str>,
        memory: usize,
    ) -> Result<Self> {
        let tokens = template_tokens(tokenizer, metadata)?;
        let compile = |source: &str| ChatTemplate::new(source, tokens.clone(), memory);
        if let Some(source) = replacement {
            return Ok(Self {
                usual: compile(source)?,
                for_tools: None,
            });
        }
        let usual = metadata.str(KEY)?.with_context(|| {
            format!("the model has no chat template for the conversations (key {KEY}); name one with --chat-template-file")
        })?;
        Ok(Self {
            usual: compile(usual)?,
            for_tools: metadata
                .str(&format!("{KEY}.tool_use"))?
                .map(compile)
                .transpose()?,
        })
    }

    pub fn is_in(metadata: &Metadata) -> bool {
        metadata.get(KEY).is_some()
    }

    pub fn for_conversation(&self, conversation: &Conversation) -> &ChatTemplate {
        match &self.for_tools {
            Some(template) if conversation.variables.contains_key("tools") => template,
            _ => &self.usual,
        }
    }
}

fn template_tokens(tokenizer: &Tokenizer, metadata: &Metadata) -> Result<TemplateTokens> {
    let id = |role: &str| metadata.usize(&format!("tokenizer.ggml.{role}_token_id"));
    // Where the keys are missing, llama.cpp takes SentencePiece's usual ids.
    let is_sentencepiece = metadata.str("tokenizer.ggml.model")? == Some("llama");
    let usual = |id: usize| is_sentencepiece.then_some(id);
    let added_bos = tokenizer.bos().map(|id| id as usize);
    let spell = |id: Option<usize>| id.and_then(|id| tokenizer.spelling(id)).unwrap_or_default();
    Ok(TemplateTokens {
        bos: spell(id("bos")?.or(added_bos).or(usual(1))),
        eos: spell(id("eos")?.or(usual(2)).or(id("eot")?)),
    })
}

pub fn read_template(path: &Path) -> Result<String> {
    let read = || {
        ensure!(
            path.metadata()?.len() <= MAX_SOURCE_BYTES as u64,
            "it is larger than 1 MiB"
        );
        let bytes = encoding::decode(&std::fs::read(path)?, true)?.bytes;
        ensure!(
            !foreign::is_json(&bytes),
            "it is JSON; save its chat_template alone, as `jq -r .chat_template` does"
        );
        let source = String::from_utf8(bytes).ok().context("it is not UTF-8")?;
        ensure!(source.contains("messages"), "it never reads `messages`");
        Ok(source)
    };
    read().with_context(|| format!("cannot use {} as a chat template", path.display()))
}
