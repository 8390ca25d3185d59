//! Joins the reports of one job's shards.

use anyhow::{Context, Result, bail, ensure};

use super::Report;
use crate::stats::{Estimate, LayerScores};

impl Report {
    /// Joins reports in any order. Shards may be missing: see [`Self::incompleteness`].
    pub fn merge(mut reports: Vec<Self>) -> Result<Self> {
        reports.sort_by(|a, b| a.calibration.shards.cmp(&b.calibration.shards));
        let mut reports = reports.into_iter();
        let mut merged = reports.next().context("there are no reports to merge")?;
        for report in reports {
            merged
                .check_same_job(&report)
                .context("cannot merge the reports")?;
            merged.schema_version = merged.schema_version.max(report.schema_version);
            merged.model.runtime = merged.model.runtime.or(report.model.runtime.clone());
            merged.add_shard(report);
        }
        if merged.missing_shards().is_empty() {
            merged.calibration.shards = vec![1];
            merged.calibration.shard_count = 1;
        }
        merged.derive_sensitivity();
        merged.validate().context("cannot merge the reports")?;
        Ok(merged)
    }

    fn missing_shards(&self) -> Vec<u32> {
        let job = &self.calibration;
        let is_missing = |shard: &u32| job.shards.binary_search(shard).is_err();
        (1..=job.shard_count).filter(is_missing).collect()
    }

    /// Returns a warning about the shards and chunks that are missing, if there are any.
    pub fn incompleteness(&self) -> Option<String> {
        const NAMED: usize = 12;
        let job = &self.calibration;
        let (shards, count) = (self.missing_shards(), job.shard_count);
        let named: Vec<_> = shards.iter().take(NAMED).map(u32::to_string).collect();
        let named = named.join(", ");
        let mut parts = match shards.len() {
            0 => vec![],
            1 => vec![format!("shard {named} of {count}")],
            2..=NAMED => vec![format!("shards {named} of {count}")],
            all => vec![format!(
                "shards {named} and {} more of {count}",
                all - NAMED
            )],
        };
        if let missing @ 1.. = job.missing_chunks {
            let all = job.chunks.saturating_add(missing);
            parts.push(format!(
                "{missing} of {all} chunks, which were bad or never run"
            ));
        }
        (!parts.is_empty()).then(|| format!("the report lacks {}", parts.join(", and ")))
    }

    fn check_same_job(&self, other: &Self) -> Result<()> {
        let experts = |layer: &LayerScores| layer.expert_tokens.len();
        let our_experts = self.layers.iter().map(experts);
        let our_tensors = self.tensors.iter().map(|t| (&t.name, &t.shape));
        let their_tensors = other.tensors.iter().map(|t| (&t.name, &t.shape));
        let same_model = self.model.fingerprint == other.model.fingerprint
            && our_tensors.eq(their_tensors)
            && our_experts.eq(other.layers.iter().map(experts));
        ensure!(
            same_model,
            "they are of different models ({:?} and {:?})",
            self.model.file,
            other.model.file
        );

        let (ours, theirs) = (&self.calibration, &other.calibration);
        ensure!(
            ours.fingerprint == theirs.fingerprint && ours.chunk_size == theirs.chunk_size,
            "they are of different jobs: the text or its chunks differ"
        );
        ensure!(
            ours.shard_count == theirs.shard_count,
            "they divide the job differently, into {} and into {} shards",
            ours.shard_count,
            theirs.shard_count
        );
        for shard in &theirs.shards {
            if ours.shards.binary_search(shard).is_ok() {
                bail!("shard {shard} of {} is given twice", ours.shard_count);
            }
        }
        let our_probes = self.probes.iter().map(|probe| &probe.tensors);
        let their_probes = other.probes.iter().map(|probe| &probe.tensors);
        ensure!(
            our_probes.eq(their_probes),
            "they were made with different sensitivity settings"
        );
        Ok(())
    }

    fn add_shard(&mut self, other: Self) {
        let (job, added) = (&mut self.calibration, other.calibration);
        job.chunks = job.chunks.saturating_add(added.chunks);
        job.tokens = job.tokens.saturating_add(added.tokens);
        job.missing_chunks = job.missing_chunks.saturating_add(added.missing_chunks);
        if job.imatrix != added.imatrix {
            // One shard's imatrix must not pass for the whole job's.
            job.imatrix.clear();
        }
        job.shards.extend(added.shards);
        job.shards.sort_unstable();
        pool_optional(&mut self.loss, other.loss);

        for (ours, theirs) in self.layers.iter_mut().zip(other.layers) {
            ours.pool(&theirs);
        }
        for (ours, theirs) in self.tensors.iter_mut().zip(other.tensors) {
            ours.has_entry |= theirs.has_entry;
            ours.spectral_norm = ours.spectral_norm.or(theirs.spectral_norm);
            pool_optional(&mut ours.input_lim, theirs.input_lim);
        }
        for (ours, theirs) in self.probes.iter_mut().zip(other.probes) {
            if ours.divergence.is_none() {
                *ours = theirs;
            } else {
                pool_optional(&mut ours.divergence, theirs.divergence);
            }
        }
    }
}

fn pool_optional(ours: &mut Option<Estimate>, theirs: Option<Estimate>) {
    match (ours.as_mut(), theirs) {
        (Some(ours), Some(theirs)) => ours.pool(theirs),
        (None, _) => *ours = theirs,
        (Some(_), None) => {}
    }
}
