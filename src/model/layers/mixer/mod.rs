//! Mixers: the operators that let the tokens of a sequence see each other.

mod attention;
mod compressed;
mod delta_net;
pub mod interface;
mod latent;

use anyhow::Result;

use self::attention::Attention;
use self::delta_net::DeltaNet;
use self::interface::Mixer;
use self::latent::LatentAttention;
use crate::model::binder::Binder;
use crate::model::spec::MixerSpec;

pub fn bind(binder: &mut Binder, spec: &MixerSpec) -> Result<Box<dyn Mixer>> {
    Ok(match spec {
        MixerSpec::Attention(spec) => Box::new(Attention::bind(binder, spec)?),
        MixerSpec::Latent(spec) => Box::new(LatentAttention::bind(binder, spec)?),
        MixerSpec::Compressed(spec) => compressed::bind(binder, spec)?,
        MixerSpec::DeltaNet(spec) => Box::new(DeltaNet::bind(binder, spec)?),
    })
}
