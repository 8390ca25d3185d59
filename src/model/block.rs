//! One layer: a mixer across tokens and a feed-forward half, each added to the residual stream.

use anyhow::Result;

use super::Site;
use super::architectures::{Extra, MixerKind};
use super::attention::Attention;
use super::binder::Binder;
use super::cost::Cost;
use super::delta_net::DeltaNet;
use super::embedding::{Embedding, LayerInput};
use super::feed_forward::FeedForward;
use super::latent::Latent;
use super::norm::Norm;
use super::pass::{Halt, Pass};
use super::stream::Stream;
use crate::kernels::{Matrix, Operand, vectorized};

pub struct Block {
    pub mixer_norm: Norm,
    pub(super) mixer: Mixer,
    feed_forward: FeedForward,
    /// On what each half adds.
    post_norms: [Option<Norm>; 2],
    residual_scale: f32,
    layer_input: Option<LayerInput>,
    output_scale: Option<f32>,
}

pub(super) enum Mixer {
    Attention(Box<Attention>),
    Latent(Box<Latent>),
    DeltaNet(Box<DeltaNet>),
}

/// The residual stream after each half.
pub struct Residuals {
    pub middle: Matrix,
    pub end: Matrix,
}

impl Block {
    pub(super) fn bind(binder: &mut Binder, layer: usize, embedding: &Embedding) -> Result<Self> {
        let (keys, architecture, width) = (binder.keys, binder.architecture, binder.width);
        let is_recurrent = || match keys.flag_in_layer("attention.recurrent_layers", layer)? {
            Some(is_recurrent) => anyhow::Ok(is_recurrent),
            None => Ok(!(layer + 1).is_multiple_of(keys.size("full_attention_interval", Some(4))?)),
        };
        let mixer_norm = binder.norm("attn_norm", width)?;
        let mixer = match architecture.mixer {
            MixerKind::Latent => Mixer::Latent(Latent::bind(binder, layer)?.into()),
            MixerKind::Hybrid { in_runs } if is_recurrent()? => {
                Mixer::DeltaNet(DeltaNet::bind(binder, in_runs)?.into())
            }
            _ => Mixer::Attention(Attention::bind(binder, layer)?.into()),
        };
        let feed_forward = FeedForward::bind(binder, layer)?;
        let mut post_norm = |kind| {
            architecture
                .post_norms
                .then(|| binder.norm(kind, width))
                .transpose()
        };
        let post_norms = [
            post_norm("post_attention_norm")?,
            post_norm("post_ffw_norm")?,
        ];
        let residual_scale = keys
            .nonzero("residual_scale")?
            .filter(|_| architecture.has(Extra::GraniteScales));
        let output_scale = architecture
            .has(Extra::Gemma4)
            .then(|| binder.optional_vector("layer_output_scale.weight", 1));
        Ok(Self {
            mixer_norm,
            mixer,
            feed_forward,
            post_norms,
            residual_scale: residual_scale.unwrap_or(1.0),
            output_scale: output_scale.transpose()?.flatten().map(|scale| scale[0]),
            layer_input: LayerInput::bind(binder, layer, embedding)?,
        })
    }

    pub fn ffn_norm(&self) -> &Norm {
        &self.feed_forward.norm
    }

    pub fn cost(&self, context: usize) -> Cost {
        let width = self.mixer_norm.weight.len();
        let mut mixer = match &self.mixer {
            Mixer::Attention(attention) => attention.cost(context),
            Mixer::Latent(latent) => latent.cost(context),
            Mixer::DeltaNet(net) => net.cost(),
        };
        mixer.batch_bytes += Operand::row_bytes(width);
        let extra = self
            .layer_input
            .as_ref()
            .map(LayerInput::cost)
            .unwrap_or_default();
        let mut cost = mixer.then(self.feed_forward.cost()).then(extra);
        cost.wave_bytes += 2 * Matrix::row_bytes(width);
        cost
    }

    /// Leaves the stream's residual as it was, so that a stopped layer can be run again. Unless the result
    /// `is_needed`, stops at the last recorded input and may give nothing.
    pub fn run(
        &self,
        pass: &mut Pass,
        stream: &mut Stream,
        is_needed: bool,
    ) -> Result<Option<Residuals>, Halt> {
        let start = &stream.residual;
        let mut middle = Matrix::new(start.rows(), start.columns());
        for batch in pass.batches() {
            let input = pass.input(
                Site::Mixer,
                self.mixer_norm.of_rows(start, batch.rows.clone(), 0),
                &batch.rows,
            );
            let mixed = match &self.mixer {
                Mixer::Attention(attention) => {
                    attention.run(pass, input, &batch, &mut stream.shared)?
                }
                Mixer::Latent(latent) => latent.run(pass, input, &batch)?,
                Mixer::DeltaNet(net) => net.run(pass, input, &batch)?,
            };
            middle.update(batch.rows.clone(), |row, values| {
                values.copy_from_slice(mixed.row(row));
                self.add_residual(0, values, start.row(batch.rows.start + row));
            });
        }
        let is_needed = is_needed || self.layer_input.is_some();
        let Some(mut end) = self.feed_forward.run(pass, &middle, is_needed)? else {
            return Ok(None);
        };
        end.update(0..middle.rows(), |row, values| {
            self.add_residual(1, values, middle.row(row))
        });
        if let Some(layer_input) = &self.layer_input {
            pass.batches()
                .iter()
                .try_for_each(|batch| layer_input.add_to(pass, &mut end, &batch.rows))?;
        }
        if let Some(scale) = self.output_scale {
            end.update(0..middle.rows(), |_, values| {
                crate::kernels::math::scale(values, scale)
            });
        }
        Ok(Some(Residuals { middle, end }))
    }

    /// Turns what a half computed into the stream after it.
    fn add_residual(&self, half: usize, values: &mut [f32], residual: &[f32]) {
        if let Some(norm) = &self.post_norms[half] {
            norm.apply(values);
        }
        let scale = self.residual_scale;
        vectorized(
            #[inline(always)]
            || {
                for (value, residual) in values.iter_mut().zip(residual) {
                    *value = residual + scale * *value;
                }
            },
        );
    }
}
