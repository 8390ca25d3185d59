//! Descriptions of dense FFNs, experts and routers.

use super::NormSpec;
use crate::kernels::Activation;

/// An FFN whose output is the sum of its branches. It has at least one.
#[derive(Clone, Debug)]
pub struct FeedForwardSpec {
    pub dense: Option<DenseSpec>,
    pub experts: Option<ExpertsSpec>,
}

/// A dense FFN or a shared expert.
#[derive(Clone, Debug)]
pub struct DenseSpec {
    pub mlp: MlpSpec,
    /// The one-row matrix w of a gate sigmoid(w · x) on the output.
    pub output_gate: Option<&'static str>,
    /// For activation sparsity: the standard deviations above their mean from which a token's gates count.
    pub gate_cutoff: Option<f32>,
    pub post_norm: Option<NormSpec>,
}

#[derive(Clone, Debug)]
pub struct ExpertsSpec {
    pub mlp: MlpSpec,
    pub router: RouterSpec,
    /// The experts' own pre-norm, in place of the sublayer's.
    pub norm: Option<NormSpec>,
    pub router_input: RouterInput,
    /// Whether the router's weight multiplies an expert's input, and not its output.
    pub weighs_inputs: bool,
    pub latent: Option<LatentMoeSpec>,
    pub post_norm: Option<NormSpec>,
}

/// What a router reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouterInput {
    /// The experts' input.
    Normed,
    /// The residual through its own RMSNorm, whose weights are `ffn_gate_inp.scale` / √width.
    OwnNorm { epsilon: f32 },
    /// The layer's input, without a norm.
    LayerStart,
}

#[derive(Clone, Copy, Debug)]
pub struct MlpSpec {
    /// The end of the tensors' names, such as `_exps` or `_shexp`.
    pub suffix: &'static str,
    pub gate: Gate,
    pub activation: Activation,
}

/// Where an MLP's gate is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// In `ffn_gate`, beside `ffn_up`.
    Separate,
    /// In the first half of this tensor's rows. The second half is `up`.
    Fused(&'static str),
    /// Nowhere: the output of `ffn_up` is activated.
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct RouterSpec {
    pub experts: usize,
    /// Experts per token.
    pub used: usize,
    pub gating: Gating,
    /// The tensor that is added to the scores for the selection, but not for the weights.
    pub bias: Option<&'static str>,
    /// Whether the scores for the selection are the logits, from before the gating function.
    pub selects_by_logits: bool,
    /// The tensor that lists each token id's experts, in hash routing. The scores then give only the weights.
    pub table: Option<&'static str>,
    pub groups: Option<ExpertGroups>,
    /// Whether a token's weights are divided by their sum.
    pub is_normalised: bool,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
    /// A softmax over the selected experts only.
    SoftmaxOfChosen,
    SqrtSoftplus,
}

/// Group-limited routing: a token selects its experts from the best `used` of `count` groups.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

/// A latent MoE, whose experts are narrower than the residual stream. The router still reads the stream.
#[derive(Clone, Copy, Debug)]
pub struct LatentMoeSpec {
    /// The matrix from the normed stream into the latent space.
    pub down: &'static str,
    /// The norm on the sum of the experts' outputs.
    pub norm: Option<NormSpec>,
    /// The matrix from that sum back to the stream.
    pub up: &'static str,
}
