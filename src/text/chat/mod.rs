//! Conversations, and the chat templates that write them as the model was trained to read them.

mod conversation;
mod dialect;
mod jinja;
mod limits;
mod omissions;
mod sources;
mod template;
mod tojson;

pub use conversation::{Conversation, REASONING_FIELDS, first_of, unquoted, unquoted_parts};
pub use limits::StepLimit;
pub use omissions::Omissions;
pub use sources::{ModelTemplates, read_template};
pub use template::{ChatTemplate, TemplateTokens};
