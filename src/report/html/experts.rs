//! How evenly the text reached the experts.

use maud::{Markup, html};

use super::heat::{self, HeatMap};
use crate::report::number::significant;
use crate::report::schema::Report;

const UNSEEN_COLOUR: &str = "#ff2d6b";
/// The scale spans this many doublings to each side of an even share.
const DOUBLINGS: f64 = 3.0;
/// A row's label needs this much height, so thinner rows are not all labelled.
const LABEL_HEIGHT: usize = 18;

/// The section is empty for a model without experts.
pub fn section(report: &Report) -> Markup {
    let counts: Vec<u64> = report
        .layers
        .iter()
        .flat_map(|layer| layer.expert_tokens.iter().copied())
        .collect();
    let Some(fewest) = counts.iter().min() else {
        return Markup::default();
    };
    let all = counts.len();
    let unseen = counts.iter().filter(|&&tokens| tokens == 0).count();
    html! {
        h2 { "Expert coverage" } "\n"
        p {
            "Each expert's tokens, against an even share of its layer's. "
            @if unseen == 0 {
                "All " (all) " experts saw tokens; the fewest was " (fewest) "."
            } @else {
                span class="warning" { (unseen) " of " (all) " experts saw no token." }
                " More varied text may reach them."
            }
        } "\n"
        (heat::legend(&[(UNSEEN_COLOUR, "no token")], share_at))
        (coverage_map(report))
    }
}

fn coverage_map(report: &Report) -> Markup {
    let layers = &report.layers;
    let experts = layers.iter().map(|layer| layer.expert_tokens.len());
    let rows = experts.max().unwrap_or(1);
    let row_height = (320 / rows).clamp(2, LABEL_HEIGHT);
    let rows_per_label = LABEL_HEIGHT.div_ceil(row_height).next_power_of_two();
    let map = HeatMap::new(layers.len(), rows, row_height as f64);
    let cells = html! {
        @for expert in (0..rows).step_by(rows_per_label) {
            (map.row_label(expert, format!("expert {expert}")))
        }
        @for (index, layer) in layers.iter().enumerate() {
            (column(&map, index, &layer.expert_tokens))
        }
        // The rings come last, so that no cell covers one.
        @for (index, layer) in layers.iter().enumerate() {
            @for (expert, &tokens) in layer.expert_tokens.iter().enumerate() {
                @if tokens == 0 {
                    (map.ring(index, expert))
                }
            }
        }
    };
    map.figure("tokens by layer and expert", cells)
}

fn column(map: &HeatMap, layer: usize, expert_tokens: &[u64]) -> Markup {
    let even_share = expert_tokens.iter().sum::<u64>() as f64 / expert_tokens.len() as f64;
    html! {
        @for (expert, &tokens) in expert_tokens.iter().enumerate() {
            @let tooltip = format!("layer {layer}, expert {expert}: {tokens}");
            (map.cell(layer, expert, &colour_of(tokens, even_share), tooltip))
        }
    }
}

fn colour_of(tokens: u64, even_share: f64) -> String {
    if tokens == 0 {
        return UNSEEN_COLOUR.to_owned();
    }
    let doublings = (tokens as f64 / even_share).log2();
    heat::colour(0.5 + doublings / (2.0 * DOUBLINGS))
}

/// Names the multiple of an even share that lies at this fraction of the scale.
fn share_at(fraction: f64) -> String {
    let doublings = (2.0 * fraction - 1.0) * DOUBLINGS;
    format!("{}×", significant(doublings.exp2(), 3))
}
