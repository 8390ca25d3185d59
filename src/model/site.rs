//! The places where weights take their input, and what becomes of each tensor of a file.

use serde::{Deserialize, Serialize};

/// One input of a stage. All weights of the stage that have the same site multiply the same rows.
///
/// Checkpoints rely on these names and their order, so a new site goes at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Site {
    /// The normed stream that a mixer reads.
    Mixer,
    /// The compressed queries of latent attention.
    QueryLatent,
    /// The compressed keys and values of latent attention.
    KvLatent,
    /// Each head's query, on its way into the latent space.
    HeadQuery,
    /// Each head's result, on its way out of the latent space.
    HeadLatent,
    /// The results of a mixer's heads, side by side.
    Mixed,
    /// The normed stream that a dense FFN or a shared expert reads.
    Ffn,
    /// The activations inside that FFN.
    Hidden,
    /// The normed stream that a router reads.
    Router,
    /// The normed stream, of which each expert reads its own tokens.
    Experts,
    /// The activations inside the experts.
    ExpertHidden,
    /// The stream without a norm, which gates a per-layer input.
    Residual,
    /// The gated per-layer input.
    LayerInput,
    /// The input of a tensor whose name has no layer, such as the output matrix.
    Global,
    /// The sum of the results of experts that work in a space of their own.
    ExpertSum,
    /// The normed stream that a recurrent mixer reads, in a layer that has attention too.
    Recurrent,
    /// The results of that mixer's heads, side by side.
    RecurrentMixed,
    /// The convolved channels from which a scan makes its steps and its B and C.
    ScanInput,
    /// The short vector from which a recurrent mixer makes its decays or steps.
    DecayLatent,
    /// The short vector from which a mixer makes the gate on its result.
    GateLatent,
    /// The heads of one group, on their way to that group's matrix.
    HeadGroup,
    /// All residual streams side by side, from which a mixer's blend of them is made.
    MixerStreams,
    /// The same for an FFN.
    FfnStreams,
    /// The same for the head.
    HeadStreams,
    /// The short vector from which a mixer's blend of the streams is made.
    MixerStreamsLatent,
    /// The same for an FFN.
    FfnStreamsLatent,
    /// The embeddings of the last few tokens taken together.
    Ngram,
    /// A token's embedding beside the model's result for the token before it.
    Prediction,
    /// A row of ones, which stands for the input that a table of embeddings does not have.
    Table,
    /// The short vector from which the head's blend of the streams is made.
    HeadStreamsLatent,
}

impl Site {
    /// Whether each token has one row per head here, and not just one.
    pub fn is_per_head(self) -> bool {
        matches!(self, Self::HeadQuery | Self::HeadLatent | Self::HeadGroup)
    }
}

/// A site of one stage whose tensors get an imatrix entry. They share one set of sums.
#[derive(Clone, Debug)]
pub struct Slot {
    /// These are positions in the file's list of tensors.
    pub tensors: Vec<usize>,
    pub stage: usize,
    pub site: Site,
    pub width: usize,
    /// Each expert or head is a matrix, and a dense weight is one.
    pub matrices: usize,
}

/// Why a tensor takes no part in the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unused {
    PredictionLayer,
    SharedKv,
    SharedIndexer,
    OtherModality,
    Classifier,
    Ignored,
}
