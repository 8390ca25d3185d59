//! The plan in words: the lines that all jobs have, and how they are printed.

use std::io::Write;
use std::path::Path;

use anyhow::Result;

use super::{Pipeline, console};
use crate::engine::{Nodes, Plan};
use crate::model::Model;
use crate::text::{Corpus, Portion};
use crate::units::format_bytes;

impl Pipeline<'_> {
    /// Prints the job's `lines` and all warnings so far. In a dry run the lines are the result, and go to `out`.
    pub fn announce(
        &mut self,
        plan: &Plan,
        mut lines: Vec<String>,
        out: &mut dyn Write,
    ) -> Result<()> {
        let wanted = self.threads();
        if plan.threads < wanted {
            console::note(&format!(
                "using {} of {wanted} threads, because more would not fit in {} of memory",
                plan.threads,
                format_bytes(plan.limit as u64)
            ));
        }
        lines.extend(self.resumed.take());
        for line in &lines {
            match self.settings.is_dry_run {
                true => writeln!(out, "{line}")?,
                false => self.settings.console.say(line),
            }
        }
        self.print_warnings();
        Ok(())
    }

    pub fn print_warnings(&mut self) {
        for warning in self.warnings.drain(..) {
            console::warn(&warning);
        }
    }

    /// The lines on memory and threads, for phases with these plans.
    pub fn describe_resources(&self, plans: &[&Plan]) -> Vec<String> {
        let largest = |bytes: fn(&Plan) -> usize| {
            format_bytes(plans.iter().map(|plan| bytes(plan)).max().unwrap_or(0) as u64)
        };
        let mut lines = vec![
            format!(
                "peak memory: at most {} (limit {})",
                largest(|plan| plan.peak_bytes),
                largest(|plan| plan.limit)
            ),
            format!(
                "threads: {}, kernel {}",
                plans[0].threads,
                self.kernel.name()
            ),
            format!("precision: {}", self.arithmetic.name()),
        ];
        if plans.iter().any(|plan| plan.spilled_bytes > 0) {
            let bytes = largest(|plan| plan.spilled_bytes);
            lines.push(format!(
                "streams: up to {bytes} in temporary files beside the output"
            ));
        }
        lines
    }
}

/// The first lines of a plan: the model, and the tokens and chunks that it will run on.
pub fn describe_work(model: &Model, file_name: &str, chunks: &[Vec<u32>]) -> Vec<String> {
    vec![
        format!(
            "model: {}, {}, {} layers, {}",
            file_name.escape_debug(),
            model.architecture,
            model.layers.len(),
            format_bytes(model.gguf.file_bytes())
        ),
        format!("tokens: {}", chunks.iter().map(Vec::len).sum::<usize>()),
        format!("chunks: {} of up to {} tokens", chunks.len(), model.context),
    ]
}

/// Gives a line for each data set. A text alone has none.
pub fn describe_datasets(corpus: &Corpus) -> Vec<String> {
    let describe = |Portion { name, chunks }: &Portion| {
        let tokens: usize = chunks.iter().map(|&chunk| corpus.chunks[chunk].len()).sum();
        format!(
            "data set: {}, {tokens} tokens in {} chunks",
            name.escape_debug(),
            chunks.len()
        )
    };
    match corpus.is_mixed {
        true => corpus.portions.iter().map(describe).collect(),
        false => vec![],
    }
}

/// Points to shards if the threads are spread over several memory nodes.
pub fn note_on_nodes(plan: &Plan) -> Option<String> {
    let nodes = Nodes::under(Path::new("/")).with_own_cpus();
    advice_for(&nodes).filter(|_| plan.threads > 1)
}

fn advice_for(nodes: &[usize]) -> Option<String> {
    let [first, _, ..] = nodes else {
        return None;
    };
    let count = nodes.len();
    Some(format!(
        "the CPUs are on {count} memory nodes; one shard on each may be faster, such as \
         `numactl --cpunodebind {first} --preferred {first} lim-imatrix --shard 1/{count} ...`"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_several_nodes_get_advice() {
        assert_eq!([advice_for(&[]), advice_for(&[1])], [None, None]);
        let advice = advice_for(&[2, 3]).unwrap();
        assert!(advice.contains("--cpunodebind 2 ") && advice.contains("--shard 1/2"));
    }
}
