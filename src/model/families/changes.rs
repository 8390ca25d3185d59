//! The usual ways in which a family changes a plain description.

use anyhow::Result;

use super::file::ModelFile;
use super::plain;
use super::rope::RopeKeys;
use crate::kernels::Activation;
use crate::model::spec::{
    AttentionSpec, FeedForwardSpec, Gate, LayerSpec, NormSpec, NormTensors, Pairing, QkNormSpan,
    QkNormSpec, Reads, Sections,
};

impl AttentionSpec {
    pub(super) fn with_qk_norm(mut self, file: &ModelFile, span: QkNormSpan) -> Self {
        self.qk_norm = Some(QkNormSpec {
            span,
            ..plain::qk_norm(file)
        });
        self
    }

    /// Norms queries and keys with a norm of the model's usual kind that has other tensors than usual.
    pub(super) fn with_qk_norm_of(
        mut self,
        file: &ModelFile,
        span: QkNormSpan,
        tensors: NormTensors,
    ) -> Self {
        let usual = plain::qk_norm(file);
        self.qk_norm = Some(QkNormSpec {
            query: NormSpec {
                tensors,
                ..usual.query
            },
            key: NormSpec {
                tensors,
                ..usual.key
            },
            span,
        });
        self
    }

    pub(super) fn with_pairing(mut self, pairing: Pairing) -> Self {
        if let Some(rope) = &mut self.rope {
            rope.pairing = pairing;
        }
        self
    }

    pub(super) fn with_sections(mut self, sections: Option<Sections>) -> Self {
        if let Some(rope) = &mut self.rope {
            rope.sections = sections;
        }
        self
    }

    /// Uses whichever RoPE factors the file has.
    pub(super) fn with_factors(mut self, file: &ModelFile) -> Result<Self> {
        if let Some(rope) = &mut self.rope {
            rope.factors = RopeKeys::read(file)?.factors_if_present(file);
        }
        Ok(self)
    }

    pub(super) fn with_rope_only_if(mut self, has_rope: bool) -> Self {
        if !has_rope {
            self.rope = None;
        }
        self
    }
}

impl LayerSpec {
    /// Lets all sublayers read what entered the layer.
    pub(super) fn in_parallel(mut self) -> Self {
        for sublayer in &mut self.sublayers {
            sublayer.reads = Reads::LayerStart;
        }
        self
    }

    /// Norms the result of each half, with tensors of the usual names.
    pub(super) fn with_post_norms(self, file: &ModelFile) -> Self {
        self.with_post_norms_like(file.norm(""))
    }

    /// The same with norms that are like `norm` but for their names.
    pub(super) fn with_post_norms_like(mut self, norm: NormSpec) -> Self {
        let tensors = ["post_attention_norm", "post_ffw_norm"];
        for (sublayer, tensor) in self.sublayers.iter_mut().zip(tensors) {
            sublayer.join.post_norm = Some(NormSpec { tensor, ..norm });
        }
        self
    }

    /// Lets each half read the stream as it is, and norms its result instead.
    pub(super) fn with_post_norms_only(mut self, file: &ModelFile) -> Self {
        for sublayer in &mut self.sublayers {
            sublayer.norm = None;
        }
        self.with_post_norms(file)
    }

    pub(super) fn with_residual_scale(mut self, scale: f32) -> Self {
        for sublayer in &mut self.sublayers {
            sublayer.join.scale = scale;
        }
        self
    }
}

impl FeedForwardSpec {
    pub(super) fn with_activation(mut self, activation: Activation) -> Self {
        if let Some(dense) = &mut self.dense {
            dense.mlp.activation = activation;
        }
        if let Some(experts) = &mut self.experts {
            experts.mlp.activation = activation;
        }
        self
    }

    /// Applies the layer's limits, of which 0 is none. That of the shared expert also holds for a dense FFN.
    pub(super) fn with_clamps(mut self, file: &ModelFile, layer: usize) -> Result<Self> {
        let activation = |key| -> Result<Activation> {
            Ok(match file.keys.number_in_layer(key, layer)? {
                Some(limit) if limit > 1e-6 => Activation::ClampedSilu { limit },
                _ => Activation::Silu,
            })
        };
        if let Some(dense) = &mut self.dense {
            dense.mlp.activation = activation("swiglu_clamp_shexp")?;
        }
        if let Some(experts) = &mut self.experts {
            experts.mlp.activation = activation("swiglu_clamp_exp")?;
        }
        Ok(self)
    }

    /// Leaves the experts' gate as their tensors have it.
    pub(super) fn with_dense_gate(mut self, gate: Gate) -> Self {
        if let Some(dense) = &mut self.dense {
            dense.mlp.gate = gate;
        }
        self
    }
}
