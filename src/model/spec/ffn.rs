//! Descriptions of dense FFNs, experts and routers.

use super::NormSpec;
use crate::kernels::Activation;

/// The result is the sum of the two branches, of which at least one is there.
#[derive(Clone, Debug)]
pub struct FeedForwardSpec {
    pub dense: Option<DenseSpec>,
    pub experts: Option<ExpertsSpec>,
}

/// A dense FFN or a shared expert.
#[derive(Clone, Debug)]
pub struct DenseSpec {
    pub mlp: MlpSpec,
    /// The result is multiplied by the sigmoid of this one-row matrix times the input.
    pub output_gate: Option<&'static str>,
    pub post_norm: Option<NormSpec>,
}

#[derive(Clone, Debug)]
pub struct ExpertsSpec {
    pub mlp: MlpSpec,
    pub router: RouterSpec,
    /// This replaces the sublayer's norm for the experts.
    pub norm: Option<NormSpec>,
    pub router_input: RouterInput,
    /// Whether the router's weight multiplies an expert's input, and not its result.
    pub weighs_inputs: bool,
    pub latent: Option<LatentMoeSpec>,
    pub post_norm: Option<NormSpec>,
}

/// What a router reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouterInput {
    /// It reads the normed stream, as the experts do.
    Normed,
    /// It reads the stream through an RMSNorm of its own, whose weights are `ffn_gate_inp.scale` over the root
    /// of the width.
    OwnNorm { epsilon: f32 },
    /// It reads what entered the layer, without a norm.
    LayerStart,
}

#[derive(Clone, Copy, Debug)]
pub struct MlpSpec {
    /// The tensors' names end in this, such as `_exps` or `_shexp`.
    pub suffix: &'static str,
    pub gate: Gate,
    pub activation: Activation,
}

/// Where an MLP's gate is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// There are `ffn_gate` and `ffn_up`.
    Separate,
    /// The tensor of this name has the gate's rows and then those of `up`.
    Fused(&'static str),
    /// There is only `ffn_up`, whose result is activated.
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct RouterSpec {
    pub experts: usize,
    /// Each token goes to this many experts.
    pub used: usize,
    pub gating: Gating,
    /// This tensor is added to the scores for the choice, but not for the weights.
    pub bias: Option<&'static str>,
    /// This tensor lists each token's experts, so that the scores give only their weights.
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
    /// The softmax is over the chosen experts alone.
    SoftmaxOfChosen,
    SqrtSoftplus,
}

/// The experts form `count` groups, and a token chooses within the best `used` of them.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

/// Experts that work in a narrower space than the stream. The router still reads the stream.
#[derive(Clone, Copy, Debug)]
pub struct LatentMoeSpec {
    /// This matrix takes the normed stream into the space.
    pub down: &'static str,
    /// This norms the sum of the experts' results.
    pub norm: Option<NormSpec>,
    /// This matrix takes that sum back.
    pub up: &'static str,
}
