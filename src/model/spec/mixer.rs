//! The kinds of mixer.

use super::attention::AttentionSpec;
use super::compressed::CompressedSpec;
use super::latent::LatentSpec;
use super::recurrent::{DeltaNetSpec, KdaSpec, Mamba2Spec, MambaSpec, ShortConvSpec};

/// An operator that lets the tokens of a sequence see each other.
#[derive(Clone, Debug)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    Latent(LatentSpec),
    Compressed(CompressedSpec),
    DeltaNet(DeltaNetSpec),
    Kda(KdaSpec),
    Mamba(MambaSpec),
    Mamba2(Mamba2Spec),
    ShortConv(ShortConvSpec),
}
