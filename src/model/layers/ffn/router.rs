//! Chooses each token's experts and their weights.
//!
//! ```text
//! p = softmax(logits), sigmoid(logits) or √softplus(logits)
//! chosen  = the `used` experts with the largest p + bias, within the best groups, or the token's in a table
//! weights = scale · p[chosen] / Σ p[chosen]        where the division is optional
//! ```

use anyhow::{Result, ensure};

use crate::kernels::{Matrix, Scratch, math, parallel, vectorized};
use crate::model::pass::Assignment;
use crate::model::spec::{ExpertGroups, Gating, RouterSpec};
use crate::model::{Assigned, Binder, Viewpoint};

/// The floor of the weights' sum: the smallest normal `f16`, as in llama.cpp.
const MIN_TOTAL: f32 = 1.0 / 16_384.0;
/// The fewest tokens in a parallel task.
const TASK_ROWS: usize = 16;

pub struct Router {
    pub spec: RouterSpec,
    bias: Option<Vec<f32>>,  // (experts)
    table: Option<Vec<u32>>, // (vocabulary, used)
}

impl Router {
    pub fn bind(binder: &mut Binder, spec: RouterSpec) -> Result<Self> {
        let RouterSpec { experts, used, .. } = spec;
        let mut bias = None;
        if let Some(tensor) = spec.bias {
            bias = Some(binder.vector(tensor, experts)?);
        }
        let groups = spec.groups.unwrap_or(ExpertGroups { count: 1, used: 1 });
        ensure!(
            experts.is_multiple_of(groups.count) && groups.used <= groups.count,
            "{experts} experts cannot form {} groups with {} in use",
            groups.count,
            groups.used
        );
        let open = experts / groups.count * groups.used;
        ensure!(used <= open, "a token cannot use {used} of {open} experts");
        let mut table = None;
        if let Some(tensor) = spec.table {
            table = Some(binder.indices(tensor, used, experts)?);
        }
        Ok(Self { spec, bias, table })
    }

    /// Routes `logits` of shape (rows, experts). If the viewpoint gives a row another's experts, its weights are still
    /// its own.
    pub fn assign(&self, logits: &Matrix, tokens: &[u32], viewpoint: &dyn Viewpoint) -> Assignment {
        let RouterSpec { experts, used, .. } = self.spec;
        let mut chosen = vec![0; logits.rows() * used]; // (rows, used)
        let mut by_row: Vec<_> = chosen.chunks_exact_mut(used).collect();
        parallel::update(&mut by_row, TASK_ROWS, |row, chosen| {
            if let Some(table) = &self.table {
                chosen.copy_from_slice(&table[tokens[row] as usize * used..][..used]);
            } else if viewpoint.routed_like(row) == row {
                self.choose(logits.row(row), chosen);
            }
        });
        let chosen_by = |row: usize| &chosen[viewpoint.routed_like(row) * used..][..used];

        let mut weights = vec![0.0; logits.rows() * used]; // (rows, used)
        let mut by_row: Vec<_> = weights.chunks_exact_mut(used).collect();
        parallel::update(&mut by_row, TASK_ROWS, |row, weights| {
            self.weigh(logits.row(row), chosen_by(row), weights);
        });

        let mut by_expert: Vec<Vec<Assigned>> = vec![vec![]; experts];
        for (row, weights) in weights.chunks_exact(used).enumerate() {
            for (&expert, &weight) in chosen_by(row).iter().zip(weights) {
                let row = row as u32;
                let assigned = &mut by_expert[expert as usize];
                match assigned.last_mut() {
                    // A table may name an expert twice.
                    Some(last) if last.row == row => last.weight += weight,
                    _ => assigned.push(Assigned { row, weight }),
                }
            }
        }
        let first_choices = (0..logits.rows()).map(|row| chosen_by(row)[0]).collect();
        Assignment {
            by_expert,
            first_choices,
        }
    }

    fn probabilities(&self, logits: &[f32]) -> Scratch {
        let mut values = Scratch::new(logits.len());
        values.copy_from_slice(logits);
        match self.spec.gating {
            Gating::Softmax => softmax(&mut values),
            Gating::Sigmoid => vectorized(
                #[inline(always)]
                || {
                    for value in values.iter_mut() {
                        *value = math::sigmoid(*value);
                    }
                },
            ),
            Gating::SqrtSoftplus => values
                .iter_mut()
                .for_each(|value| *value = math::softplus(*value).sqrt()),
            Gating::SoftmaxOfChosen => {}
        }
        values
    }

    /// Writes the top-k experts, the best first.
    fn choose(&self, logits: &[f32], chosen: &mut [u32]) {
        let mut scores = self.probabilities(logits);
        if self.spec.selects_by_logits {
            scores.copy_from_slice(logits);
        }
        if let Some(bias) = &self.bias {
            math::add_scaled(&mut scores, bias, 1.0);
        }
        if let Some(groups) = self.spec.groups {
            mask_worse_groups(&mut scores, groups);
        }
        write_top_k(&scores, chosen);
    }

    fn weigh(&self, logits: &[f32], chosen: &[u32], weights: &mut [f32]) {
        let probabilities = self.probabilities(logits);
        for (weight, &expert) in weights.iter_mut().zip(chosen) {
            *weight = probabilities[expert as usize];
        }
        if self.spec.gating == Gating::SoftmaxOfChosen {
            softmax(weights);
        }
        let total = if self.spec.is_normalised {
            math::larger(weights.iter().sum(), MIN_TOTAL)
        } else {
            1.0
        };
        math::scale(weights, self.spec.scale / total);
    }
}

/// Group-limited routing: masks all but the best groups. A group's score is the sum of its two best experts'.
fn mask_worse_groups(scores: &mut [f32], groups: ExpertGroups) {
    let group_len = scores.len() / groups.count;
    let mut group_scores = Scratch::new(groups.count);
    for (score, group) in group_scores.iter_mut().zip(scores.chunks_exact(group_len)) {
        let best = &mut [0; 2][..group_len.min(2)];
        write_top_k(group, best);
        *score = best.iter().map(|&index| group[index as usize]).sum();
    }
    let mut open = Scratch::with_len(groups.used);
    write_top_k(&group_scores, &mut open);
    for (group, scores) in (0..).zip(scores.chunks_exact_mut(group_len)) {
        if !open.contains(&group) {
            scores.fill(f32::NEG_INFINITY);
        }
    }
}

fn softmax(values: &mut [f32]) {
    let total = math::exponentiate(values, math::max(values));
    math::scale(values, 1.0 / total);
}

/// Fills `best` with the indices of the largest scores, in falling order. Of equal scores, the first wins.
fn write_top_k(scores: &[f32], best: &mut [u32]) {
    let count = best.len();
    for (index, &score) in scores.iter().enumerate() {
        let mut place = index.min(count);
        while place > 0 && scores[best[place - 1] as usize] < score {
            if place < count {
                best[place] = best[place - 1];
            }
            place -= 1;
        }
        if place < count {
            best[place] = index as u32;
        }
    }
}
