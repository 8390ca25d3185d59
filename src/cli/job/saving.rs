//! The imatrix of a run at any point: its own chunks, their record, and the `--in-file`s.

use std::path::Path;

use anyhow::{Context, Result};

use super::setup::Setup;
use crate::atomic;
use crate::cli::flags::JobFlags;
use crate::imatrix::Imatrix;
use crate::jobs;
use crate::stats::Totals;

impl Setup<'_> {
    /// Refuses a run whose outputs or copies would replace anything but earlier results.
    pub fn check_outputs(&self) -> Result<()> {
        let JobFlags { output, scores, .. } = self.flags;
        if self.in_files.output.is_none() {
            output
                .replace
                .check_imatrix(output.path(), &self.model_id)?;
        }
        for path in (1..=self.shard.chunks().len()).filter_map(|done| output.snapshot_after(done)) {
            self.check_copy(&path)?;
        }
        output.replace.check_scores(
            scores.report.as_deref(),
            scores.html.as_deref(),
            &self.summary,
        )
    }

    /// Does the same for one copy of the imatrix.
    pub fn check_copy(&self, path: &Path) -> Result<()> {
        self.claims.check_free(path)?;
        self.flags
            .output
            .replace
            .check_imatrix(path, &self.model_id)
    }

    /// Whether the output may be written before the run is finished. A stream can be written only once, and an
    /// output that has been added to could not be added to again by a resumed run.
    pub fn saves_on_the_way(&self) -> bool {
        self.in_files.output.is_none() && !atomic::is_stream(self.flags.output.path())
    }

    /// Whether the output is an `--in-file` to which the same command has added this run before.
    pub fn is_in_output_already(&self) -> bool {
        self.in_files.output_holds(&self.shard.planned_provenance())
    }

    /// Says what is wrong with the sum of the `--in-file`s and this run, once it is finished.
    pub fn warnings_about_in_files(&self) -> Vec<String> {
        if self.flags.output.in_files.is_empty() {
            return vec![];
        }
        let path = self.flags.output.path().display();
        let mut warnings = vec![];
        let mut provenance = self.in_files.merged.provenance.clone();
        if self.is_in_output_already() {
            warnings.push(format!(
                "{path} already holds the chunks of this run, so they are not added twice"
            ));
        } else {
            provenance.extend(&self.shard.planned_provenance());
        }
        warnings.extend(
            provenance
                .flaws()
                .iter()
                .map(|flaw| format!("with its --in-file, {path} {flaw}")),
        );
        warnings
    }

    /// Gives the output as it stands.
    pub fn imatrix(&self, totals: &Totals) -> Result<Imatrix> {
        self.imatrix_of_job(totals, self.shard.corpus.chunks.len())
    }

    /// Saves what a run of just this many chunks would give. A shard's copy stays a part of its job.
    pub fn save_snapshot(&self, totals: &Totals, path: &Path) -> Result<()> {
        atomic::remove_leftovers(path);
        let job_len = if self.shard.count == 1 {
            totals.chunks
        } else {
            self.shard.corpus.chunks.len()
        };
        self.imatrix_of_job(totals, job_len)?
            .write(path, self.flags.output.format())?;
        Ok(())
    }

    /// The job is taken to be the first `job_len` chunks.
    fn imatrix_of_job(&self, totals: &Totals, job_len: usize) -> Result<Imatrix> {
        let mut merged = self.in_files.merged.clone();
        if self.is_in_output_already() {
            return Ok(merged);
        }
        let own = jobs::to_imatrix(&self.model, &self.model_id, &self.shard, totals, job_len);
        if merged.entries.is_empty() {
            return Ok(own);
        }
        merged.merge(&own).with_context(|| {
            format!("cannot merge --in-file with a run of {}", self.summary.file)
        })?;
        Ok(merged)
    }
}
