//! The weights of a sparse indexer, which chooses the keys that each query attends to.
//!
//! ```text
//! score(key s) = Σₕ (indexer.proj · x)ₕ · relu((indexer.attn_q_b · q_latent)ₕ · norm(indexer.attn_k · xₛ))
//! ```
//!
//! Some indexers first average the keys of each pool of tokens, with the weights softmax(gate · xₛ + ape).
//!
//! It keeps the best `top_k`, and no longer context is accepted. So it would keep every key, and is not
//! run. Its weights read inputs that latent attention has anyway, and get their entries from those.

use anyhow::{Context, Result};

use crate::model::binder::{Binder, WeightShape};
use crate::model::site::{Site, Unused};
use crate::model::spec::IndexerSpec;

const PROJECTION: &str = "indexer.proj";
const KEY: &str = "indexer.attn_k";
const QUERY: &str = "indexer.attn_q_b";
const KEY_NORM: &str = "indexer.k_norm";
const POOL_GATE: &str = "indexer_compressor_gate";
const POOL_PLACES: &str = "indexer_compressor_ape";

/// `query_rank` is the length of the compressed queries, if the layer has those.
pub fn bind(binder: &mut Binder, spec: IndexerSpec, query_rank: Option<usize>) -> Result<()> {
    let IndexerSpec::Own {
        heads,
        head_len,
        pool_len,
    } = spec
    else {
        for kind in [PROJECTION, KEY, QUERY, KEY_NORM, POOL_GATE, POOL_PLACES] {
            binder.leave(kind, Unused::SharedIndexer);
        }
        return Ok(());
    };
    let width = binder.width;
    let query_rank = query_rank.context("an indexer needs attn_q_a, but the file has attn_q")?;
    let query_shape = WeightShape::new(query_rank, heads * head_len);
    binder.weight(PROJECTION, Site::Mixer, WeightShape::new(width, heads))?;
    binder.weight(KEY, Site::Mixer, WeightShape::new(width, head_len))?;
    binder.weight(QUERY, Site::QueryLatent, query_shape)?;
    binder.vector(&format!("{KEY_NORM}.weight"), head_len)?;
    binder.vector(&format!("{KEY_NORM}.bias"), head_len)?;
    if let Some(pool_len) = pool_len {
        binder.weight(POOL_GATE, Site::Mixer, WeightShape::new(width, head_len))?;
        binder.table(POOL_PLACES, WeightShape::new(head_len, pool_len))?;
    }
    Ok(())
}
