//! Ranks a report's layers, and says what to do when it lacks a score. `stats/` defines the scores.

use anyhow::{Result, ensure};

use super::schema::Report;
use crate::stats::{LayerScores, ScoreRecords, sensitivities};
pub use crate::stats::{Ranked, Ranking, Scope};

pub(super) fn check_scope(layers: &[LayerScores], scope: Scope) -> Result<()> {
    ensure!(
        scope == Scope::AllLayers || layers.iter().any(LayerScores::has_experts),
        "the model has no layers with routed experts"
    );
    Ok(())
}

impl Report {
    /// Sets every tensor's `sensitivity` from the probes, or clears it if none has measured the
    /// tensor.
    pub fn derive_sensitivity(&mut self) {
        let by_name = sensitivities(&self.probes);
        for tensor in &mut self.tensors {
            tensor.sensitivity = by_name.get(tensor.name.as_str()).copied();
        }
    }

    /// Returns the layers in order of importance. Fails if the report lacks the score.
    pub fn rank(&self, by: Ranking, scope: Scope) -> Result<Vec<Ranked>> {
        check_scope(&self.layers, scope)?;
        if by == Ranking::Sensitivity {
            self.check_probes()?;
        }
        let ranked = self.records().by_importance(by, scope);
        let needs_flag = matches!(by, Ranking::Zd | Ranking::SpectralNorm);
        ensure!(
            !ranked.is_empty() || !needs_flag,
            "the report has no weight scores: run with --weight-scores"
        );
        ensure!(
            !ranked.is_empty(),
            "the report has no layer with this score"
        );
        Ok(ranked)
    }

    /// Fails unless the report has probes, and results for all of them.
    pub(super) fn check_probes(&self) -> Result<()> {
        ensure!(
            !self.probes.is_empty(),
            "the report has no sensitivities: run with --sensitivity, or choose another order with --by"
        );
        let pending = self
            .probes
            .iter()
            .filter(|probe| probe.divergence.is_none())
            .count();
        let cause = self
            .incompleteness()
            .unwrap_or_else(|| "the run did not finish".to_owned());
        ensure!(
            pending == 0,
            "{pending} of {} probes have no result: {cause}",
            self.probes.len()
        );
        Ok(())
    }

    /// Returns the layers that have this score, in order of depth.
    pub(super) fn scores(&self, by: Ranking, scope: Scope) -> Vec<Ranked> {
        self.records().by_depth(by, scope)
    }

    pub(super) fn records(&self) -> ScoreRecords<'_> {
        ScoreRecords {
            layers: &self.layers,
            tensors: &self.tensors,
            probes: &self.probes,
        }
    }
}
