//! Joins the reports of one job's shards.

use anyhow::{Context, Result, bail, ensure};

use super::schema::Report;
use crate::stats::Estimate;

impl Report {
    /// Joins reports that are given in any order. Some shards may be missing: see
    /// [`Self::incompleteness`].
    pub fn merge(mut reports: Vec<Self>) -> Result<Self> {
        reports.sort_by(|a, b| a.calibration.shards.cmp(&b.calibration.shards));
        let mut reports = reports.into_iter();
        let mut merged = reports.next().context("there are no reports to merge")?;
        for report in reports {
            merged
                .check_same_job(&report)
                .context("cannot merge the reports")?;
            merged.absorb(report);
        }
        if merged.missing_shards().next().is_none() {
            merged.calibration.shards = vec![1];
            merged.calibration.shard_count = 1;
        }
        merged.schema_version = merged.calibration.schema_version();
        merged.derive_sensitivity();
        merged.validate().context("cannot merge the reports")?;
        Ok(merged)
    }

    pub fn missing_shards(&self) -> impl Iterator<Item = u32> {
        let job = &self.calibration;
        (1..=job.shard_count).filter(|shard| job.shards.binary_search(shard).is_err())
    }

    /// Returns a warning about the shards and chunks that are missing, if there are any.
    pub fn incompleteness(&self) -> Option<String> {
        let mut parts = Vec::from_iter(self.describe_missing_shards());
        let missing = self.calibration.missing_chunks;
        if missing > 0 {
            let all = self.calibration.chunks.saturating_add(missing);
            parts.push(format!(
                "{missing} of {all} chunks, which were bad or never run"
            ));
        }
        if parts.is_empty() {
            return None;
        }
        Some(format!("the report lacks {}", parts.join(", and ")))
    }

    fn describe_missing_shards(&self) -> Option<String> {
        const NAMED: usize = 12;
        let missing = self.missing_shards().count();
        let named: Vec<_> = self
            .missing_shards()
            .take(NAMED)
            .map(|shard| shard.to_string())
            .collect();
        let named = named.join(", ");
        let count = self.calibration.shard_count;
        match missing {
            0 => None,
            1 => Some(format!("shard {named} of {count}")),
            2..=NAMED => Some(format!("shards {named} of {count}")),
            _ => Some(format!(
                "shards {named} and {} more of {count}",
                missing - NAMED
            )),
        }
    }

    fn check_same_job(&self, other: &Self) -> Result<()> {
        let experts = |report: &Self| -> Vec<_> {
            report
                .layers
                .iter()
                .map(|layer| layer.expert_tokens.len())
                .collect()
        };
        let our_tensors = self.tensors.iter().map(|t| (&t.name, &t.shape));
        let their_tensors = other.tensors.iter().map(|t| (&t.name, &t.shape));
        let same_model = self.model.fingerprint == other.model.fingerprint
            && our_tensors.eq(their_tensors)
            && experts(self) == experts(other);
        ensure!(
            same_model,
            "they are of different models ({:?} and {:?})",
            self.model.file,
            other.model.file
        );

        let ours = &self.calibration;
        let theirs = &other.calibration;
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

    fn absorb(&mut self, other: Self) {
        let job = &mut self.calibration;
        job.chunks = job.chunks.saturating_add(other.calibration.chunks);
        job.tokens = job.tokens.saturating_add(other.calibration.tokens);
        job.missing_chunks = job
            .missing_chunks
            .saturating_add(other.calibration.missing_chunks);
        if job.imatrix != other.calibration.imatrix {
            // One shard's imatrix must not pass for the whole job's.
            job.imatrix.clear();
        }
        job.shards.extend(other.calibration.shards);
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
