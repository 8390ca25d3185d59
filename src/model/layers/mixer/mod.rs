//! Token mixers: attention, and the recurrent and convolutional operators that take its place.

mod attention;
mod compressed;
mod compressor;
pub mod convolution;
mod delta_net;
mod gate;
mod indexer;
mod kda;
mod latent;
mod mamba;
mod mamba2;
mod ssmax;

use anyhow::Result;

use self::attention::Attention;
use self::convolution::ShortConv;
use self::delta_net::DeltaNet;
use self::kda::Kda;
use self::latent::LatentAttention;
use self::mamba::Mamba;
use self::mamba2::Mamba2;
use crate::kernels::Matrix;
use crate::model::spec::{KvSharing, MixerSpec};
use crate::model::{Batch, Binder, Footprint, Halt, Normed, Pass, Shared, Unused, Weight};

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

/// Gives the place in `Stream::shared` of keys and values with `width` channels, if the layer shares them. `own` are the
/// tensors that a layer leaves unused if it takes an earlier one's.
fn bind_sharing(
    binder: &mut Binder,
    sharing: KvSharing,
    width: usize,
    own: &[&str],
) -> Result<Option<usize>> {
    Ok(match sharing {
        KvSharing::None => None,
        KvSharing::Stores(set) => Some(binder.share(Shared::KeysAndValues(set), width)),
        KvSharing::Reuses(set) => {
            own.iter()
                .for_each(|kind| binder.leave(kind, Unused::SharedKv));
            Some(binder.shared_earlier(Shared::KeysAndValues(set), width)?)
        }
    })
}

pub trait Mixer: Send + Sync {
    /// The matrix whose product is the result, if there is one.
    fn output(&self) -> Option<&Weight> {
        None
    }

    /// Counts the multiply-adds for one token in a sequence of `context`. Those in `f32` count twice.
    fn work(&self, context: usize) -> f64;

    /// Bounds the workspace that [`Self::run`] takes besides its input.
    fn footprint(&self, context: usize) -> Footprint;

    /// Maps the batch's rows of `x` to rows of the same width. `shared` is `Stream::shared`.
    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt>;
}
