//! The indexer of sparse attention, which chooses the keys that each query attends to.
//!
//! ```text
//! score(key s) = Σₕ (indexer.proj · x)ₕ · relu(rope(queryₕ) · rope(keyₛ))
//! ```
//!
//! A key stands for one token, or for a pool of them. The best `top_k` are kept, so in a short context the indexer
//! does not run. Its matrices get imatrix entries either way.

mod mask;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

pub use self::mask::Mask;
use self::mask::{best, best_blocks, hide_unmarked, mask_len, write_mask};
use super::compressor::{Compressor, Pools};
use super::ssmax::Ssmax;
use crate::kernels::{Matrix, Operand, math, vectorized};
use crate::model::layers::rope::Rope;
use crate::model::spec::{CandidateRole, Choice, IndexerKeys, IndexerQuery, IndexerSpec};
use crate::model::{Batch, Binder, Halt, Input, Norm, Pass, Shape, Shared, Site, Unused, Weight};

const HEAD_WEIGHTS: &str = "indexer.proj";
const QUERY: &str = "indexer.attn_q_b";

pub struct Indexer {
    pub spec: IndexerSpec,
    /// The place of the masks in `Stream::shared`, unless the context is so short that every key is kept.
    masks: Option<usize>,
    /// Nothing, if the layer reuses an earlier one's choice.
    scorer: Option<Scorer>,
}

struct Scorer {
    head_weights: Option<Weight>, // (heads, width)
    keys: Option<Compressor>,
    query: Weight, // (heads · head_dim, width or query rank)
    /// The norm before or after `query`.
    query_norm: Option<Norm>,
    ssmax: Option<Ssmax>,
    rope: Option<Arc<Rope>>,
}

/// What an indexer reads, for the rows of a batch.
#[derive(Clone, Copy)]
pub struct IndexerInputs<'a> {
    pub x: &'a Input,
    /// The attention's compressed queries.
    pub latent: Option<&'a Input>,
    /// The keys after RoPE, if the attention makes them.
    pub keys: Option<&'a Matrix>,
}

impl Indexer {
    /// `query_rank` is the length of the attention's compressed queries, if it has any.
    pub fn bind(
        binder: &mut Binder,
        spec: &IndexerSpec,
        query_rank: Option<usize>,
    ) -> Result<Self> {
        let mut masks = None;
        if spec.drops_keys_in(binder.context) {
            ensure!(binder.is_causal, "its indexer can only be causal");
            let width = masks_per_query(spec) * mask_len(binder.context);
            masks = Some(match spec.is_reused {
                true => binder.shared_earlier(Shared::Masks, width)?,
                false => binder.share(Shared::Masks, width),
            });
        }
        let mut scorer = None;
        if !spec.is_reused {
            scorer = Some(Scorer::bind(binder, spec, query_rank, masks.is_some())?);
        } else if let IndexerKeys::Own(keys) = spec.keys {
            let norm = keys.token_norm.map(|norm| norm.tensor);
            let of_keys = [keys.gates, keys.ape, norm].into_iter().flatten();
            for kind in [HEAD_WEIGHTS, keys.values, QUERY]
                .into_iter()
                .chain(of_keys)
            {
                binder.leave(kind, Unused::SharedIndexer);
            }
        }
        Ok(Self {
            spec: spec.clone(),
            masks,
            scorer,
        })
    }

    pub fn drops_keys(&self) -> bool {
        self.masks.is_some()
    }

    fn running_scorer(&self) -> Option<&Scorer> {
        self.scorer.as_ref().filter(|_| self.drops_keys())
    }

    /// All of it is in `f32`, and a query scores half of the keys on average.
    pub fn work(&self, context: usize) -> f64 {
        self.running_scorer().map_or(0.0, |scorer| {
            let products = scorer.query.work() + scorer.keys.as_ref().map_or(0.0, Compressor::work);
            2.0 * products + (scorer.query.rows * context / self.spec.ratio()) as f64
        })
    }

    /// Workspace bytes per row of a batch.
    pub fn row_bytes(&self) -> usize {
        let renormed = match (&self.scorer, self.spec.query) {
            (Some(scorer), IndexerQuery::Renormed(_)) => Operand::row_bytes(scorer.query.width),
            _ => 0,
        };
        let running = self.running_scorer().map_or(0, |scorer| {
            Matrix::<f32>::row_bytes(scorer.query.rows)
                + Matrix::<f32>::row_bytes(self.spec.heads)
                + scorer.keys.as_ref().map_or(0, Compressor::row_bytes)
        });
        renormed + running
    }

    /// Makes the choice for the batch's rows, if there is one to make.
    pub fn run(
        &self,
        pass: &mut Pass,
        inputs: IndexerInputs,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Result<(), Halt> {
        let Some(scorer) = &self.scorer else {
            return Ok(());
        };
        let IndexerInputs { x, latent, .. } = inputs;
        // No other weight has this input, so the observer must see it even if nothing is chosen.
        let renormed;
        let query_input = match (self.spec.query, &scorer.query_norm) {
            (IndexerQuery::Latent, _) => latent.expect("the attention has compressed queries"),
            (IndexerQuery::Renormed(_), Some(norm)) => {
                let values = pass.matrix_from_rows(x.rows(), scorer.query.width, |row, out| {
                    norm.write(x.values().row(row), out)
                });
                renormed = pass.input(&scorer.query, values, &batch.rows)?;
                &renormed
            }
            _ => x,
        };
        let Some(masks) = self.masks else {
            return Ok(());
        };

        let pools = Pools::of(batch, self.spec.ratio());
        let own_keys = scorer.keys.as_ref().map(|keys| keys.run(pass, x, &pools));
        let mut own_keys = own_keys.transpose()?;
        if let Some((keys, rope)) = own_keys.as_mut().zip(scorer.rope.as_ref()) {
            pools.rotate(keys, rope);
        }
        let keys = own_keys.as_ref().or(inputs.keys).expect("there are keys"); // (pools, head_dim)
        let queries = scorer.queries(pass, query_input, &self.spec, batch)?; // (rows, heads, head_dim)
        let head_weights = match &scorer.head_weights {
            Some(weight) => pass.project(x, [weight])?,
            None => pass.matrix_from_rows(x.rows(), self.spec.heads, |_, out| out.fill(1.0)),
        };
        let compute = pass.compute;
        shared[masks].update(batch.rows.clone(), |row, out| {
            if !compute.is_stopped() {
                let visible = Vec::from_iter(pools.visible_from(row).map(|pool| keys.row(pool)));
                choose(
                    &self.spec,
                    queries.row(row),
                    head_weights.row(row),
                    &visible,
                    out,
                );
            }
        });
        Ok(())
    }

    /// Gives the batch's choice, for scores of which `span` in a row belong to one of the indexer's keys.
    pub fn mask<'a>(&self, shared: &'a [Matrix], batch: &Batch, span: usize) -> Option<Mask<'a>> {
        let matrix = &shared[self.masks?];
        Some(Mask {
            matrix,
            first_row: batch.rows.start,
            len: matrix.columns() / masks_per_query(&self.spec),
            span: match self.spec.choice {
                Choice::BlocksPerHead(blocks) => span * blocks.len,
                _ => span,
            },
        })
    }
}

fn masks_per_query(spec: &IndexerSpec) -> usize {
    match spec.choice {
        Choice::Keys => 1,
        // The second one is for the proposed blocks.
        Choice::Candidates { .. } => 2,
        Choice::BlocksPerHead(_) => spec.heads,
    }
}

impl Scorer {
    /// The matrices are multiplied in `f32`, like a router, since rounding could flip a near tie.
    fn bind(
        binder: &mut Binder,
        spec: &IndexerSpec,
        query_rank: Option<usize>,
        will_run: bool,
    ) -> Result<Self> {
        let (width, heads, head_dim) = (binder.width, spec.heads, spec.head_dim);
        let (kind, site, query_width, query_norm) = match spec.query {
            IndexerQuery::Latent => {
                let rank =
                    query_rank.context("an indexer needs attn_q_a, but the file has attn_q")?;
                (QUERY, Site::QueryLatent, rank, None)
            }
            IndexerQuery::Renormed(norm) => {
                let norm = Norm::bind(binder, norm, width)?;
                (QUERY, Site::IndexerQuery, width, Some(norm))
            }
            IndexerQuery::NormedHeads(norm) => {
                let norm = Norm::bind(binder, norm, head_dim)?;
                ("indexer.q_proj", Site::Mixer, width, Some(norm))
            }
        };
        let mut scorer = Self {
            head_weights: None,
            keys: None,
            query: binder
                .weight(kind, site, Shape::new(query_width, heads * head_dim))?
                .exact(),
            query_norm,
            ssmax: Ssmax::bind_if(spec.has_ssmax, binder, "indexer.ssmax", heads)?,
            rope: None,
        };
        if kind == QUERY {
            scorer.head_weights = Some(binder.in_projection(HEAD_WEIGHTS, heads)?.exact());
        }
        if let IndexerKeys::Own(keys) = spec.keys {
            scorer.keys = Some(Compressor::bind(binder, keys, head_dim)?.exact());
        }
        if let Some(rope) = spec.rope.as_ref().filter(|_| will_run) {
            scorer.rope = Some(binder.rope(rope, head_dim)?);
        }
        Ok(scorer)
    }

    fn queries(
        &self,
        pass: &Pass,
        input: &Input,
        spec: &IndexerSpec,
        batch: &Batch,
    ) -> Result<Matrix, Halt> {
        let has_head_norm = matches!(spec.query, IndexerQuery::NormedHeads(_));
        let mut queries = pass.project(input, [&self.query])?;
        queries.update(0..input.rows(), |row, queries| {
            let position = batch.position(row);
            for (head, query) in queries.chunks_exact_mut(spec.head_dim).enumerate() {
                if let Some(norm) = self.query_norm.as_ref().filter(|_| has_head_norm) {
                    norm.apply(query);
                }
                if let Some(ssmax) = &self.ssmax {
                    math::scale(query, ssmax.factor(head, position));
                }
                if let Some(rope) = &self.rope {
                    rope.apply(query, position);
                }
            }
        });
        Ok(queries)
    }
}

/// Writes the masks of one token, which has a query and a weight for each head.
fn choose(spec: &IndexerSpec, queries: &[f32], weights: &[f32], keys: &[&[f32]], out: &mut [f32]) {
    let queries = queries.chunks_exact(spec.head_dim);
    let len = out.len() / masks_per_query(spec);
    if let Choice::BlocksPerHead(blocks) = spec.choice {
        for (query, mask) in queries.zip(out.chunks_exact_mut(len)) {
            let scores = score_each(
                keys,
                #[inline(always)]
                |key| math::dot(query, key),
            );
            write_mask(best_blocks(&scores, blocks, spec.top_k), mask);
        }
        return;
    }
    let mut scores = score_each(
        keys,
        #[inline(always)]
        |key| {
            let mut score = 0.0;
            for (query, weight) in queries.clone().zip(weights) {
                score += weight * math::dot(query, key).max(0.0);
            }
            score
        },
    );
    let (mask, candidates) = out.split_at_mut(len);
    if let Choice::Candidates {
        blocks,
        top_k,
        role,
    } = spec.choice
    {
        match role {
            CandidateRole::None => {}
            CandidateRole::Proposes => write_mask(best_blocks(&scores, blocks, top_k), candidates),
            CandidateRole::Obeys => hide_unmarked(candidates, blocks.len, &mut scores),
        }
    }
    let unfinished_pool = (spec.ratio() > 1).then_some(keys.len());
    write_mask(
        best(&scores, spec.top_k).into_iter().chain(unfinished_pool),
        mask,
    );
}

fn score_each(keys: &[&[f32]], score: impl Fn(&[f32]) -> f32) -> Vec<f32> {
    let mut scores = vec![0.0; keys.len()];
    vectorized(
        #[inline(always)]
        || {
            for (out, key) in scores.iter_mut().zip(keys) {
                *out = score(key);
            }
        },
    );
    scores
}
