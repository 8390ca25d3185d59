//! The second half of a block: a dense FFN, experts, or both.

use anyhow::Result;

use super::Site;
use super::architectures::{Routing, SharedExpert};
use super::binder::Binder;
use super::cost::Cost;
use super::experts::Experts;
use super::ffn::Ffn;
use super::norm::Norm;
use super::pass::{Halt, Pass};
use super::weight::Weight;
use crate::kernels::{Matrix, math};

pub struct FeedForward {
    pub norm: Norm,
    /// The dense FFN or the shared expert.
    dense: Option<Ffn>,
    dense_gate: Option<Weight>,
    experts: Option<Experts>,
    branch_norms: Option<BranchNorms>,
}

/// gemma4 norms its two FFNs apart.
struct BranchNorms {
    after_dense: Norm,
    before_experts: Norm,
    after_experts: Norm,
}

impl FeedForward {
    pub fn bind(binder: &mut Binder, layer: usize) -> Result<Self> {
        let (keys, architecture, width) = (binder.keys, binder.architecture, binder.width);
        let is_set = |key| anyhow::Ok(keys.count(key)?.is_some_and(|count| count > 0));
        let has_experts = match (architecture.shared_expert, architecture.routing) {
            (SharedExpert::DenseFfn, _) => binder.has_weight("ffn_gate_inp"),
            (_, Routing::FromKeys { .. })
                if Some(layer) < keys.count("leading_dense_block_count")? =>
            {
                false
            }
            _ => is_set("expert_count")?,
        };
        let norm = binder.norm(architecture.ffn_norm, width)?;
        let mut half = Self {
            norm,
            dense: None,
            dense_gate: None,
            experts: None,
            branch_norms: None,
        };
        match architecture.shared_expert {
            _ if !has_experts => half.dense = Some(Ffn::bind_dense(binder, "")?),
            SharedExpert::None => {}
            SharedExpert::Plain => {
                let is_there =
                    is_set("expert_shared_count")? || is_set("expert_shared_feed_forward_length")?;
                half.dense = is_there
                    .then(|| Ffn::bind_dense(binder, "_shexp"))
                    .transpose()?;
            }
            SharedExpert::Gated => {
                half.dense = Some(Ffn::bind_dense(binder, "_shexp")?);
                half.dense_gate = Some(
                    binder
                        .matrix("ffn_gate_inp_shexp", Site::Ffn, width, Some(1))?
                        .exact(),
                );
            }
            SharedExpert::DenseFfn => {
                half.dense = Some(Ffn::bind_dense(binder, "")?);
                half.branch_norms = Some(BranchNorms {
                    after_dense: binder.norm("post_ffw_norm_1", width)?,
                    before_experts: binder.norm("pre_ffw_norm_2", width)?,
                    after_experts: binder.norm("post_ffw_norm_2", width)?,
                });
            }
        }
        half.experts = has_experts.then(|| Experts::bind(binder)).transpose()?;
        Ok(half)
    }

    pub fn cost(&self) -> Cost {
        let dense = self.dense.as_ref().map(Ffn::cost).unwrap_or_default();
        let mut cost = dense.then(self.experts.as_ref().map(Experts::cost).unwrap_or_default());
        cost.wave_bytes +=
            usize::from(self.branch_norms.is_some()) * Matrix::row_bytes(self.norm.weight.len());
        cost
    }

    /// What this half adds to `stream`. Unless that `is_needed`, stops at the last input and gives nothing.
    pub fn run(
        &self,
        pass: &mut Pass,
        stream: &Matrix,
        is_needed: bool,
    ) -> Result<Option<Matrix>, Halt> {
        let (all, width) = (0..stream.rows(), stream.columns());
        let zeros = || is_needed.then(|| Matrix::from_rows(all.end, width, |_, row| row.fill(0.0)));
        let mut result = if self.dense.is_some() {
            is_needed.then(|| Matrix::new(all.end, width))
        } else {
            zeros()
        };
        if let Some(dense) = &self.dense {
            for rows in pass.batches().into_iter().map(|batch| batch.rows) {
                let input =
                    pass.input(Site::Ffn, self.norm.of_rows(stream, rows.clone(), 0), &rows);
                dense.run(pass, &input, &rows, result.as_mut())?;
                let gates = self
                    .dense_gate
                    .as_ref()
                    .map(|gate| pass.project(&input, [gate]))
                    .transpose()?;
                if let (Some(gates), Some(result)) = (gates, &mut result) {
                    result.update(rows, |row, values| {
                        math::scale(values, math::sigmoid(gates.row(row)[0]))
                    });
                }
            }
        }
        match (&self.experts, &self.branch_norms) {
            (None, _) => {}
            (Some(experts), None) => experts.run(pass, stream, &self.norm, result.as_mut())?,
            (Some(experts), Some(norms)) => {
                let mut routed = zeros();
                experts.run(pass, stream, &norms.before_experts, routed.as_mut())?;
                if let (Some(result), Some(routed)) = (&mut result, &mut routed) {
                    routed.update(all.clone(), |_, values| norms.after_experts.apply(values));
                    result.update(all, |row, values| {
                        norms.after_dense.apply(values);
                        math::add_scaled(values, routed.row(row), 1.0);
                    });
                }
            }
        }
        Ok(result)
    }
}
