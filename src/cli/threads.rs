//! How many threads a job gets, and what the user should know of that.

use std::path::Path;

use anyhow::{Context, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::flags::ComputeFlags;
use crate::engine::{Nodes, Plan, allowed_cpus};
use crate::units::format_bytes;

pub fn wanted(flags: &ComputeFlags) -> usize {
    match flags.threads() {
        0 => allowed_cpus(),
        asked => asked,
    }
}

pub fn pool(plan: &Plan) -> Result<ThreadPool> {
    ThreadPoolBuilder::new()
        .num_threads(plan.threads)
        .build()
        .context("cannot start the threads")
}

/// Says so if the plan has fewer threads than were wanted.
pub fn note_on_count(flags: &ComputeFlags, plan: &Plan) -> Option<String> {
    let wanted = wanted(flags);
    (plan.threads < wanted).then(|| {
        format!(
            "using {} of {wanted} threads, because more would not fit in {} of memory",
            plan.threads,
            format_bytes(plan.limit as u64)
        )
    })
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
