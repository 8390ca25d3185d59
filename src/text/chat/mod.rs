//! Conversations, and the chat templates that write them as the model was trained to read them.

mod conversation;
mod jinja;
mod sources;
mod template;
mod tojson;

pub use conversation::Conversation;
pub use sources::{ModelTemplates, read_template};
pub use template::{ChatTemplate, TemplateTokens};
