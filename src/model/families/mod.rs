//! Families of architectures. Each file turns the keys of its models into plain descriptions.
//!
//! `plain.rs`, `rope.rs`, `routing.rs` and `windows.rs` describe the parts that they share, and `changes.rs` has the
//! usual ways to alter those.

pub mod architecture;
mod changes;
pub mod file;
mod keys;
pub mod overrides;
mod plain;
mod prediction;
mod rope;
mod routing;
mod streams;
mod windows;

mod alibi;
mod cohere;
mod deepseek;
mod deepseek4;
mod ernie;
mod exaone;
mod gated;
mod gemma;
mod glm;
mod glm5_next;
mod gpt2;
mod gpt_oss;
mod granite;
mod grok;
mod hunyuan;
mod kimi;
mod kimi_k3;
mod lfm;
mod llama;
mod llama_kin;
mod mamba;
mod mimo;
mod minimax;
mod neox;
mod olmo;
mod phi;
mod plamo;
mod qwen;
mod qwen4;
mod shared_experts;
mod smallthinker;

use anyhow::{Context, Result, bail, ensure};

use self::architecture::Architecture;
use crate::gguf::Gguf;

const FAMILIES: &[&[Architecture]] = &[
    llama::ARCHITECTURES,
    granite::ARCHITECTURES,
    qwen::ARCHITECTURES,
    qwen4::ARCHITECTURES,
    deepseek::ARCHITECTURES,
    deepseek4::ARCHITECTURES,
    mamba::ARCHITECTURES,
    lfm::ARCHITECTURES,
    kimi::ARCHITECTURES,
    kimi_k3::ARCHITECTURES,
    glm::ARCHITECTURES,
    glm5_next::ARCHITECTURES,
    gemma::ARCHITECTURES,
    phi::ARCHITECTURES,
    gpt_oss::ARCHITECTURES,
    minimax::ARCHITECTURES,
    gpt2::ARCHITECTURES,
    alibi::ARCHITECTURES,
    cohere::ARCHITECTURES,
    ernie::ARCHITECTURES,
    exaone::ARCHITECTURES,
    gated::ARCHITECTURES,
    grok::ARCHITECTURES,
    hunyuan::ARCHITECTURES,
    llama_kin::ARCHITECTURES,
    mimo::ARCHITECTURES,
    neox::ARCHITECTURES,
    olmo::ARCHITECTURES,
    plamo::ARCHITECTURES,
    shared_experts::ARCHITECTURES,
    smallthinker::ARCHITECTURES,
];

pub fn architectures() -> impl Iterator<Item = &'static Architecture> {
    FAMILIES.iter().copied().flatten()
}

/// Finds the architecture that a model's file names.
pub fn architecture_of(gguf: &Gguf) -> Result<&'static Architecture> {
    if gguf.metadata.str("general.type")? == Some("imatrix") {
        bail!("it is an importance matrix, not a model; to merge or convert it, use --in-file");
    }
    let name = gguf.metadata.str("general.architecture")?;
    let name = name.context("key general.architecture is missing")?;
    let Some(architecture) = architectures().find(|known| known.name == name) else {
        bail!(
            "architecture {name:?} is not supported; the nearest names are {}, and docs/models.md lists all {}",
            nearest_names(name).join(", "),
            architectures().count()
        );
    };
    ensure!(
        !gguf.tensors().is_empty(),
        "it holds no tensors, only a vocabulary"
    );
    Ok(architecture)
}

/// Finds the three supported names that are most like `name`. A common start counts most, since versions of a model
/// differ at the end.
fn nearest_names(name: &str) -> Vec<&'static str> {
    let start: String = name.to_lowercase().chars().take(64).collect();
    let likeness = |known: &str| strsim::jaro_winkler(&start, known);
    let mut names: Vec<_> = architectures().map(|known| known.name).collect();
    names.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    names.truncate(3);
    names
}
