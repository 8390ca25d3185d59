//! The kinds of file that `rank` takes its scores from.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::json::read_bounded;
use super::ranking::check_scope;
use super::schema::Report;
use super::similarity_log::SimilarityLog;
use crate::imatrix::Imatrix;
use crate::stats::{Ranked, Ranking, Scope, ScoreRecords};
use crate::{foreign, text};

pub enum RankingSource {
    Report(Box<Report>),
    /// It has no entries.
    Imatrix(Box<Imatrix>),
    Log(SimilarityLog),
}

impl RankingSource {
    /// Reads one file, or merges the reports or the imatrices of several shards.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        if paths.iter().all(|path| is_imatrix(path)) {
            return Ok(Self::Imatrix(Box::new(merged_descriptions(paths)?)));
        }
        let [path] = paths else {
            return Ok(Self::Report(Box::new(Report::read_all(paths)?)));
        };
        Self::report_or_log(path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// The file is read only once, since it may be a pipe.
    fn report_or_log(path: &Path) -> Result<Self> {
        let bytes = read_bounded(path)?;
        let decoded = text::decode(&bytes, true)?.bytes;
        let is_other_kind = foreign::identify(&bytes).is_some() || bytes.starts_with(b"GGUF");
        if is_other_kind || decoded.trim_ascii_start().starts_with(b"{") {
            return Ok(Self::Report(Box::new(Report::from_json(&bytes)?)));
        }
        let log = SimilarityLog::parse(&String::from_utf8_lossy(&decoded));
        log.map(Self::Log).context(
            "it is not a report written by --report, nor the imatrix or the output of a run with --layer-similarity",
        )
    }

    /// Returns the layers in order of importance. Fails if the source lacks the score.
    pub fn rank(&self, by: Ranking, scope: Scope) -> Result<Vec<Ranked>> {
        match self {
            Self::Report(report) => report.rank(by, scope),
            Self::Imatrix(imatrix) => rank_stored(imatrix, by, scope),
            Self::Log(log) if scope == Scope::AllLayers => log.rank(by),
            Self::Log(_) => {
                bail!("a log does not say which layers have experts; leave out --experts")
            }
        }
    }

    pub fn warnings(&self, by: Ranking) -> Vec<String> {
        match self {
            Self::Report(report) => Vec::from_iter(report.incompleteness()),
            Self::Imatrix(imatrix) => {
                let flaws = imatrix.flaws().into_iter();
                flaws.map(|flaw| format!("the imatrix {flaw}")).collect()
            }
            Self::Log(log) => log.warnings(by),
        }
    }
}

fn is_imatrix(path: &Path) -> bool {
    let mut start = vec![];
    path.is_file()
        && File::open(path)
            .and_then(|file| file.take(4096).read_to_end(&mut start))
            .is_ok()
        && Imatrix::is_start_of_one(&start)
}

fn merged_descriptions(paths: &[PathBuf]) -> Result<Imatrix> {
    let mut merged = Imatrix::default();
    for path in paths {
        let name = path.display();
        let imatrix = Imatrix::read_description(path)?;
        ensure!(
            !imatrix.scores.layers.is_empty(),
            "{name} is an importance matrix without scores of layers; give the saved output of the run that made it, \
             or run again with --layer-similarity"
        );
        merged
            .merge(&imatrix)
            .with_context(|| format!("cannot merge {name} with the files before it"))?;
    }
    Ok(merged)
}

fn rank_stored(imatrix: &Imatrix, by: Ranking, scope: Scope) -> Result<Vec<Ranked>> {
    let records = ScoreRecords {
        layers: &imatrix.scores.layers,
        tensors: &[],
        probes: &[],
    };
    check_scope(records.layers, scope)?;
    let ranked = records.by_importance(by, scope);
    ensure!(
        !ranked.is_empty(),
        "an imatrix has only the cosines and LIM of the layers' parts; for this score, give a report"
    );
    Ok(ranked)
}
