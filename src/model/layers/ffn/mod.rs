//! The feed-forward operator: a dense FFN, a mixture of experts, or the sum of both.

mod dense;
mod experts;
mod group;
mod mlp;
mod router;
mod space;

use anyhow::Result;

use self::dense::Dense;
use self::experts::Experts;
use super::norm::Normed;
use crate::kernels::Matrix;
use crate::model::binder::Binder;
use crate::model::footprint::Footprint;
use crate::model::pass::halt::Halt;
use crate::model::pass::{Demand, Pass};
use crate::model::spec::FeedForwardSpec;

pub struct FeedForward {
    dense: Option<Dense>,
    experts: Option<Experts>,
}

impl FeedForward {
    pub fn bind(binder: &mut Binder, spec: &FeedForwardSpec) -> Result<Self> {
        let mut ffn = Self {
            dense: None,
            experts: None,
        };
        if let Some(dense) = &spec.dense {
            ffn.dense = Some(Dense::bind(binder, dense)?);
        }
        if let Some(experts) = &spec.experts {
            ffn.experts = Some(Experts::bind(binder, experts)?);
        }
        Ok(ffn)
    }

    pub fn work(&self) -> f64 {
        let dense = self.dense.as_ref().map_or(0.0, |dense| dense.mlp.work());
        dense + self.experts.as_ref().map_or(0.0, Experts::work)
    }

    /// Leaves out the result.
    pub fn footprint(&self) -> Footprint {
        let dense = self.dense.as_ref().map(|dense| dense.mlp.footprint());
        let experts = self.experts.as_ref().map(Experts::footprint);
        dense.unwrap_or_default().then(experts.unwrap_or_default())
    }

    /// Takes all rows of the wave. With [`Demand::InputsOnly`] there is no result.
    pub fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        layer_start: &Matrix,
        demand: Demand,
    ) -> Result<Option<Matrix>, Halt> {
        let rows = x.residual.rows();
        let width = x.residual.columns();
        let mut result = match demand {
            Demand::InputsOnly => None,
            // The dense branch overwrites the result, and the experts add to it.
            Demand::Result if self.dense.is_some() => Some(pass.matrix(rows, width)),
            Demand::Result => Some(pass.zeros(rows, width)),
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
