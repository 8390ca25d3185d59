//! An indexer that chooses blocks of keys, in a context so short that it chooses them all.
//!
//! Attention is then the ordinary one, and the indexer need not run. Its matrices read the mixer's input, so
//! their entries are exact all the same.

use anyhow::{Result, ensure};

use crate::model::binder::{Binder, WeightShape};
use crate::model::site::Site;
use crate::model::spec::BlockIndexerSpec;

pub fn bind(binder: &mut Binder, spec: BlockIndexerSpec) -> Result<()> {
    let chosen_keys = spec.chosen_blocks * spec.block_len;
    let limit = chosen_keys.max(spec.tolerated_context);
    ensure!(
        binder.context <= limit,
        "its indexer lets a token see only {chosen_keys} others, and choosing among more is not supported; \
         use -c {chosen_keys} or less"
    );
    if binder.context > chosen_keys {
        binder.warn(format!(
            "the model's indexer would let a token see only {chosen_keys} others. Here it sees all, as in llama.cpp \
             without flash attention; -c {chosen_keys} avoids the difference"
        ));
    }
    for (kind, heads) in [("indexer.q_proj", spec.heads), ("indexer.k_proj", 1)] {
        let shape = WeightShape::new(binder.width, heads * spec.head_len);
        binder.weight(kind, Site::Mixer, shape)?;
    }
    for name in ["indexer.q_norm.weight", "indexer.k_norm.weight"] {
        binder.vector(name, spec.head_len)?;
    }
    Ok(())
}
