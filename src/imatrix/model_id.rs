//! How an importance matrix names the model that it was made from.

/// Files of other programs have neither fingerprint, and those of version 1 only the first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ModelId {
    /// All quantizations of one converted file share this.
    pub lineage: Option<String>,
    /// All layouts of one model share this.
    pub norms: Option<String>,
}

/// What the fingerprints say of two models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kinship {
    SameLayout,
    /// They are one model, whose tensors were fused, split or left out differently.
    OtherLayout,
    Different,
    /// The lineages differ, and one side is too old to tell another layout from another model.
    Doubtful,
    /// One side has no fingerprint.
    Unknown,
}

impl ModelId {
    /// Whether the fingerprints show that both are one model, in any layout and quantization.
    pub fn is_same_model(&self, other: &Self) -> bool {
        matches!(
            self.kinship(other),
            Kinship::SameLayout | Kinship::OtherLayout
        )
    }

    pub fn kinship(&self, other: &Self) -> Kinship {
        let agree = |ours: &Option<String>, theirs: &Option<String>| {
            Some(ours.as_ref()? == theirs.as_ref()?)
        };
        match (
            agree(&self.lineage, &other.lineage),
            agree(&self.norms, &other.norms),
        ) {
            (Some(true), _) => Kinship::SameLayout,
            (_, Some(true)) => Kinship::OtherLayout,
            (_, Some(false)) => Kinship::Different,
            (Some(false), None) => Kinship::Doubtful,
            (None, None) => Kinship::Unknown,
        }
    }
}
