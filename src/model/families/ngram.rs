//! The keys of hashed n-gram embeddings.

use anyhow::{Context, Result, ensure};

use super::{ModelFile, plain};
use crate::model::spec::{
    LayerSpec, NgramHashSpec, NgramHeadSpec, NgramSpec, OperatorSpec, SublayerSpec,
};

pub const LAYERS: &str = "ple.layers";

/// Lists the layers that have such embeddings.
pub fn layers(file: &ModelFile) -> Result<Vec<u64>> {
    let layers = file.keys.integers(LAYERS)?.unwrap_or_default();
    let are_in_order = layers
        .iter()
        .chain([&(file.layers as u64)])
        .is_sorted_by(|a, b| a < b);
    file.keys.check(
        LAYERS,
        are_in_order,
        "must name layers of the model, in order",
    )?;
    Ok(layers)
}

/// Puts the embeddings before a layer's other sublayers.
pub fn before(mut layer: LayerSpec, file: &ModelFile, spec: NgramSpec) -> LayerSpec {
    let sublayer = SublayerSpec {
        norm: None,
        ..plain::sublayer(file, "", OperatorSpec::Ngram(spec))
    };
    layer.sublayers.insert(0, sublayer);
    layer
}

/// Describes those of the layer with this place in [`layers`], without a convolution. Each n-gram size from 2 to
/// `ngram_size` has `heads_per_ngram` consecutive heads.
pub fn spec(file: &ModelFile, module: usize, padding: u64) -> Result<NgramSpec> {
    const LONGEST: &str = "ple.ngram_size";
    const ROWS: &str = "ple.head_vocab_sizes";
    let keys = file.keys;
    // The constants of all layers stand one after the other.
    let own_part = |key: &str, len: usize| {
        let integers = keys.integers(key)?.with_context(|| keys.missing(key))?;
        let needed = (module + 1) * len;
        ensure!(
            integers.len() >= needed,
            "key {} has {} values, but the model's other keys imply {needed}",
            keys.full(key),
            integers.len()
        );
        Ok(integers[needed - len..needed].to_vec())
    };
    let longest = keys.size(LONGEST)?;
    keys.check(LONGEST, longest >= 2, "is less than 2")?;
    let heads_per_ngram = keys.size("ple.heads_per_ngram")?;
    let head_count = (longest - 1) * heads_per_ngram;
    let first_rows = own_part("ple.head_offsets", head_count)?;
    let rows = own_part(ROWS, head_count)?;
    keys.check(ROWS, !rows.contains(&0), "holds a 0")?;
    let head = |index: usize| NgramHeadSpec {
        tokens: 2 + index / heads_per_ngram,
        first_row: first_rows[index],
        rows: rows[index],
    };
    Ok(NgramSpec {
        hash: NgramHashSpec {
            multipliers: own_part("ple.layer_multipliers", longest)?,
            padding,
            token_map: None,
            heads: (0..head_count).map(head).collect(),
        },
        head_dim: keys.size("embedding_length_per_layer_input")?,
        conv_kernel: None,
        epsilon: file.epsilon,
    })
}
