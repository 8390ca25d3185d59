//! What a run found, as JSON, tables and HTML.

mod assemble;
mod comparison;
mod evaluation;
mod html;
mod imatrix_tables;
mod json;
mod ladder;
mod merge;
mod number;
mod planning;
mod ranking;
mod ranking_sources;
mod recipe_summary;
mod refinement;
mod schema;
mod similarity_log;
mod tables;
mod validate;

pub use assemble::{ReportSources, quantized_header_bytes};
pub use comparison::write_comparison;
pub use evaluation::{EvaluatedFile, EvaluationReport};
pub use html::{is_evaluation_page_of, is_page_of, write_evaluation_html, write_html};
pub use imatrix_tables::write_imatrix_statistics;
pub use ladder::{is_recipe_like, write_ladder};
pub use ranking::{Ranked, Ranking, Scope};
pub use ranking_sources::RankingSource;
pub use recipe_summary::RecipeSummary;
pub use refinement::write_refinement;
pub use schema::*;
pub use tables::{write_lim_scores, write_ranking, write_similarity, write_weight_scores};
