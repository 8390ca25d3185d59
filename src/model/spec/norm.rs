//! Descriptions of norms.

#[derive(Clone, Copy, Debug)]
pub struct NormSpec {
    /// The name lacks the layer in front and `.weight` at the end.
    pub tensor: &'static str,
    pub kind: NormKind,
    pub tensors: NormTensors,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// LayerNorm also takes the mean away.
    Layer,
    /// The values stay as they are, because what came before has normed them.
    Identity,
}

/// What a norm has learned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormTensors {
    None,
    Weight,
    /// The weight's name does not end in `.weight`.
    WeightWithoutSuffix,
    WeightAndBias,
    WeightAndBiasIfPresent,
}
