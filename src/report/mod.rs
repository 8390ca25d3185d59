//! What a run found, as JSON, tables and HTML.

mod assemble;
mod evaluation;
mod html;
mod imatrix_tables;
mod json;
mod merge;
mod number;
mod planning;
mod ranking;
mod recipe_summary;
mod refinement;
mod schema;
mod tables;
mod validate;

pub use assemble::{ReportSources, quantized_header_bytes};
pub use evaluation::write_evaluations;
pub use html::write_html;
pub use imatrix_tables::write_imatrix_statistics;
pub use ranking::{Ranked, Ranking, Scope};
pub use recipe_summary::RecipeSummary;
pub use refinement::{Kept, Verdict, write_refinement};
pub use schema::*;
pub use tables::{write_lim_scores, write_ranking, write_similarity, write_weight_scores};
