//! Sites, the inputs that weights multiply, and slots, the sites whose statistics go into the imatrix.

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
    /// Each head's query, before `attn_k_b` projects it into the latent space.
    HeadQuery,
    /// Each head's attention output in the latent space, before `attn_v_b`.
    HeadLatent,
    /// The outputs of a mixer's heads, side by side.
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
    /// The sum of the experts' outputs in a latent MoE.
    ExpertSum,
    /// The normed stream that a recurrent mixer reads, in a layer that has attention too.
    Recurrent,
    /// The outputs of that mixer's heads, side by side.
    RecurrentMixed,
    /// The convolved channels from which Mamba computes dt, B and C.
    ScanInput,
    /// The low-rank vector from which a recurrent mixer computes its decays or dt.
    DecayLatent,
    /// The low-rank vector from which a mixer computes its output gate.
    GateLatent,
    /// The outputs of one group of heads, before `attn_output_a`.
    HeadGroup,
    /// All residual streams side by side, as a mixer's hyper-connection reads them.
    MixerStreams,
    /// The same for an FFN.
    FfnStreams,
    /// The same for the head.
    HeadStreams,
    /// The low-rank vector inside a mixer's hyper-connection.
    MixerStreamsLatent,
    /// The same for an FFN.
    FfnStreamsLatent,
    /// The n-gram embeddings.
    Ngram,
    /// A token's embedding beside the previous token's hidden state, in an MTP layer.
    Prediction,
    /// A row of ones, which stands for the input that a table of embeddings does not have.
    Table,
    /// The low-rank vector inside the head's hyper-connection.
    HeadStreamsLatent,
    /// The mixer's input after an indexer's own norm.
    IndexerQuery,
    /// The compressed keys of attention, with one row for each pool of tokens.
    Pool,
    /// The normed stream that the low-rank path beside attention reads.
    Laurel,
    /// The low-rank vector inside that path.
    LaurelLatent,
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
    /// Indices into the file's list of tensors.
    pub tensors: Vec<usize>,
    pub stage: usize,
    pub site: Site,
    pub width: usize,
    /// Number of experts or heads, or 1 for a dense weight.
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
