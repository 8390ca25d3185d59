//! The tables of scores.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::format::{extent, or_dash, significant, table};
use crate::gguf::split_name;
use crate::stats::{Estimate, Ranked, Ranking, Report, Scope, TensorSummary};

const ERROR: &str = "Std. error";

/// Kinds whose input is in a basis of their own layer (heads, hidden units or latents).
const KINDS_WITHOUT_SHARED_BASIS: &[&str] = &[
    "attn_output",
    "attn_output_b",
    "attn_q_b",
    "attn_kv_b",
    "attn_k_b",
    "attn_v_b",
    "ffn_down",
    "ffn_down_exps",
    "ffn_down_shexp",
    "ssm_out",
    "proj",
];

/// The word in the heading of each table of `--layer-similarity`.
pub(super) const SIMILARITY_TABLES: [(&str, Ranking); 3] = [
    ("layer", Ranking::Layer),
    ("attention", Ranking::Attention),
    ("ffn", Ranking::Ffn),
];

/// Prints the tables of `--layer-similarity`, exactly as ik_llama.cpp does.
pub fn write_similarity(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    for (title, by) in SIMILARITY_TABLES {
        let ranked = report.by_importance(by, Scope::AllLayers);
        if !ranked.is_empty() {
            writeln!(out, "\n======================== sorted {title} importances")?;
        }
        for (rank, Ranked { layer, score, .. }) in ranked.into_iter().enumerate() {
            let score = significant(score, 6);
            writeln!(out, "{rank:3}: Layer {layer:3}, <cos_sim> = {score}")?;
        }
    }
    Ok(())
}

/// Prints the tables of `--lim-scores`: one per kind of tensor, then one for the residual stream.
pub fn write_lim_scores(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    for (kind, lims) in by_kind(report, |tensor| tensor.input_lim) {
        let (low, high) = extent(lims.iter().map(|(_, lim)| lim.mean));
        let range = (high - low).max(f64::MIN_POSITIVE);
        let rows = lims.iter().map(|(layer, lim)| {
            let normalised = format!("{:.4}", (lim.mean - low) / range);
            [layer.to_string(), mean(lim), normalised, error(lim)]
        });
        let table = table(["Layer", "LIM Score", "Normalised", ERROR], &[], rows);
        writeln!(out, "\nTensor: {}\n{table}", kind.escape_debug())?;
        if KINDS_WITHOUT_SHARED_BASIS.contains(&kind) {
            writeln!(
                out,
                "Note: these inputs share no basis across layers, so they score near zero by construction."
            )?;
        }
    }

    let headings = ["Layer", "Block", ERROR, "Attention", ERROR, "FFN", ERROR];
    let rows = report.layers.iter().enumerate().map(|(index, layer)| {
        let lims = [&layer.lim.layer, &layer.lim.attention, &layer.lim.ffn];
        let mut cells = vec![index.to_string()];
        cells.extend(lims.into_iter().flat_map(|lim| [mean(lim), error(lim)]));
        std::array::from_fn(|column| cells[column].clone())
    });
    let title = "LIM on the residual stream (higher is more important)";
    writeln!(out, "\n{title}\n{}", table(headings, &[], rows))
}

fn mean(estimate: &Estimate) -> String {
    or_dash((estimate.samples > 0).then(|| format!("{:.6}", estimate.mean)))
}

fn error(estimate: &Estimate) -> String {
    or_dash((estimate.samples > 1).then(|| format!("{:.6}", estimate.standard_error)))
}

/// Prints the tables of `--weight-scores`: ZD per layer, then each matrix's spectral norm.
pub fn write_weight_scores(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let layers = report.by_depth(Ranking::Zd, Scope::AllLayers).into_iter();
    let rows = layers.map(|row| [row.layer.to_string(), format!("{:.6}", row.score)]);
    let title = "ZD: share of weights with a z-score above 1";
    writeln!(out, "\n{title}\n{}", table(["Layer", "ZD"], &[], rows))?;

    let rows = report.tensors.iter().filter_map(|tensor| {
        let norm = significant(tensor.spectral_norm?, 5);
        Some([norm, tensor.name.escape_debug().to_string()])
    });
    let title = "Spectral norm: the most that a matrix stretches its input";
    writeln!(out, "\n{title}\n{}", table(["Norm", "Tensor"], &[1], rows))
}

/// Prints the table of `rank`.
pub fn write_ranking(by: Ranking, ranked: &[Ranked], out: &mut dyn Write) -> io::Result<()> {
    let heading = match by {
        Ranking::Sensitivity => "KL at q3_K",
        Ranking::Layer | Ranking::Attention | Ranking::Ffn => "Cosine",
        Ranking::Lim | Ranking::LimAttention | Ranking::LimFfn => "LIM",
        Ranking::Zd => "ZD",
        Ranking::SpectralNorm => "Spectral norm",
        Ranking::FirstLayers => "Depth",
    };
    let rows = ranked.iter().zip(1..).map(|(row, rank)| {
        let score = significant(row.score, 6);
        let error = or_dash(row.standard_error.map(|error| significant(error, 2)));
        [rank.to_string(), row.layer.to_string(), score, error]
    });
    let table = table(["Rank", "Layer", heading, ERROR], &[], rows);
    writeln!(out, "{table}")
}

/// For each kind of tensor, lists the layers in which it has a `value`, with that value.
pub(super) fn by_kind<T>(
    report: &Report,
    value: impl Fn(&TensorSummary) -> Option<T>,
) -> BTreeMap<&str, Vec<(usize, T)>> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for tensor in &report.tensors {
        if let (Some(layer), kind) = split_name(&tensor.name)
            && let Some(value) = value(tensor)
        {
            kinds.entry(kind).or_default().push((layer, value));
        }
    }
    for rows in kinds.values_mut() {
        rows.sort_by_key(|&(layer, _)| layer);
    }
    kinds
}
