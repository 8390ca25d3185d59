//! How evenly the text reached the experts.

use std::io::{self, Write};

use super::heat::{HeatMap, colour, write_scale};
use crate::report::Report;
use crate::report::number::significant;

const UNSEEN: &str = "#ff2d6b";
/// The scale spans this many doublings to each side of an even share.
const DOUBLINGS: f64 = 3.0;

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let counts = || {
        report
            .layers
            .iter()
            .flat_map(|layer| layer.expert_tokens.iter().copied())
    };
    let Some(fewest) = counts().min() else {
        return Ok(());
    };
    let (all, unseen) = (
        counts().count(),
        counts().filter(|&tokens| tokens == 0).count(),
    );
    let verdict = if unseen == 0 {
        format!("All {all} experts saw tokens; the fewest was {fewest}.")
    } else {
        format!(
            "<span class=\"warning\">{unseen} of {all} experts saw no token.</span> More varied text may reach them."
        )
    };
    writeln!(
        out,
        "<h2>Expert coverage</h2>\n<p>Each expert's tokens, against an even share of its layer's. {verdict}</p>"
    )?;
    let share = |fraction: f64| {
        format!(
            "{}×",
            significant(((2.0 * fraction - 1.0) * DOUBLINGS).exp2(), 3)
        )
    };
    write_scale(&[(UNSEEN, "no token")], share, out)?;

    let rows = report
        .layers
        .iter()
        .map(|layer| layer.expert_tokens.len())
        .max()
        .unwrap_or(1);
    let row_height = (320 / rows).clamp(2, 18) as f64;
    let map = HeatMap::open(
        "tokens by layer and expert",
        report.layers.len(),
        rows,
        row_height,
        out,
    )?;
    for expert in (0..rows).step_by(((18.0 / row_height).ceil() as usize).next_power_of_two()) {
        map.label_row(expert, &format!("expert {expert}"), out)?;
    }
    for (index, layer) in report.layers.iter().enumerate() {
        let even =
            layer.expert_tokens.iter().sum::<u64>() as f64 / layer.expert_tokens.len() as f64;
        for (expert, &tokens) in layer.expert_tokens.iter().enumerate() {
            let fraction = 0.5 + (tokens as f64 / even).log2() / (2.0 * DOUBLINGS);
            let colour = if tokens == 0 {
                UNSEEN.to_owned()
            } else {
                colour(fraction)
            };
            map.cell(
                index,
                expert,
                &colour,
                &format!("layer {index}, expert {expert}: {tokens}"),
                out,
            )?;
        }
    }
    for (index, layer) in report.layers.iter().enumerate() {
        for (expert, _) in layer
            .expert_tokens
            .iter()
            .enumerate()
            .filter(|&(_, &tokens)| tokens == 0)
        {
            map.ring(index, expert, out)?;
        }
    }
    map.close(out)
}
