//! A mixture of experts. Each expert takes its rows of the whole wave at once, so it is read only once.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::Site;
use super::architectures::SharedExpert;
use super::binder::Binder;
use super::cost::Cost;
use super::ffn::Ffn;
use super::input::{Input, Run};
use super::norm::Norm;
use super::pass::{Halt, Job, Pass};
use super::router::Router;
use super::weight::Weight;
use crate::kernels::{Finish, Matrix, Operand, Route};

pub struct Experts {
    router: Router,
    router_weight: Weight,
    /// In gemma4 the router has an input of its own.
    router_norm: Option<Norm>,
    ffn: Ffn,
}

/// Where the tokens go.
struct Assignment {
    /// For each expert, its rows of the stream in ascending order, with their weights.
    rows: Vec<Vec<(u32, f32)>>,
    first_choices: Vec<u32>,
}

impl Experts {
    pub fn bind(binder: &mut Binder) -> Result<Self> {
        let (router, width) = (Router::bind(binder)?, binder.width);
        let mut router_norm = None;
        if binder.architecture.shared_expert == SharedExpert::DenseFfn {
            let scales = binder.vector("ffn_gate_inp.scale", width)?;
            let weight = scales
                .iter()
                .map(|scale| scale / (width as f32).sqrt())
                .collect();
            router_norm = Some(Norm {
                weight,
                bias: None,
                epsilon: binder.epsilon,
            });
        }
        let router_weight = binder
            .matrix("ffn_gate_inp", Site::Router, width, Some(router.experts))?
            .exact();
        let ffn = Ffn::bind_experts(binder, router.experts)?;
        Ok(Self {
            router,
            router_weight,
            router_norm,
            ffn,
        })
    }

    pub fn cost(&self) -> Cost {
        let (one, Router { experts, used, .. }) = (self.ffn.cost(), &self.router);
        let Weight {
            width: hidden,
            rows: width,
            ..
        } = self.ffn.down;
        Cost {
            work: one.work * *used as f64 + 2.0 * self.router_weight.work(),
            // One expert may get every row of the wave, and its hidden values are then the largest group.
            wave_bytes: Operand::row_bytes(width)
                + Matrix::row_bytes(*experts)
                + 64 * used
                + Operand::row_bytes(hidden),
            batch_bytes: Operand::row_bytes(width),
            ..one
        }
    }

    /// Adds to `result`. Without one, stops at the last input.
    pub fn run(
        &self,
        pass: &mut Pass,
        stream: &Matrix,
        norm: &Norm,
        mut result: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let all = 0..stream.rows();
        let mut input = pass.input(
            Site::Router,
            self.router_norm
                .as_ref()
                .unwrap_or(norm)
                .of_rows(stream, all.clone(), 0),
            &all,
        );
        let logits = pass.project(&input, [&self.router_weight])?;
        let assignment = self.assign(
            &logits,
            pass.coarse
                .as_ref()
                .map_or(all.end, |coarse| coarse.clean_rows),
        );
        drop(logits);
        if self.router_norm.is_some() {
            drop(input);
            input = pass.input(Site::Experts, norm.of_rows(stream, all.clone(), 0), &all);
        }
        pass.reuse(&mut input, Site::Experts);

        // Groups fill the memory that the largest expert could need.
        let (mut first, max_rows) = (0, all.end);
        while first < self.router.experts {
            let mut rows = 0;
            let fits = |expert: &&Vec<_>| {
                rows += expert.len();
                rows <= max_rows
            };
            let group = first..first + assignment.rows[first..].iter().take_while(fits).count();
            first = group.end;
            if let Some(watcher) = &mut pass.watcher {
                let share = |expert: usize| expert as f64 / self.router.experts as f64;
                watcher.start_experts(share(group.start)..share(group.end));
            }
            self.run_group(pass, &input, &assignment, group, result.as_deref_mut())?;
        }
        Ok(())
    }

    /// Rows from `clean_rows` on are probes. They keep their clean twin's experts, because a flipped near tie
    /// would add noise that has nothing to do with the probed tensor's size of error.
    fn assign(&self, logits: &Matrix, clean_rows: usize) -> Assignment {
        let used = self.router.used;
        let (mut chosen, mut weights) =
            (vec![0; clean_rows * used], vec![0.0; logits.rows() * used]);
        let rows = chosen.par_chunks_exact_mut(used).enumerate();
        rows.for_each(|(row, chosen)| self.router.choose(logits.row(row), chosen));
        let chosen_by = |row: usize| &chosen[row % clean_rows * used..][..used];
        let rows = weights.par_chunks_exact_mut(used).enumerate();
        rows.for_each(|(row, weights)| self.router.weigh(logits.row(row), chosen_by(row), weights));

        let mut rows = vec![vec![]; self.router.experts];
        for (row, weights) in weights.chunks_exact(used).enumerate() {
            for (&expert, &weight) in chosen_by(row).iter().zip(weights) {
                rows[expert as usize].push((row as u32, weight));
            }
        }
        Assignment {
            rows,
            first_choices: (0..logits.rows()).map(|row| chosen_by(row)[0]).collect(),
        }
    }

    fn run_group(
        &self,
        pass: &mut Pass,
        input: &Input,
        assignment: &Assignment,
        group: Range<usize>,
        result: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let Ffn {
            gate,
            up,
            down,
            activation,
        } = &self.ffn;
        let (mut runs, mut origins, mut inward, mut outward) = (vec![], vec![], vec![], vec![]);
        for matrix in group.filter(|&expert| !assignment.rows[expert].is_empty()) {
            let rows = &assignment.rows[matrix];
            let routes = rows.iter().zip(origins.len() as u32..);
            let routes: Vec<_> = routes
                .map(|(&(input, weight), output)| Route {
                    input,
                    output,
                    weight,
                })
                .collect();
            let back = routes
                .iter()
                .map(|route| Route {
                    input: route.output,
                    output: route.input,
                    ..*route
                })
                .collect();
            runs.push(Run {
                matrix,
                rows: origins.len()..origins.len() + rows.len(),
            });
            origins.extend(rows.iter().map(|&(row, _)| row));
            inward.push(Job {
                weight: gate,
                up: up.as_ref(),
                matrix,
                routes,
                column: 0,
            });
            outward.push(Job {
                weight: down,
                up: None,
                matrix,
                routes: back,
                column: 0,
            });
        }
        let mut hidden = Matrix::with_capacity(origins.len(), gate.rows, input.rows());
        pass.multiply(input, &inward, Finish::Activate(*activation), &mut hidden)?;
        if let Some(watcher) = &mut pass.watcher {
            // Each token is shown with the hidden values of its first choice.
            watcher.input(Site::ExpertHidden, 0..input.rows(), &|row| {
                let run = runs
                    .iter()
                    .find(|run| run.matrix == assignment.first_choices[row] as usize)?;
                let index = origins[run.rows.clone()]
                    .binary_search(&(row as u32))
                    .ok()?;
                Some(hidden.row(run.rows.start + index))
            });
        }
        let hidden = pass.stacked_input(Site::ExpertHidden, hidden, runs, origins);
        match result {
            Some(result) => pass.multiply(&hidden, &outward, Finish::Add, result),
            None => pass.skip(&hidden, down),
        }
    }
}
