//! The feed-forward operator: a dense FFN, a mixture of experts, or the sum of both.
//!
//! ```text
//! mlp(x)   = down · (activation(gate · x) ⊙ up · x)
//! dense(x) = post_norm(mlp(x) · sigmoid(output_gate · x))      with the norm and the gate optional
//! ```
//!
//! With activation sparsity, the activation gets relu(g − mean(g) − cutoff · deviation(g)) in place of g = gate · x.

mod experts;
mod group;
mod router;

use std::ops::Range;

use anyhow::{Result, ensure};

use self::experts::Experts;
use crate::kernels::{Activation, Finish, Matrix, Operand, Product, math, vectorized};
use crate::model::pass::Multiplication;
use crate::model::spec::{DenseSpec, FeedForwardSpec, Gate, MlpSpec};
use crate::model::{
    Binder, Demand, Footprint, Halt, Input, Norm, Normed, Pass, Shape, Site, Weight,
};

pub struct FeedForward {
    dense: Option<Dense>,
    experts: Option<Experts>,
}

impl FeedForward {
    pub fn bind(binder: &mut Binder, spec: &FeedForwardSpec) -> Result<Self> {
        let dense = spec.dense.as_ref().map(|spec| Dense::bind(binder, spec));
        let dense = dense.transpose()?;
        let experts = spec
            .experts
            .as_ref()
            .map(|spec| Experts::bind(binder, spec));
        let experts = experts.transpose()?;
        Ok(Self { dense, experts })
    }

    /// A matrix whose product is added to the result as it is.
    pub fn output(&self) -> Option<&Weight> {
        let is_plain = |dense: &&Dense| dense.output_gate.is_none() && dense.post_norm.is_none();
        match self.dense.as_ref().filter(is_plain) {
            Some(dense) => Some(&dense.mlp.down),
            None => self.experts.as_ref()?.output(),
        }
    }

    pub fn experts_per_token(&self) -> usize {
        self.experts.as_ref().map_or(0, Experts::per_token)
    }

    pub fn work(&self) -> f64 {
        let dense = self.dense.as_ref().map_or(0.0, |dense| dense.mlp.work());
        dense + self.experts.as_ref().map_or(0.0, Experts::work)
    }

    /// Bounds the workspace, without the output.
    pub fn footprint(&self) -> Footprint {
        let dense = self.dense.as_ref().map(Dense::footprint);
        let experts = self.experts.as_ref().map(Experts::footprint);
        dense.unwrap_or_default().then(experts.unwrap_or_default())
    }

    /// Runs all rows of the wave. With [`Demand::InputsOnly`] there is no output.
    pub fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        layer_start: &Matrix,
        demand: Demand,
    ) -> Result<Option<Matrix>, Halt> {
        let width = x.residual.columns();
        let mut result = match demand {
            Demand::InputsOnly => None,
            // The dense branch overwrites the result, and the experts add to it.
            Demand::Result if self.dense.is_some() => Some(pass.wave_matrix(width)?),
            Demand::Result => Some(pass.wave_of_zeros(width)?),
        };
        if let Some(dense) = &self.dense {
            for batch in pass.batches() {
                dense.run(pass, x, batch.rows, result.as_mut())?;
            }
        }
        if let Some(experts) = &self.experts {
            experts.run(pass, x, layer_start, result.as_mut())?;
        }
        Ok(result)
    }
}

/// A dense FFN or a shared expert.
struct Dense {
    mlp: Mlp,
    gate_cutoff: Option<f32>,
    output_gate: Option<Weight>, // (1, width)
    post_norm: Option<Norm>,
}

impl Dense {
    fn bind(binder: &mut Binder, spec: &DenseSpec) -> Result<Self> {
        let width = binder.width;
        let shape = Shape::with_any_rows(width);
        let mlp = Mlp::bind(binder, spec.mlp, shape, Site::Ffn, Site::Hidden)?;
        let mut output_gate = None;
        if let Some(kind) = spec.output_gate {
            let weight = binder.weight(kind, Site::Ffn, Shape::new(width, 1))?;
            output_gate = Some(weight.exact());
        }
        let post_norm = Norm::bind_optional(binder, spec.post_norm, width)?;
        Ok(Self {
            mlp,
            gate_cutoff: spec.gate_cutoff,
            output_gate,
            post_norm,
        })
    }

    fn footprint(&self) -> Footprint {
        let mut footprint = self.mlp.footprint();
        if self.gate_cutoff.is_some() {
            footprint.per_batch_row += Matrix::<f32>::row_bytes(2 * self.mlp.gate.rows);
        }
        footprint
    }

    fn activations(&self, pass: &Pass, x: &Input) -> Result<Matrix, Halt> {
        let Mlp {
            gate,
            up,
            activation,
            ..
        } = &self.mlp;
        // The cutoff needs a token's whole row, of which a product's tile has only a part.
        if let Some((cutoff, up)) = self.gate_cutoff.zip(up.as_ref()) {
            let both = pass.project(x, [gate, up])?; // (rows, 2, hidden)
            return Ok(pass.matrix_from_rows(x.rows(), gate.rows, |row, out| {
                let (gates, ups) = both.row(row).split_at(gate.rows);
                vectorized(
                    #[inline(always)]
                    || {
                        write_above_cutoff(gates, cutoff, out);
                        activation.gate(out, ups);
                    },
                );
            }));
        }
        let inward = Multiplication {
            up: up.as_ref(),
            ..Multiplication::of_rows(gate, 0..x.rows(), 0)
        };
        let mut hidden = pass.matrix(x.rows(), gate.rows);
        pass.multiply(x, &[inward], Finish::Activate(*activation), &mut hidden)?;
        Ok(hidden)
    }

    /// Writes the stream's `rows` of `result`. With `None`, it stops after the input of `down`.
    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        rows: Range<usize>,
        result: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let Mlp { gate, down, .. } = &self.mlp;
        let x = x.input(pass, gate, &rows)?; // (rows, width)
        let hidden = self.activations(pass, &x)?; // (rows, hidden)
        let hidden = pass.input(down, hidden, &rows)?;

        let Some(result) = result else {
            return Ok(());
        };
        pass.project_into(&hidden, down, result, rows.start)?;
        drop(hidden);
        if let Some(output_gate) = &self.output_gate {
            let gates = pass.project(&x, [output_gate])?; // (rows, 1)
            result.update(rows.clone(), |row, y| {
                math::scale(y, math::sigmoid(gates.row(row)[0]))
            });
        }
        if let Some(norm) = &self.post_norm {
            result.update(rows, |_, y| norm.apply(y));
        }
        Ok(())
    }
}

#[inline(always)]
fn write_above_cutoff(gates: &[f32], deviations: f32, out: &mut [f32]) {
    let mean = math::sum(gates) / gates.len() as f32;
    for (out, gate) in out.iter_mut().zip(gates) {
        *out = gate - mean;
    }
    let cutoff = deviations * (math::sum_of_squares(out) / (gates.len() - 1) as f32).sqrt();
    out.iter_mut()
        .for_each(|out| *out = math::larger(*out - cutoff, 0.0));
}

/// The weights of one MLP, or of a stack of experts.
struct Mlp {
    /// The projection that is activated: `ffn_gate`, or `ffn_up` in an MLP without a gate.
    gate: Weight, // (matrices, hidden, width)
    up: Option<Weight>, // (matrices, hidden, width)
    down: Weight,       // (matrices, width, hidden)
    activation: Activation,
}

impl Mlp {
    fn bind(
        binder: &mut Binder,
        spec: MlpSpec,
        first_shape: Shape,
        site: Site,
        hidden_site: Site,
    ) -> Result<Self> {
        let (width, matrices) = (first_shape.width, first_shape.matrices);
        let name = |kind: &str| format!("{kind}{}", spec.suffix);
        let first_kind = match spec.gate {
            Gate::Separate => "ffn_gate",
            Gate::Fused(kind) => kind,
            Gate::None => "ffn_up",
        };
        let mut gate = binder.weight(&name(first_kind), site, first_shape)?;
        let up = match spec.gate {
            Gate::Separate => {
                let shape = Shape::new(width, gate.rows).stacked(matrices);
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
        let down_shape = Shape::new(gate.rows, width).stacked(matrices);
        let down = binder.weight(&name("ffn_down"), hidden_site, down_shape)?;
        Ok(Self {
            gate,
            up,
            down,
            activation: spec.activation,
        })
    }

    /// Counts the multiply-adds for one row through one of the matrices.
    fn work(&self) -> f64 {
        self.gate.work() + self.up.as_ref().map_or(0.0, Weight::work) + self.down.work()
    }

    fn footprint(&self) -> Footprint {
        let (hidden, width) = (self.down.width, self.down.rows);
        Footprint {
            per_wave_row: 0,
            per_batch_row: Operand::row_bytes(width) + Operand::row_bytes(hidden),
            per_thread: Product::thread_bytes(width.max(hidden)),
        }
    }
}
