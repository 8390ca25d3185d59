//! Reads the files that `rank` takes scores from: reports, imatrices, and the saved output of a
//! run with `--layer-similarity`, ours or ik_llama.cpp's.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use super::json::read_bounded;
use super::scores::SIMILARITY_TABLES;
use crate::imatrix::Imatrix;
use crate::stats::{Ranked, Ranking, Report, Scope};
use crate::{foreign, text};

pub enum RankingSource {
    Report(Box<Report>),
    /// Without its entries.
    Imatrix(Box<Imatrix>),
    Log(SimilarityLog),
}

impl RankingSource {
    /// Reads one file, or merges the reports or the imatrices of several shards.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        if paths.iter().all(|path| is_imatrix(path)) {
            return Ok(Self::Imatrix(Box::new(Imatrix::read_scores(paths)?)));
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
    path.is_file() && foreign::read_start(path, 4096).is_ok_and(|it| Imatrix::is_start_of_one(&it))
}

fn rank_stored(imatrix: &Imatrix, by: Ranking, scope: Scope) -> Result<Vec<Ranked>> {
    let report = Report {
        layers: imatrix.scores.layers.clone(),
        ..Report::default()
    };
    report.check_scope(scope)?;
    let ranked = report.by_importance(by, scope);
    ensure!(
        !ranked.is_empty(),
        "an imatrix has only the cosines and LIM of the layers' parts; for this score, give a report"
    );
    Ok(ranked)
}

pub struct SimilarityLog {
    /// The tables in the order of the log, which may hold several runs.
    tables: Vec<(Ranking, Vec<Ranked>)>,
}

impl SimilarityLog {
    /// Gives `None` if the text has no table. A line may start with anything, such as a time.
    fn parse(text: &str) -> Option<Self> {
        let pattern = |pattern| Regex::new(pattern).expect("the pattern is valid");
        let heading = pattern(r"=== sorted ([a-z]+) importances");
        let row = pattern(r"[0-9]: Layer +([0-9]{1,4}), <cos_sim> = ([-+.0-9e]+)");
        let mut tables: Vec<(Ranking, Vec<Ranked>)> = vec![];
        for line in text.lines() {
            if let Some(found) = heading.captures(line)
                && let Some(&(_, by)) = SIMILARITY_TABLES.iter().find(|it| *it.0 == found[1])
            {
                tables.push((by, vec![]));
            } else if let Some(found) = row.captures(line)
                && let Some((_, rows)) = tables.last_mut()
                && let Ok(layer) = found[1].parse()
                && let Ok(score) = found[2].parse()
            {
                rows.push(Ranked {
                    layer,
                    score,
                    standard_error: None,
                });
            }
        }
        tables.retain(|(_, rows)| !rows.is_empty());
        (!tables.is_empty()).then_some(Self { tables })
    }

    /// Gives the last table of this score, which is sorted already.
    fn rank(&self, by: Ranking) -> Result<Vec<Ranked>> {
        ensure!(
            SIMILARITY_TABLES.iter().any(|&(_, known)| known == by),
            "a log has only the scores layer, attention and ffn; for others, run with --report"
        );
        let last = self.tables_of(by).last();
        let rows = last.context("the log has no table of this score")?;
        ensure!(
            layers_in(rows).len() == rows.len(),
            "the log's table names a layer twice; several runs may have written to it at once"
        );
        Ok(rows.to_vec())
    }

    fn warnings(&self, by: Ranking) -> Vec<String> {
        let mut warnings = vec![];
        let runs = self.tables_of(by).count();
        if runs > 1 {
            warnings.push(format!(
                "the log holds {runs} runs, and the last one is used"
            ));
        }
        let own = layers_in(self.tables_of(by).last().unwrap_or_default());
        let rows = self.tables.iter().flat_map(|(_, rows)| rows);
        let deepest = rows.map(|row| row.layer).max().unwrap_or(0);
        let missing = (0..=deepest).filter(|layer| !own.contains(layer)).count();
        if missing > 0 {
            warnings.push(format!(
                "the log's table lacks {missing} of the layers 0 to {deepest}; they have no such score, or it is cut short"
            ));
        }
        warnings
    }

    fn tables_of(&self, by: Ranking) -> impl Iterator<Item = &[Ranked]> {
        let wanted = self.tables.iter().filter(move |(own, _)| *own == by);
        wanted.map(|(_, rows)| rows.as_slice())
    }
}

fn layers_in(rows: &[Ranked]) -> BTreeSet<usize> {
    rows.iter().map(|row| row.layer).collect()
}
