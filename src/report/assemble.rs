//! From the findings of a run to its report.

use crate::gguf::{self, Gguf, Value};
use crate::imatrix::chunks_fingerprint;
use crate::jobs::{Findings, Request, Shard};
use crate::stats::{
    Calibration, ModelSummary, Report, SCHEMA_VERSION, WeightScores, layer_scores, tensor_scores,
};

pub struct ReportSources<'a> {
    pub generator: &'a str,
    pub model: &'a ModelSummary,
    /// The name of the imatrix file that is written with the report.
    pub imatrix: String,
    /// The number of tensors to list: those of the model's own file, without a draft model's.
    pub own_tensors: usize,
    pub shard: &'a Shard,
    pub request: Request<'a>,
    pub findings: &'a Findings,
    pub weight_scores: Option<&'a WeightScores>,
}

impl ReportSources<'_> {
    pub fn assemble(self) -> Report {
        let model = self.request.model;
        let totals = &self.findings.totals;
        let calibration = self.calibration();
        let probes = self.request.probes;
        let probes = probes.map(|set| set.records(model, &self.findings.probes));
        let mut report = Report {
            schema_version: SCHEMA_VERSION,
            generator: self.generator.to_owned(),
            model: self.model.clone(),
            calibration,
            loss: totals.loss.estimate(),
            layers: layer_scores(model, totals, self.weight_scores),
            tensors: tensor_scores(model, totals, self.weight_scores),
            probes: probes.unwrap_or_default(),
        };
        report.tensors.truncate(self.own_tensors);
        report.derive_sensitivity();
        report
    }

    fn calibration(&self) -> Calibration {
        let corpus = &self.shard.corpus;
        let chunks = self.request.chunks;
        let held: Vec<_> = self.findings.totals.held().collect();
        Calibration {
            texts: corpus.names_in(0..corpus.chunks.len()),
            imatrix: self.imatrix.clone(),
            fingerprint: chunks_fingerprint(&corpus.chunks),
            chunk_size: corpus.chunk_size as u64,
            chunks: held.len() as u64,
            tokens: held.iter().map(|&chunk| chunks[chunk].len() as u64).sum(),
            missing_chunks: (chunks.len() - held.len()) as u64,
            shards: vec![self.shard.number as u32],
            shard_count: self.shard.count as u32,
        }
    }
}

/// Measures the header that the quantizers write, without the keys that name the imatrix.
pub fn quantized_header_bytes(gguf: &Gguf) -> u64 {
    let mut keys = gguf.metadata.without(&["split.", "quantize.imatrix."]);
    keys.set("general.file_type", Value::U32(0));
    keys.set("general.quantization_version", Value::U32(0));
    let tensors = gguf.tensors().iter().map(|it| (&*it.name, &it.shape[..]));
    gguf::header_len(&keys, tensors) as u64
}
