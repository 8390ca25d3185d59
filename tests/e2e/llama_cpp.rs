//! Runs llama.cpp's tools, from the folder that `LLAMA_CPP_BIN` names.

use std::path::PathBuf;

use lim_imatrix::gguf::layer_of;

use crate::harness::{Folder, JOB, Run};
use crate::support::entries::Entries;
use crate::support::tiny::Model;

/// Keys and values in f32, so that the reference has no more rounding than it must.
const EXACT: &str = "-fa off -ctk f32 -ctv f32 --fit off";

/// The run that is compared, on both sides.
pub const COMPARED: &str = "--chunks 2 --process-output";

/// Of a deep model, only the first layers are compared. The output's entry and the perplexity stand for the others.
/// AltUp's own tensors get no entries here, since no quantizer converts them.
pub fn is_compared(tensor: &str) -> bool {
    layer_of(tensor).is_none_or(|layer| layer < 5) && !tensor.contains(".altup_")
}

/// Builds up to b10572 have an earlier form of the delta rule's L2 norm, which differs by about the model's epsilon.
/// So such a model gets one as small as those of published models. `library.rs` checks the large one.
pub fn suited_to_older_builds(mut model: Model) -> Model {
    let architecture = model.architecture().to_owned();
    let with_delta_rule = [
        "qwen3next",
        "qwen35",
        "qwen35moe",
        "kimi-linear",
        "bailingmoe3",
    ];
    if with_delta_rule.contains(&architecture.as_str()) {
        model.metadata.set(
            format!("{architecture}.attention.layer_norm_rms_epsilon"),
            1e-6,
        );
    }
    model
}

/// What a run of `llama-imatrix` gives.
pub struct Outcome {
    pub entries: Entries,
    pub perplexity: f64,
}

/// A path from the environment, for a test that was asked for by name or with `--ignored`.
pub fn required_path(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable).unwrap_or_else(|| panic!("this test needs {variable}"));
    std::path::absolute(path).unwrap()
}

#[track_caller]
pub fn run(folder: &Folder, tool: &str, args: &str) -> Run {
    let output = folder
        .program(required_path("LLAMA_CPP_BIN").join(tool), args)
        .output();
    Run::of(
        args,
        output.unwrap_or_else(|error| panic!("cannot run {tool}: {error}")),
    )
    .succeeded()
}

/// The run of [`COMPARED`] on a tiny model.
#[track_caller]
pub fn reference(folder: &Folder, flags: &str) -> Outcome {
    let mut found = outcome(folder, &format!("{JOB} {COMPARED} -b 64 -t 1 {flags}"));
    found.entries.retain(|name, _| is_compared(name));
    found
}

/// Also leaves its imatrix in `reference.gguf`.
#[track_caller]
pub fn outcome(folder: &Folder, args: &str) -> Outcome {
    let args = format!("{args} {EXACT} -o reference.gguf");
    // It prints from a thread that it does not wait for, so a short run may lose its last lines.
    let mut runs = (0..20).map(|_| run(folder, "llama-imatrix", &args));
    let whole = runs
        .find(|run| run.stdout.contains("+/-"))
        .expect("llama-imatrix printed no perplexity");
    Outcome {
        entries: folder.entries("reference.gguf"),
        perplexity: whole.perplexity(),
    }
}

/// Saves the logits of `model.gguf` for [`divergence`]. `text` has the flags that choose the text and its chunks.
#[track_caller]
pub fn save_logits(folder: &Folder, text: &str) {
    let args = format!("-m model.gguf {text} --kl-divergence-base logits");
    run(folder, "llama-perplexity", &args);
}

/// The mean KL divergence of `file` from the saved logits.
#[track_caller]
pub fn divergence(folder: &Folder, file: &str, text: &str) -> f64 {
    let args = format!("-m {file} {text} --kl-divergence-base logits --kl-divergence");
    // On a busy machine llama.cpp can exit before its logging thread has printed the summary.
    let mut attempts = (0..20).map(|_| run(folder, "llama-perplexity", &args).stdout);
    let mean = |said: String| {
        let (_, rest) = said.split_once("Mean    KLD:")?;
        rest.split_whitespace().next()?.parse().ok()
    };
    attempts
        .find_map(mean)
        .expect("llama-perplexity prints a summary")
}
