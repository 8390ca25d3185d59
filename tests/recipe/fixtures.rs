//! Invented reports with the shapes of real models, and the commands run on them.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Parser;
use lim_imatrix::cli::{rank, recipe};
use lim_imatrix::quant::is_quantizable;
use lim_imatrix::stats::*;

pub const CHUNKS: usize = 12;

/// A repeatable number from 0 to 1.
pub fn noise(seed: usize) -> f64 {
    (xxhash_rust::xxh3::xxh3_64(&(seed as u64).to_le_bytes()) >> 11) as f64 / (1u64 << 53) as f64
}

pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub hidden: usize,
    /// Zero for a dense model. Layer 0 is always dense.
    pub experts: usize,
    pub vocabulary: usize,
    pub tied: bool,
}

pub const DENSE: Shape = Shape {
    layers: 24,
    width: 2048,
    hidden: 8192,
    experts: 0,
    vocabulary: 49152,
    tied: true,
};
pub const HUGE: Shape = Shape {
    layers: 94,
    width: 7168,
    hidden: 2048,
    experts: 256,
    vocabulary: 129280,
    tied: false,
};
/// Its `ffn_down` rows take no K-quant.
pub const TINY: Shape = Shape {
    layers: 4,
    width: 256,
    hidden: 96,
    experts: 0,
    vocabulary: 320,
    tied: false,
};

impl Shape {
    pub fn report(&self) -> Report {
        self.shard(1, 1)
    }

    /// With gemma4's matrix that llama.cpp copies and ik_llama.cpp converts.
    pub fn report_with_per_layer_projection(&self) -> Report {
        let mut report = self.report();
        let (name, shape, ty) = (
            "per_layer_model_proj.weight".into(),
            vec![self.width, 32],
            "f32".into(),
        );
        report.tensors.push(TensorSummary {
            name,
            shape,
            ty,
            ..Default::default()
        });
        report
    }

    /// The report of every `count`th chunk and probe.
    pub fn shard(&self, index: usize, count: usize) -> Report {
        let chunks = || (index - 1..CHUNKS).step_by(count);
        let estimate = |seed: usize, level: f64| -> Estimate {
            let mut mean = RunningMean::default();
            chunks().for_each(|chunk| {
                mean.add(level * (0.97 + 0.03 * noise(seed * CHUNKS + chunk)), 512.0)
            });
            mean.estimate().unwrap()
        };
        let block = |seed: usize, sign: f64| {
            let [layer, attention, ffn] = [0, 1, 2]
                .map(|part| estimate(seed * 3 + part, sign * (0.7 + 0.3 * noise(seed * 3 + part))));
            BlockScores {
                layer,
                attention,
                ffn,
            }
        };
        let layers = (0..self.layers).map(|layer| LayerScores {
            similarity: block(layer, 1.0),
            lim: block(1000 + layer, -1.0),
            zd: Some(0.1 + 0.05 * noise(layer)),
            expert_tokens: (0..self.experts * layer.min(1))
                .map(|expert| {
                    chunks().count() as u64 * (50.0 * noise(layer * 999 + expert) + 0.9) as u64
                })
                .collect(),
        });

        let mut tensors = self.tensors();
        let mut probes = vec![];
        for (seed, tensor) in tensors
            .iter_mut()
            .enumerate()
            .filter(|(_, t)| is_quantizable(&t.name, &t.shape))
        {
            tensor.input_lim = tensor.has_entry.then(|| estimate(seed, -noise(seed)));
            tensor.spectral_norm = Some(1.0 + noise(seed));
            let mut probe = Probe {
                tensors: vec![tensor.name.clone()],
                ..Default::default()
            };
            if seed % count == index - 1 {
                let mean = 1e-4 * 50f64.powf(noise(seed));
                probe.divergence = Some(Estimate {
                    mean,
                    standard_error: mean / 8.0,
                    samples: 4,
                    weight: 512.0,
                });
                probe.relative_errors = vec![0.02];
            }
            probes.push(probe);
        }
        let mut report = Report {
            schema_version: 1,
            generator: "a test".into(),
            model: ModelSummary {
                runtime: None,
                file: "model.gguf".into(),
                header_bytes: 1_000_000,
                ..Default::default()
            },
            calibration: Calibration {
                imatrix: format!("shard-{index}.dat"),
                chunk_size: 512,
                chunks: chunks().count() as u64,
                tokens: chunks().count() as u64 * 512,
                shards: vec![index as u32],
                shard_count: count as u32,
                ..Default::default()
            },
            loss: Some(estimate(0, 2.0)),
            layers: layers.collect(),
            tensors,
            probes,
        };
        report.derive_sensitivity();
        report
    }

    fn tensors(&self) -> Vec<TensorSummary> {
        let Self {
            width,
            hidden,
            experts,
            ..
        } = *self;
        let mut shapes = vec![("token_embd".to_owned(), vec![width, self.vocabulary])];
        for layer in 0..self.layers {
            let mut add = |kind: &str, shape: &[usize]| {
                shapes.push((format!("blk.{layer}.{kind}"), shape.to_vec()))
            };
            add("attn_norm", &[width]);
            for (kind, rows) in [
                ("q", width),
                ("k", width / 4),
                ("v", width / 4),
                ("output", width),
            ] {
                add(&format!("attn_{kind}"), &[width, rows]);
            }
            for (kind, len, rows) in [
                ("gate", width, hidden),
                ("up", width, hidden),
                ("down", hidden, width),
            ] {
                if experts > 0 && layer > 0 {
                    add(&format!("ffn_{kind}_exps"), &[len, rows, experts]);
                    add(&format!("ffn_{kind}_shexp"), &[len, rows]);
                } else {
                    add(&format!("ffn_{kind}"), &[len, rows]);
                }
            }
        }
        shapes.extend((!self.tied).then(|| ("output".to_owned(), vec![width, self.vocabulary])));
        let summary = |(name, shape): (String, Vec<usize>)| TensorSummary {
            has_entry: name.starts_with("blk.") && shape.len() > 1,
            name: format!("{name}.weight"),
            ty: "f32".into(),
            shape,
            ..Default::default()
        };
        shapes.into_iter().map(summary).collect()
    }
}

#[derive(Parser)]
enum Command {
    Rank(rank::RankArgs),
    Recipe(recipe::RecipeArgs),
}

/// Runs `rank` or `recipe` on the reports, and returns its stdout and the recipe's notes.
pub fn run(reports: &[&Report], line: &str) -> Result<(String, String)> {
    let folder = tempfile::tempdir()?;
    let mut words: Vec<_> = ["lim-imatrix"]
        .into_iter()
        .chain(line.split(' '))
        .map(Into::into)
        .collect();
    for (index, report) in reports.iter().enumerate() {
        let path = folder.path().join(format!("{index}.json"));
        report.write(&path)?;
        words.push(path.into_os_string());
    }
    let (mut out, mut notes) = (vec![], vec![]);
    match Command::try_parse_from(words)? {
        Command::Rank(args) => rank::run(&args, &mut out)?,
        Command::Recipe(args) => notes = recipe::write_rules(&args, &mut out)?,
    }
    Ok((String::from_utf8(out)?, notes.join("\n")))
}

pub fn error_of(reports: &[&Report], line: &str) -> String {
    format!("{:#}", run(reports, line).unwrap_err())
}

/// Each tensor's type under the rules. Exactly one rule must match a quantizable tensor, and none may change any other.
pub fn apply(rules: &str, report: &Report) -> BTreeMap<String, String> {
    let rules: Vec<_> = (rules
        .trim_end()
        .split([',', '\n'])
        .map(|rule| rule.split_once('=').unwrap()))
    .map(|(pattern, ty)| (regex::Regex::new(pattern).unwrap(), ty))
    .collect();
    let type_of = |tensor: &TensorSummary| {
        let matching: Vec<_> = rules
            .iter()
            .filter(|(pattern, _)| pattern.is_match(&tensor.name))
            .collect();
        let keeps_it = matches!(matching[..], [(_, ty)] if *ty == tensor.ty);
        if !keeps_it {
            assert_eq!(
                matching.len(),
                usize::from(is_quantizable(&tensor.name, &tensor.shape)),
                "{}",
                tensor.name
            );
        }
        (
            tensor.name.clone(),
            matching
                .first()
                .map_or(tensor.ty.clone(), |rule| rule.1.to_owned()),
        )
    };
    report.tensors.iter().map(type_of).collect()
}
