//! Fetches models from Hugging Face into the cache that its own client and llama.cpp use.

mod agent;
mod cache;
mod choose;
mod client;
mod download;
mod event;
mod fetch;
mod listing;
mod retry;
mod settings;

pub use event::Event;
pub use fetch::fetch_model;
pub use settings::Settings;
