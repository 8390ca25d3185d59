//! The compressed keys of one layer, and the choice among them.
//!
//! In DeepSeek-V4.1 most layers take both from earlier ones, and the indexer's keys come from the same vectors:
//!
//! ```text
//! indexer's key = rope(norm(indexer.attn_k · a pool's vector before RoPE))
//! ```

use anyhow::Result;

use crate::kernels::{Matrix, Operand};
use crate::model::layers::mixer::compressor::{Compressor, Pools};
use crate::model::layers::mixer::indexer::{Indexer, IndexerInputs};
use crate::model::layers::rope::Rope;
use crate::model::spec::{CompressedSpec, PoolsSpec};
use crate::model::{Batch, Binder, Halt, Input, Norm, Pass, Shape, Shared, Site, Weight};

pub struct CompressedKeys {
    pub ratio: usize,
    head_dim: usize,
    /// Nothing, if the layer reuses an earlier one's vectors.
    compressor: Option<Compressor>,
    /// `indexer.attn_k` and its norm.
    indexer_key: Option<(Weight, Norm)>,
    pub indexer: Option<Indexer>,
    /// The places in `Stream::shared` of the vectors, and of the indexer's keys if it runs. A pool has its last token's row.
    shared: [Option<usize>; 2],
}

impl CompressedKeys {
    pub fn bind(
        binder: &mut Binder,
        attention: &CompressedSpec,
        spec: &PoolsSpec,
        query_rank: usize,
    ) -> Result<Self> {
        let head_dim = attention.head_dim;
        let compressor = spec
            .compressor
            .map(|it| Compressor::bind(binder, it, head_dim));
        let mut bound = Self {
            ratio: spec.ratio,
            head_dim,
            compressor: compressor.transpose()?,
            indexer_key: None,
            indexer: None,
            shared: [None; 2],
        };
        let Some(indexer) = &spec.indexer else {
            return Ok(bound);
        };
        bound.indexer = Some(Indexer::bind(binder, indexer, Some(query_rank))?);
        let Some(norm) = spec.shared_key_norm else {
            return Ok(bound);
        };
        let key_len = indexer.head_dim;
        let is_source = spec.compressor.is_some();
        if is_source {
            let weight =
                binder.weight("indexer.attn_k", Site::Pool, Shape::new(head_dim, key_len))?;
            bound.indexer_key = Some((weight.exact(), Norm::bind(binder, norm, key_len)?));
        }
        let drops_keys = indexer.drops_keys_in(binder.context);
        if drops_keys {
            attention.rope.check_fits(key_len)?;
        }
        let mut place = |what, width| match is_source {
            true => Ok(binder.share(what, width)),
            false => binder.shared_earlier(what, width),
        };
        bound.shared[0] = Some(place(Shared::Pools, head_dim)?);
        if drops_keys {
            bound.shared[1] = Some(place(Shared::IndexerKeys, key_len)?);
        }
        Ok(bound)
    }

    pub fn work(&self, context: usize) -> f64 {
        self.compressor.as_ref().map_or(0.0, Compressor::work)
            + self
                .indexer
                .as_ref()
                .map_or(0.0, |indexer| indexer.work(context))
    }

    /// Workspace bytes per row of a batch, with the output.
    pub fn row_bytes(&self) -> usize {
        let key_len = self
            .indexer
            .as_ref()
            .map_or(0, |indexer| indexer.spec.head_dim);
        let copies = Operand::row_bytes(self.head_dim) + 2 * Matrix::<f32>::row_bytes(key_len);
        self.compressor.as_ref().map_or(0, Compressor::row_bytes)
            + self.indexer.as_ref().map_or(0, Indexer::row_bytes)
            + self.shared[0].map_or(0, |_| copies)
    }

    /// Returns a row for each complete pool after RoPE, and has the indexer choose among them.
    pub fn run(
        &self,
        pass: &mut Pass,
        [x, latent]: [&Input; 2],
        rope: &Rope,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let pools = Pools::of(batch, self.ratio);
        let mut keys = None;
        let vectors = if let Some(compressor) = &self.compressor {
            let mut vectors = compressor.run(pass, x, &pools)?; // (pools, head_dim)
            keys = self.indexer_keys(pass, &vectors, &pools)?;
            for (matrix, place) in [Some(&mut vectors), keys.as_mut()]
                .into_iter()
                .flatten()
                .zip(self.shared)
            {
                pools.rotate(matrix, rope);
                if let Some(place) = place {
                    pools.store(matrix, &mut shared[place]);
                }
            }
            vectors
        } else {
            let [vectors, stored_keys] = self
                .shared
                .map(|place| Some(pools.load(pass, &shared[place?])));
            keys = keys.or(stored_keys);
            vectors.expect("an earlier layer has stored them")
        };
        if let Some(indexer) = &self.indexer {
            let inputs = IndexerInputs {
                x,
                latent: Some(latent),
                keys: keys.as_ref(),
            };
            indexer.run(pass, inputs, batch, shared)?;
        }
        Ok(vectors)
    }

    /// Shows the observer the input of `indexer.attn_k`, and gives the keys before RoPE if they are needed.
    fn indexer_keys(
        &self,
        pass: &mut Pass,
        vectors: &Matrix,
        pools: &Pools,
    ) -> Result<Option<Matrix>, Halt> {
        let Some((weight, norm)) = &self.indexer_key else {
            return Ok(None);
        };
        let input = pools.input(pass, weight, vectors)?;
        if self.shared[1].is_none() {
            return Ok(None);
        }
        let mut keys = pass.project(&input, [weight])?;
        keys.update(0..input.rows(), |_, key| norm.apply(key));
        Ok(Some(keys))
    }
}
