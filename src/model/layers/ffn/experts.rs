//! A mixture of experts. An expert takes its rows from the whole wave at once, so its weights are read once.
//!
//! ```text
//! y = post_norm(Σₑ weightₑ · mlpₑ(x))     over the experts e that the router chooses from ffn_gate_inp · x
//! ```
//!
//! Some models weigh the inputs instead, and have Σₑ mlpₑ(weightₑ · x).

use std::sync::Arc;

use anyhow::Result;

use super::Mlp;
use super::group::{Group, Source};
use super::router::Router;
use crate::kernels::{Matrix, Operand, Product, math};
use crate::model::spec::{ExpertsSpec, LatentMoeSpec, RouterInput, RouterSpec};
use crate::model::{Binder, Footprint, Halt, Norm, Normed, Pass, Shape, Site, Weight};

/// Bytes per token and selected expert, in the router's lists and in the assignment.
const BYTES_PER_CHOICE: usize = 48;

pub struct Experts {
    router: Router,
    router_weight: Weight, // (experts, width)
    router_input: RouterInput,
    router_norm: Option<Norm>,
    /// The experts' own pre-norm, in place of the sublayer's.
    norm: Option<Norm>,
    latent: Option<LatentMoe>,
    mlp: Mlp,
    weighs_inputs: bool,
    post_norm: Option<Norm>,
}

impl Experts {
    pub fn bind(binder: &mut Binder, spec: &ExpertsSpec) -> Result<Self> {
        let width = binder.width;
        let experts = spec.router.experts;
        let router = Router::bind(binder, spec.router)?;
        let mut router_norm = None;
        if let RouterInput::OwnNorm { epsilon } = spec.router_input {
            let scales = binder.vector("ffn_gate_inp.scale", width)?;
            let weight = scales
                .iter()
                .map(|scale| scale / (width as f32).sqrt())
                .collect();
            router_norm = Some(Norm::rms(weight, epsilon));
        }
        let latent = spec
            .latent
            .map(|latent| LatentMoe::bind(binder, latent))
            .transpose()?;
        let expert_width = latent.as_ref().map_or(width, |latent| latent.down.rows);
        let shape = Shape::with_any_rows(expert_width).stacked(experts);
        let router_weight =
            binder.weight("ffn_gate_inp", Site::Router, Shape::new(width, experts))?;
        Ok(Self {
            router,
            latent,
            router_weight: router_weight.exact(),
            router_input: spec.router_input,
            router_norm,
            weighs_inputs: spec.weighs_inputs,
            norm: Norm::bind_optional(binder, spec.norm, width)?,
            mlp: Mlp::bind(binder, spec.mlp, shape, Site::Experts, Site::ExpertHidden)?,
            post_norm: Norm::bind_optional(binder, spec.post_norm, width)?,
        })
    }

    /// The matrices whose weighted products add up to the result, if it is that simple.
    pub fn output(&self) -> Option<&Weight> {
        let is_plain = self.latent.is_none() && self.post_norm.is_none() && !self.weighs_inputs;
        is_plain.then_some(&self.mlp.down)
    }

    pub fn per_token(&self) -> usize {
        self.router.spec.used
    }

    pub fn work(&self) -> f64 {
        let latent = self.latent.as_ref().map_or(0.0, LatentMoe::work);
        // The router's product is in `f32`.
        latent + self.mlp.work() * self.router.spec.used as f64 + 2.0 * self.router_weight.work()
    }

    pub fn footprint(&self) -> Footprint {
        let RouterSpec { experts, used, .. } = self.router.spec;
        let (hidden, width) = (self.mlp.down.width, self.mlp.down.rows);
        let routing = Matrix::<f32>::row_bytes(experts) + used * BYTES_PER_CHOICE;
        let own_sum = if self.post_norm.is_some() {
            Matrix::<f32>::row_bytes(width)
        } else {
            0
        };
        // At worst each row is the only one of its expert and sequence, and has its own sums of squares.
        let squares = Matrix::<f32>::row_bytes(width) + Matrix::<f32>::row_bytes(hidden);
        let for_router = Operand::row_bytes(self.router_weight.width);
        let mlp = self.mlp.footprint();
        Footprint {
            per_wave_row: routing + own_sum + self.latent.as_ref().map_or(0, LatentMoe::row_bytes),
            per_batch_row: for_router.max(mlp.per_batch_row + squares),
            per_thread: mlp
                .per_thread
                .max(Product::thread_bytes(self.router_weight.width)),
        }
    }

    /// Adds the experts' output to `result`. With `None`, it stops once the observer has seen every input.
    pub fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        layer_start: &Matrix,
        result: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let needs_own_sum = self.latent.is_some() || (self.post_norm.is_some() && result.is_some());
        if !needs_own_sum {
            return self.add_experts(pass, x, layer_start, result);
        }
        let rows = 0..x.residual.rows();
        let mut sum = pass.wave_of_zeros(self.mlp.down.rows)?;
        self.add_experts(pass, x, layer_start, Some(&mut sum))?;
        if let Some(latent) = &self.latent {
            sum = latent.leave(pass, &sum)?;
        }
        if let Some(norm) = &self.post_norm {
            sum.update(rows.clone(), |_, y| norm.apply(y));
        }
        if let Some(result) = result {
            result.update(rows, |row, y| math::add_scaled(y, sum.row(row), 1.0));
        }
        Ok(())
    }

    fn add_experts(
        &self,
        pass: &mut Pass,
        x: Normed,
        layer_start: &Matrix,
        mut sum: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let x = x.or_through(self.norm.as_ref());
        let for_router = match self.router_input {
            RouterInput::LayerStart => Normed::without_norm(layer_start),
            _ => x.or_through(self.router_norm.as_ref()),
        };

        let mut logits = pass.wave_matrix(self.router.spec.experts)?;
        let into_latent = self.latent.as_ref().map(|latent| &latent.down);
        let mut narrowed = into_latent
            .map(|down| pass.wave_matrix(down.rows))
            .transpose()?; // (rows, latent)
        for batch in pass.batches() {
            let input = for_router.input(pass, &self.router_weight, &batch.rows)?;
            pass.project_into(&input, &self.router_weight, &mut logits, batch.rows.start)?;
            if let Some((down, narrowed)) = into_latent.zip(narrowed.as_mut()) {
                pass.project_into(&input, down, narrowed, batch.rows.start)?;
            }
        }
        let tokens = &pass.sequences.tokens;
        let assignment = Arc::new(self.router.assign(&logits, tokens, pass.viewpoint));
        drop(logits);

        let source = Source {
            rows: narrowed.as_ref().map_or(x, Normed::without_norm),
            is_weighted: self.weighs_inputs,
        };
        pass.show_expert_rows(&self.mlp.gate, &|row, out| source.rows.write_row(row, out));
        let share = |expert: usize| expert as f64 / self.router.spec.experts as f64;
        for group in Group::all(pass, &self.mlp, &assignment) {
            let experts = group.experts();
            pass.observer
                .experts(share(experts.start)..share(experts.end));
            group.run(pass, source, sum.as_deref_mut())?;
        }
        Ok(())
    }
}

/// The projections around experts that are narrower than the stream: y = up · norm(experts(down · x)).
struct LatentMoe {
    /// The projection into the latent space, which shares the router's input.
    down: Weight, // (latent, width)
    norm: Option<Norm>,
    up: Weight, // (width, latent)
}

impl LatentMoe {
    fn bind(binder: &mut Binder, spec: LatentMoeSpec) -> Result<Self> {
        let width = binder.width;
        let down = binder.weight(spec.down, Site::Router, Shape::with_any_rows(width))?;
        Ok(Self {
            norm: Norm::bind_optional(binder, spec.norm, down.rows)?,
            up: binder.weight(spec.up, Site::ExpertSum, Shape::new(down.rows, width))?,
            down,
        })
    }

    fn work(&self) -> f64 {
        self.down.work() + self.up.work()
    }

    /// Workspace bytes per row of a wave, on top of the experts' own.
    fn row_bytes(&self) -> usize {
        // The latent sum coexists first with the latent input, and then with the output of `up`.
        let beside = Matrix::<f32>::row_bytes(self.down.width.max(self.down.rows));
        Matrix::<f32>::row_bytes(self.down.rows) + beside
    }

    /// Projects the sum of the experts' outputs back to the residual stream.
    fn leave(&self, pass: &mut Pass, sum: &Matrix) -> Result<Matrix, Halt> {
        let normed = Normed {
            residual: sum,
            norm: self.norm.as_ref(),
        };
        let mut result = pass.wave_matrix(self.up.rows)?;
        for batch in pass.batches() {
            let input = normed.input(pass, &self.up, &batch.rows)?;
            pass.project_into(&input, &self.up, &mut result, batch.rows.start)?;
        }
        Ok(result)
    }
}
