//! What llama.cpp keeps in memory besides the weights, to run one sequence through a model.

use serde::{Deserialize, Serialize};

use super::spec::{
    Choice, CompressedSpec, IndexerKeys, IndexerSpec, KvSharing, LayerSpec, MixerSpec, OperatorSpec,
};

/// Reports store these fields under these names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RuntimeShape {
    /// One for each shape that occurs in the KV cache.
    pub caches: Vec<CacheShape>,
    /// `f32` values of recurrent state in all layers.
    pub state_values: u64,
    /// The most scores that an indexer gives a query for each token of context.
    pub indexer_scores: u64,
    /// Routed experts that a token goes through in a layer.
    pub experts_per_token: u64,
    /// Tokens of context in training, if the model says so.
    pub trained_context: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheShape {
    /// Heads of keys and of values, in all layers together.
    pub heads: u64,
    pub head_len: u64,
    /// Tokens of a sliding window or a chunk, beyond which nothing is kept.
    pub window: Option<u64>,
    /// Tokens that are compressed into one entry.
    pub pool_len: u64,
}

impl RuntimeShape {
    /// `width` is that of each of the residual `streams`.
    pub(super) fn add_layer(&mut self, layer: &LayerSpec, width: usize, streams: usize) {
        for sublayer in &layer.sublayers {
            match &sublayer.operator {
                OperatorSpec::Mixer(mixer) => self.add_mixer(mixer, width),
                OperatorSpec::Ngram(spec) => {
                    let dilation = spec.hash.multipliers.len();
                    self.add_state(spec.conv_kernel.unwrap_or(1), dilation * streams * width, 0);
                }
                _ => {}
            }
        }
    }

    fn add_mixer(&mut self, mixer: &MixerSpec, width: usize) {
        match mixer {
            MixerSpec::Attention(spec) if matches!(spec.kv_sharing, KvSharing::Reuses(_)) => {}
            MixerSpec::Attention(spec) => {
                let window = spec.window.or(spec.chunk_size);
                let value_len = spec.value_len.unwrap_or(spec.head_dim);
                self.add_cache(spec.kv_heads, spec.head_dim, window, 1);
                self.add_cache(spec.kv_heads, value_len, window, 1);
                if let Some(indexer) = &spec.indexer {
                    self.add_token_indexer(indexer);
                    if let Choice::BlocksPerHead(_) = indexer.choice {
                        // llama.cpp gives this indexer a head of values too, which it never uses.
                        self.add_cache(1, value_len, None, 1);
                    }
                }
            }
            MixerSpec::Latent(spec) => {
                if matches!(spec.kv_sharing, KvSharing::Reuses(_)) {
                } else if spec.has_stacked_heads {
                    let len = spec.kv_lora_rank + spec.rope_dim + spec.cache_padding;
                    self.add_cache(1, len, spec.window, 1);
                } else {
                    self.add_cache(spec.heads, spec.key_len(), None, 1);
                    self.add_cache(spec.heads, spec.value_len, None, 1);
                }
                if let Some(indexer) = spec.indexer.as_ref().filter(|it| !it.is_reused) {
                    self.add_token_indexer(indexer);
                }
            }
            MixerSpec::Compressed(spec) => self.add_compressed(spec),
            MixerSpec::DeltaNet(spec) => {
                let channels = (2 * spec.key_heads + spec.value_heads) * spec.head_dim;
                self.add_state(
                    spec.conv_kernel,
                    channels,
                    spec.value_heads * spec.head_dim.pow(2),
                );
            }
            MixerSpec::Kda(spec) => {
                let channels = spec.heads * spec.head_dim;
                self.add_state(spec.conv_kernel, 3 * channels, channels * spec.head_dim);
            }
            MixerSpec::Mamba(spec) => {
                self.add_state(
                    spec.conv_kernel,
                    spec.inner_size,
                    spec.inner_size * spec.state_size,
                );
            }
            MixerSpec::Mamba2(spec) => {
                let channels = spec.inner_size + 2 * spec.groups * spec.state_size;
                self.add_state(
                    spec.conv_kernel,
                    channels,
                    spec.inner_size * spec.state_size,
                );
            }
            MixerSpec::ShortConv(spec) => self.add_state(spec.conv_kernel, width, 0),
        }
    }

    /// Keys serve as values here. A compressor holds the values and the scores of its unfinished pool.
    fn add_compressed(&mut self, spec: &CompressedSpec) {
        self.add_cache(1, spec.head_dim, Some(spec.window), 1);
        let Some((pools, compressor)) = spec
            .pools
            .as_ref()
            .and_then(|it| Some((it, it.compressor?)))
        else {
            return;
        };
        self.add_cache(1, spec.head_dim, None, compressor.ratio);
        let mut channels = spec.head_dim;
        if let Some(indexer) = &pools.indexer {
            self.add_indexer(indexer, compressor.ratio);
            if let IndexerKeys::Own(_) = indexer.keys {
                channels += indexer.head_dim;
            }
        }
        // An overlap doubles both the tokens and the channels.
        let copies = if compressor.overlaps { 4 } else { 1 };
        self.state_values += (2 * copies * compressor.ratio * channels) as u64;
    }

    /// Where such an indexer pools its keys, llama.cpp keeps room for a pooled key and any gates with every token.
    fn add_token_indexer(&mut self, indexer: &IndexerSpec) {
        self.add_indexer(indexer, 1);
        if let IndexerKeys::Own(compressor) = indexer.keys
            && compressor.ratio > 1
        {
            let further = 1 + usize::from(compressor.gates.is_some());
            self.add_cache(further, indexer.head_dim, None, 1);
        }
    }

    fn add_indexer(&mut self, indexer: &IndexerSpec, pool_len: usize) {
        self.add_cache(1, indexer.head_dim, None, pool_len);
        self.indexer_scores = self
            .indexer_scores
            .max(indexer.heads.div_ceil(pool_len) as u64);
    }

    fn add_cache(&mut self, heads: usize, head_len: usize, window: Option<usize>, pool_len: usize) {
        let new = CacheShape {
            heads: heads as u64,
            head_len: head_len as u64,
            window: window.map(|tokens| tokens as u64),
            pool_len: pool_len as u64,
        };
        let is_alike = |old: &&mut CacheShape| {
            CacheShape {
                heads: new.heads,
                ..**old
            } == new
        };
        match self.caches.iter_mut().find(is_alike) {
            Some(old) => old.heads += new.heads,
            None => self.caches.push(new),
        }
    }

    /// A causal convolution keeps the inputs of all taps but the last.
    fn add_state(&mut self, taps: usize, channels: usize, scan_values: usize) {
        self.state_values += ((taps - 1) * channels + scan_values) as u64;
    }
}
