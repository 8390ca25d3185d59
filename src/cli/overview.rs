//! The lines that the plans of all long jobs have.

use crate::engine::Plan;
use crate::kernels::Kernel;
use crate::model::Model;
use crate::text::{Corpus, Portion};
use crate::units::format_bytes;

pub fn describe_model(model: &Model, file_name: &str) -> String {
    format!(
        "model: {}, {}, {} layers, {}",
        file_name.escape_debug(),
        model.architecture,
        model.layers.len(),
        format_bytes(model.gguf.file_bytes())
    )
}

/// Gives a line for each data set. A text alone has none.
pub fn describe_datasets(corpus: &Corpus) -> Vec<String> {
    let describe = |Portion { name, chunks }: &Portion| {
        let tokens: usize = chunks.iter().map(|&chunk| corpus.chunks[chunk].len()).sum();
        format!(
            "data set: {}, {tokens} tokens in {} chunks",
            name.escape_debug(),
            chunks.len()
        )
    };
    match corpus.is_mixed {
        true => corpus.portions.iter().map(describe).collect(),
        false => vec![],
    }
}

pub fn describe_memory(plan: &Plan) -> String {
    format!(
        "peak memory: at most {} (limit {})",
        format_bytes(plan.peak_bytes as u64),
        format_bytes(plan.limit as u64)
    )
}

pub fn describe_threads(plan: &Plan, kernel: Kernel) -> String {
    format!("threads: {}, kernel {}", plan.threads, kernel.name())
}
