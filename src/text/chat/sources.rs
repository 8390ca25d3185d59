//! Where chat templates come from: the model's keys, or a file.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::conversation::Conversation;
use super::template::{ChatTemplate, TemplateTokens};
use crate::foreign;
use crate::gguf::Metadata;
use crate::text::encoding;
use crate::text::tokenizer::Tokenizer;

const KEY: &str = "tokenizer.chat_template";
/// Real templates have at most a few dozen kilobytes.
const MOST_FILE_BYTES: u64 = 1 << 20;

pub struct ModelTemplates {
    usual: ChatTemplate,
    /// Some models have a second template, for conversations with tools.
    for_tools: Option<ChatTemplate>,
}

impl ModelTemplates {
    /// `replacement` is the source of a template that takes the place of the model's.
    pub fn new(
        tokenizer: &Tokenizer,
        metadata: &Metadata,
        replacement: Option<&str>,
    ) -> Result<Self> {
        let spelling = |role: &str| -> Result<String> {
            let id = metadata.usize(&format!("tokenizer.ggml.{role}_token_id"))?;
            Ok(id.and_then(|id| tokenizer.spelling(id)).unwrap_or_default())
        };
        let tokens = TemplateTokens {
            bos: spelling("bos")?,
            eos: spelling("eos")?,
        };
        let compile = |source: &str| ChatTemplate::new(source, tokens.clone());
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

    pub fn for_conversation(&self, conversation: &Conversation) -> &ChatTemplate {
        match &self.for_tools {
            Some(template) if conversation.variables.contains_key("tools") => template,
            _ => &self.usual,
        }
    }
}

pub fn read_template(path: &Path) -> Result<String> {
    let read = || {
        ensure!(
            path.metadata()?.len() <= MOST_FILE_BYTES,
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
