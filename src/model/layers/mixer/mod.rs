//! Mixers: the operators that let the tokens of a sequence see each other.

mod attention;
mod chain;
mod compressed;
pub mod convolution;
mod delta_net;
mod gated_norm;
pub mod interface;
mod kda;
mod latent;
mod mamba;
mod mamba2;
mod short_conv;

use anyhow::Result;

use self::attention::Attention;
use self::delta_net::DeltaNet;
use self::interface::Mixer;
use self::kda::Kda;
use self::latent::LatentAttention;
use self::mamba::Mamba;
use self::mamba2::Mamba2;
use self::short_conv::ShortConv;
use crate::model::binder::Binder;
use crate::model::spec::MixerSpec;

pub fn bind(binder: &mut Binder, spec: &MixerSpec) -> Result<Box<dyn Mixer>> {
    Ok(match spec {
        MixerSpec::Attention(spec) => Box::new(Attention::bind(binder, spec)?),
        MixerSpec::Latent(spec) => Box::new(LatentAttention::bind(binder, spec)?),
        MixerSpec::Compressed(spec) => compressed::bind(binder, spec)?,
        MixerSpec::DeltaNet(spec) => Box::new(DeltaNet::bind(binder, spec)?),
        MixerSpec::Kda(spec) => Box::new(Kda::bind(binder, spec)?),
        MixerSpec::Mamba(spec) => Box::new(Mamba::bind(binder, spec)?),
        MixerSpec::Mamba2(spec) => Box::new(Mamba2::bind(binder, spec)?),
        MixerSpec::ShortConv(spec) => Box::new(ShortConv::bind(binder, spec)?),
    })
}
