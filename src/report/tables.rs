//! Scores as text.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::number::significant;
use super::schema::Report;
use crate::gguf::split_name;
use crate::stats::{Estimate, Ranked, Ranking, Scope, TensorSummary};

/// These read a space that belongs to their own layer (heads, hidden units, latents), not the
/// residual stream.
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

/// Each table of `--layer-similarity` has this word in its heading.
pub(super) const SIMILARITY_TABLES: [(&str, Ranking); 3] = [
    ("layer", Ranking::Layer),
    ("attention", Ranking::Attention),
    ("ffn", Ranking::Ffn),
];

/// Prints the tables of `--layer-similarity`, exactly as ik_llama.cpp does.
pub fn write_similarity(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    for (title, by) in SIMILARITY_TABLES {
        let ranked = report.records().by_importance(by, Scope::AllLayers);
        if !ranked.is_empty() {
            writeln!(out, "\n======================== sorted {title} importances")?;
        }
        for (rank, Ranked { layer, score, .. }) in ranked.into_iter().enumerate() {
            writeln!(
                out,
                "{rank:3}: Layer {layer:3}, <cos_sim> = {}",
                significant(score, 6)
            )?;
        }
    }
    Ok(())
}

/// Prints the tables of `--lim-scores`: one per kind of tensor, then one for the residual stream.
pub fn write_lim_scores(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    for (kind, rows) in by_kind(report, |tensor| tensor.input_lim) {
        write_input_lim(kind, &rows, out)?;
    }
    write_residual_lim(report, out)
}

/// Prints the scores of one kind of tensor, which `rows` holds with their layers.
fn write_input_lim(kind: &str, rows: &[(usize, Estimate)], out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "\nTensor: {}", kind.escape_debug())?;
    writeln!(
        out,
        "{:>5}  {:>10}  {:>10}  {:>10}",
        "Layer", "LIM Score", "Normalised", "Std. error"
    )?;
    let mut low = f64::INFINITY;
    let mut high = f64::NEG_INFINITY;
    for (_, lim) in rows {
        low = low.min(lim.mean);
        high = high.max(lim.mean);
    }
    for (layer, lim) in rows {
        let normalised = if high > low {
            (lim.mean - low) / (high - low)
        } else {
            0.0
        };
        writeln!(
            out,
            "{layer:5}  {:10.6}  {normalised:10.4}  {:>10}",
            lim.mean,
            error_text(lim)
        )?;
    }
    if KINDS_WITHOUT_SHARED_BASIS.contains(&kind) {
        writeln!(
            out,
            "Note: these inputs share no basis across layers, so they score near zero by construction."
        )?;
    }
    Ok(())
}

fn write_residual_lim(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        "\nLIM on the residual stream (higher is more important)"
    )?;
    write!(out, "Layer")?;
    for part in ["Block", "Attention", "FFN"] {
        write!(out, "  {part:>10}  Std. error")?;
    }
    writeln!(out)?;
    for (index, layer) in report.layers.iter().enumerate() {
        write!(out, "{index:5}")?;
        for lim in [layer.lim.layer, layer.lim.attention, layer.lim.ffn] {
            let mean = if lim.samples > 0 {
                format!("{:.6}", lim.mean)
            } else {
                "-".to_owned()
            };
            write!(out, "  {mean:>10}  {:>10}", error_text(&lim))?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// Prints the tables of `--weight-scores`: ZD per layer, then each matrix's spectral norm.
pub fn write_weight_scores(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        "\nZD: share of weights with a z-score above 1\nLayer  {:>10}",
        "ZD"
    )?;
    for Ranked { layer, score, .. } in report.scores(Ranking::Zd, Scope::AllLayers) {
        writeln!(out, "{layer:5}  {score:10.6}")?;
    }
    writeln!(
        out,
        "\nSpectral norm: the most that a matrix stretches its input\n{:>10}  Tensor",
        "Norm"
    )?;
    for tensor in &report.tensors {
        if let Some(norm) = tensor.spectral_norm {
            writeln!(
                out,
                "{:>10}  {}",
                significant(norm, 5),
                tensor.name.escape_debug()
            )?;
        }
    }
    Ok(())
}

/// Prints the table of `rank`.
pub fn write_ranking(by: Ranking, ranked: &[Ranked], out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "Rank  Layer  {:>13}  Std. error", heading(by))?;
    for (rank, row) in (1..).zip(ranked) {
        let score = significant(row.score, 6);
        let error = match row.standard_error {
            Some(error) => significant(error, 2),
            None => "-".to_owned(),
        };
        writeln!(out, "{rank:4}  {:5}  {score:>13}  {error:>10}", row.layer)?;
    }
    Ok(())
}

fn heading(by: Ranking) -> &'static str {
    match by {
        Ranking::Sensitivity => "KL at q3_K",
        Ranking::Layer | Ranking::Attention | Ranking::Ffn => "Cosine",
        Ranking::Lim | Ranking::LimAttention | Ranking::LimFfn => "LIM",
        Ranking::Zd => "ZD",
        Ranking::SpectralNorm => "Spectral norm",
        Ranking::FirstLayers => "Depth",
    }
}

/// Groups a value of the tensors inside the layers by their kind. Each group holds layers and
/// values, by depth.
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

fn error_text(estimate: &Estimate) -> String {
    if estimate.samples > 1 {
        format!("{:.6}", estimate.standard_error)
    } else {
        "-".to_owned()
    }
}
