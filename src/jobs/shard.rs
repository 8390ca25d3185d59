//! One of the equal parts into which a job is cut, so that several machines can share it.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::imatrix::{Provenance, RunRecord, chunk_digest, chunks_fingerprint};
use crate::stats::Totals;
use crate::text::Corpus;

/// A job that is not cut is shard 1 of 1.
pub struct Shard {
    /// The chunks of all shards.
    pub corpus: Corpus,
    /// This shard's number, from 1.
    pub number: usize,
    pub count: usize,
}

impl Shard {
    pub fn new(corpus: Corpus, number: usize, count: usize) -> Result<Self> {
        let chunks = corpus.chunks.len();
        ensure!(
            count <= chunks,
            "the text gives {chunks} chunks, too few for {count} shards"
        );
        Ok(Self {
            corpus,
            number,
            count,
        })
    }

    /// Gives the positions of this shard's chunks among those of the job.
    pub fn share(&self) -> Range<usize> {
        let chunks = self.corpus.chunks.len();
        (self.number - 1) * chunks / self.count..self.number * chunks / self.count
    }

    pub fn chunks(&self) -> &[Vec<u32>] {
        &self.corpus.chunks[self.share()]
    }

    /// Gives the position in the text of one of this shard's chunks.
    pub fn place_in_text(&self, chunk: usize) -> usize {
        self.corpus.skipped + self.share().start + chunk
    }

    /// Records which chunks `totals` hold, of a job that is taken to be the first `job_len` chunks.
    pub fn provenance(&self, totals: &Totals, job_len: usize) -> Provenance {
        let corpus = &self.corpus;
        let mut digests = vec![];
        for (index, chunk) in self.chunks()[..totals.chunks].iter().enumerate() {
            digests.push((!totals.skipped.contains(&index)).then(|| chunk_digest(chunk)));
        }
        let run = RunRecord {
            text: chunks_fingerprint(std::slice::from_ref(&corpus.opening)),
            job: chunks_fingerprint(&corpus.chunks[..job_len]),
            job_chunks: corpus.skipped..corpus.skipped + job_len,
            share: self.place_in_text(0)..corpus.skipped + self.share().end.min(job_len),
            digests,
        };
        Provenance {
            runs: vec![run],
            files: vec![],
        }
    }

    /// Gives the record that this shard will have if no chunk is skipped.
    pub fn planned_provenance(&self) -> Provenance {
        let finished = Totals {
            chunks: self.share().len(),
            ..Totals::default()
        };
        self.provenance(&finished, self.corpus.chunks.len())
    }
}
