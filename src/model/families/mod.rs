//! Families of architectures. Each file turns the keys of its models into plain descriptions.
//!
//! `plain.rs` and `rope.rs` describe the parts that most of them share.

pub mod architecture;
pub mod file;
mod keys;
pub mod overrides;
mod plain;
mod prediction;
mod rope;
mod streams;

mod deepseek;
mod deepseek4;
mod gemma;
mod glm;
mod gpt2;
mod gpt_oss;
mod granite;
mod kimi;
mod kimi_k3;
mod lfm;
mod llama;
mod mamba;
mod minimax;
mod phi;
mod qwen;

use anyhow::{Context, Result, bail, ensure};

use self::architecture::Architecture;
use crate::gguf::Gguf;

const FAMILIES: &[&[Architecture]] = &[
    llama::ARCHITECTURES,
    granite::ARCHITECTURES,
    qwen::ARCHITECTURES,
    deepseek::ARCHITECTURES,
    deepseek4::ARCHITECTURES,
    mamba::ARCHITECTURES,
    lfm::ARCHITECTURES,
    kimi::ARCHITECTURES,
    kimi_k3::ARCHITECTURES,
    glm::ARCHITECTURES,
    gemma::ARCHITECTURES,
    phi::ARCHITECTURES,
    gpt_oss::ARCHITECTURES,
    minimax::ARCHITECTURES,
    gpt2::ARCHITECTURES,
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
        let known: Vec<_> = architectures().map(|known| known.name).collect();
        bail!(
            "architecture {name:?} is not supported; these are: {}",
            known.join(", ")
        );
    };
    ensure!(
        !gguf.tensors().is_empty(),
        "it holds no tensors, only a vocabulary"
    );
    Ok(architecture)
}
