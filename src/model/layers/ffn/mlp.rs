//! The weights of a multi-layer perceptron, which is a dense FFN or a stack of experts.
//!
//! ```text
//! y = down · (activation(gate · x) ⊙ up · x)
//! ```

use anyhow::{Result, ensure};

use crate::kernels::Activation;
use crate::kernels::{Operand, Product};
use crate::model::binder::{Binder, WeightShape};
use crate::model::footprint::Footprint;
use crate::model::site::Site;
use crate::model::spec::{Gate, MlpSpec};
use crate::model::weight::Weight;

pub struct Mlp {
    /// This is the product that is activated. In an MLP without a gate, it is the tensor `ffn_up`.
    pub gate: Weight, // (matrices, hidden, width)
    pub up: Option<Weight>, // (matrices, hidden, width)
    pub down: Weight,       // (matrices, width, hidden)
    pub activation: Activation,
}

impl Mlp {
    pub fn bind_dense(binder: &mut Binder, spec: MlpSpec) -> Result<Self> {
        Self::bind(
            binder,
            spec,
            WeightShape::with_any_rows(binder.width),
            Site::Ffn,
            Site::Hidden,
        )
    }

    pub fn bind_experts(
        binder: &mut Binder,
        spec: MlpSpec,
        width: usize,
        experts: usize,
    ) -> Result<Self> {
        let shape = WeightShape::with_any_rows(width).stacked(experts);
        Self::bind(binder, spec, shape, Site::Experts, Site::ExpertHidden)
    }

    fn bind(
        binder: &mut Binder,
        spec: MlpSpec,
        first_shape: WeightShape,
        site: Site,
        hidden_site: Site,
    ) -> Result<Self> {
        let WeightShape {
            width, matrices, ..
        } = first_shape;
        let name = |kind: &str| format!("{kind}{}", spec.suffix);
        let first_kind = match spec.gate {
            Gate::Separate => "ffn_gate",
            Gate::Fused(kind) => kind,
            Gate::None => "ffn_up",
        };
        let mut gate = binder.weight(&name(first_kind), site, first_shape)?;
        let up = match spec.gate {
            Gate::Separate => {
                let shape = WeightShape::new(width, gate.rows).stacked(matrices);
                Some(binder.weight(&name("ffn_up"), site, shape)?)
            }
            Gate::Fused(_) => {
                ensure!(
                    gate.rows.is_multiple_of(2),
                    "tensor {} has an odd number of rows",
                    gate.name
                );
                let hidden = gate.rows / 2;
                let up = gate.slice(hidden..2 * hidden);
                gate = gate.slice(0..hidden);
                Some(up)
            }
            Gate::None => None,
        };
        let down_shape = WeightShape::new(gate.rows, width).stacked(matrices);
        let down = binder.weight(&name("ffn_down"), hidden_site, down_shape)?;
        Ok(Self {
            gate,
            up,
            down,
            activation: spec.activation,
        })
    }

    /// Counts the multiply-adds for one row through one of the matrices.
    pub fn work(&self) -> f64 {
        self.gate.work() + self.up.as_ref().map_or(0.0, Weight::work) + self.down.work()
    }

    /// Bounds the memory for running it on a batch.
    pub fn footprint(&self) -> Footprint {
        let Weight {
            width: hidden,
            rows: width,
            ..
        } = self.down;
        Footprint {
            per_wave_row: 0,
            per_batch_row: Operand::row_bytes(width) + Operand::row_bytes(hidden),
            per_thread: Product::thread_bytes(width.max(hidden)),
        }
    }
}
