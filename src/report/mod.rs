//! Lays results out as tables, JSON and HTML, and reads them back.

mod assemble;
mod evaluation;
mod format;
mod html;
mod imatrix;
mod json;
mod ranking_source;
mod recipe;
mod refinement;
mod scores;

pub use assemble::{ReportSources, quantized_header_bytes};
pub use evaluation::{EvaluatedFile, EvaluationReport};
pub use html::{
    is_evaluation_page_of, is_page_of, is_plot_of, write_evaluation_html, write_html, write_plot,
};
pub use imatrix::{describe_imatrix, write_comparison, write_imatrix_statistics};
pub use ranking_source::RankingSource;
pub use recipe::{
    describe_placement, describe_shortfall, describe_types, is_recipe_like, ladder_notes,
    recipe_notes, write_ladder,
};
pub use refinement::write_refinement;
pub use scores::{write_lim_scores, write_ranking, write_similarity, write_weight_scores};
