//! What a run found, as JSON, tables and HTML.

mod html;
mod json;
mod merge;
mod number;
mod planning;
mod ranking;
mod schema;
mod sensitivity;
mod tables;
mod validate;

pub use html::write_html;
pub use ranking::{Ranked, Ranking, Scope};
pub use schema::*;
pub use tables::{write_lim_scores, write_ranking, write_similarity, write_weight_scores};
