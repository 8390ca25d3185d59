//! Reads the tables of `--layer-similarity` back from the saved output of a run, ours or ik_llama.cpp's.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::tables::SIMILARITY_TABLES;
use crate::stats::{Ranked, Ranking};

pub struct SimilarityLog {
    /// These are in the order of the log, which may hold several runs.
    tables: Vec<(Ranking, Vec<Ranked>)>,
}

impl SimilarityLog {
    /// Gives `None` if the text has no table. A line may start with anything, such as a time.
    pub fn parse(text: &str) -> Option<Self> {
        let pattern = |pattern| Regex::new(pattern).expect("the pattern is valid");
        let heading = pattern(r"=== sorted ([a-z]+) importances");
        let row = pattern(r"[0-9]: Layer +([0-9]{1,4}), <cos_sim> = ([-+.0-9e]+)");
        let mut tables: Vec<(Ranking, Vec<Ranked>)> = vec![];
        for line in text.lines() {
            if let Some(found) = heading.captures(line)
                && let Some(&(_, by)) = SIMILARITY_TABLES
                    .iter()
                    .find(|(word, _)| *word == &found[1])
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
    pub fn rank(&self, by: Ranking) -> Result<Vec<Ranked>> {
        ensure!(
            SIMILARITY_TABLES.iter().any(|&(_, known)| known == by),
            "a log has only the scores layer, attention and ffn; for others, run with --report"
        );
        let rows = self
            .tables_of(by)
            .last()
            .context("the log has no table of this score")?;
        ensure!(
            layers_in(rows).len() == rows.len(),
            "the log's table names a layer twice; several runs may have written to it at once"
        );
        Ok(rows.to_vec())
    }

    pub fn warnings(&self, by: Ranking) -> Vec<String> {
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
