//! The lines that the plans of all long jobs have.

use crate::engine::Plan;
use crate::kernels::Kernel;
use crate::model::Model;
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
