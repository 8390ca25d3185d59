//! The imatrix of a run at any point: its own chunks, their record, and the `--in-file`s.

use std::path::Path;

use anyhow::{Context, Result};

use super::setup::Setup;
use crate::atomic;
use crate::calibrate::{self, Totals};
use crate::imatrix::{Imatrix, Provenance, RunRecord};

impl Setup<'_> {
    /// Whether the output may be written before the run is finished. A stream can be written only once, and an
    /// output that has been added to could not be added to again by a resumed run.
    pub fn saves_on_the_way(&self) -> bool {
        self.in_files.output.is_none() && !atomic::is_stream(self.flags.output.path())
    }

    /// Whether the output is an `--in-file` to which the same command has added this run before.
    pub fn is_in_output_already(&self) -> bool {
        self.in_files.output_holds(&self.planned_provenance())
    }

    /// What is wrong with the sum of the `--in-file`s and this run, once it is finished.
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
            provenance.extend(&self.planned_provenance());
        }
        warnings.extend(
            provenance
                .flaws()
                .iter()
                .map(|flaw| format!("with its --in-file, {path} {flaw}")),
        );
        warnings
    }

    /// The output as it stands.
    pub fn imatrix(&self, totals: &Totals) -> Result<Imatrix> {
        self.imatrix_of_job(totals, self.corpus.chunks.len())
    }

    /// Saves what a run of just this many chunks would give. A shard's copy stays a part of its job.
    pub fn save_snapshot(&self, totals: &Totals, path: &Path) -> Result<()> {
        let is_whole_job = self.share.len() == self.corpus.chunks.len();
        let job_len = if is_whole_job {
            totals.chunks
        } else {
            self.corpus.chunks.len()
        };
        self.imatrix_of_job(totals, job_len)?
            .write(path, self.flags.output.format())
            .map(drop)
    }

    /// The job is taken to be the first `job_len` chunks.
    fn imatrix_of_job(&self, totals: &Totals, job_len: usize) -> Result<Imatrix> {
        let mut merged = self.in_files.merged.clone();
        if self.is_in_output_already() {
            return Ok(merged);
        }
        let template = Imatrix {
            datasets: self
                .corpus
                .names_in(totals.held().map(|chunk| self.share.start + chunk)),
            chunk_size: self.corpus.chunk_size as u32,
            model: self.model_id.clone(),
            provenance: self.provenance(totals, job_len),
            ..Imatrix::default()
        };
        let own = calibrate::to_imatrix(&self.model, totals, &template);
        if merged.entries.is_empty() {
            return Ok(own);
        }
        merged.merge(&own).with_context(|| {
            format!("cannot merge --in-file with a run of {}", self.summary.file)
        })?;
        Ok(merged)
    }

    fn planned_provenance(&self) -> Provenance {
        self.provenance(
            &Totals {
                chunks: self.share.len(),
                ..Totals::default()
            },
            self.corpus.chunks.len(),
        )
    }

    fn provenance(&self, totals: &Totals, job_len: usize) -> Provenance {
        let first = self.flags.text.from_chunk;
        let reached = self.corpus.chunks[self.share.clone()]
            .iter()
            .take(totals.chunks)
            .enumerate();
        let digest = |(index, chunk): (usize, &Vec<u32>)| {
            (!totals.skipped.contains(&index)).then(|| calibrate::chunk_digest(chunk))
        };
        let run = RunRecord {
            text: calibrate::chunks_fingerprint(std::slice::from_ref(&self.corpus.opening)),
            job: calibrate::chunks_fingerprint(&self.corpus.chunks[..job_len]),
            job_chunks: first..first + job_len,
            share: first + self.share.start..first + self.share.end.min(job_len),
            digests: reached.map(digest).collect(),
        };
        Provenance {
            runs: vec![run],
            files: vec![],
        }
    }
}
