//! The indexer, which chooses the pools that a query sees.
//!
//! While a sequence has no more pools than it keeps, it chooses all of them and need not run. Its matrices
//! read what those of the attention read, so they still get their entries.

use anyhow::{Result, ensure};

use crate::model::binder::{Binder, WeightShape};
use crate::model::site::Site;
use crate::model::spec::{PoolIndexerSpec, PoolsSpec};

/// Fails if a sequence could be so long that the indexer would leave out a pool.
pub fn bind(
    binder: &mut Binder,
    spec: PoolIndexerSpec,
    pools: PoolsSpec,
    query_rank: usize,
) -> Result<()> {
    let PoolIndexerSpec {
        heads,
        head_len,
        kept,
    } = spec;
    let longest = (kept + 1) * pools.len - 1;
    ensure!(
        binder.context <= longest,
        "in chunks of {} tokens its indexer would choose among the keys, which is not supported; use -c \
         {longest} or less",
        binder.context
    );
    let width = binder.width;
    let queries = WeightShape::new(query_rank, heads * head_len);
    binder.weight("indexer.attn_q_b", Site::QueryLatent, queries)?;
    binder.weight("indexer.proj", Site::Mixer, WeightShape::new(width, heads))?;

    let channels = if pools.overlaps {
        2 * head_len
    } else {
        head_len
    };
    for kind in ["indexer_compressor_kv", "indexer_compressor_gate"] {
        binder.weight(kind, Site::Mixer, WeightShape::new(width, channels))?;
    }
    binder.table(
        "indexer_compressor_ape",
        WeightShape::new(channels, pools.len),
    )?;
    binder.vector("indexer_compressor_norm.weight", head_len)?;
    Ok(())
}
