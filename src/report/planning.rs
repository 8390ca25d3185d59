//! Hands a report's tensors and scores to the recipe planner.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::schema::Report;
use crate::quant::GgmlType;
use crate::recipe::{Planner, Subject, TypePolicy, measured_stakes, ranked_stakes};
use crate::stats::{Ranking, Scope};

impl Report {
    /// Fails if the report lacks the score. With [`Ranking::Sensitivity`], a recipe's cost is a KL
    /// divergence.
    pub fn planner(&self, by: Ranking, policy: &TypePolicy) -> Result<Planner<'_>> {
        let mut input_roundings = HashMap::new();
        let sensitivities = if by == Ranking::Sensitivity {
            self.check_probes()?;
            for probe in &self.probes {
                if let Some(name) = probe.tensors.first()
                    && let Some(rounding) = probe.input_rounding
                {
                    input_roundings.insert(name, rounding);
                }
            }
            measured_stakes(&self.tensors)
                .context("no probe changed the model's output: choose another order with --by")?
        } else {
            ranked_stakes(&self.tensors, by, &self.rank(by, Scope::AllLayers)?)
        };

        let mut subjects = vec![];
        for (tensor, sensitivity) in self.tensors.iter().zip(sensitivities) {
            let ty = GgmlType::from_name(&tensor.ty)
                .with_context(|| format!("type {:?} is unknown", tensor.ty))?;
            let input_rounding = input_roundings.get(&tensor.name).copied();
            subjects.push(Subject {
                name: &tensor.name,
                shape: &tensor.shape,
                ty,
                has_entry: tensor.has_entry,
                sensitivity,
                input_rounding: input_rounding.unwrap_or_default(),
            });
        }
        Planner::new(self.model.header_bytes, &subjects, policy)
    }
}
