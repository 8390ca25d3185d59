//! Plans for a giant model.

use super::sizing::MIB;
use super::{Needs, Plan, PlanOptions};
use crate::engine::memory::Memory;
use crate::kernels::ThreadBytes;
use crate::model::Footprint;

const GIB: usize = 1 << 30;

/// Roughly DeepSeek-V3 in Q8_0, on 213 chunks.
fn giant() -> Needs {
    Needs {
        footprint: Footprint {
            per_wave_row: 150_000,
            per_batch_row: 400_000,
            per_thread: ThreadBytes {
                buffer: 20 * MIB,
                scratch: 3 * MIB,
            },
        },
        work: 4e10,
        speedup: 1,
        context: 512,
        rows: 213 * 512,
        least_rows: 512,
        may_spill: false,
        record_bytes: 640,
        stream_row_bytes: 30_000,
        efficient_rows: 0,
        least_wave: "one chunk",
        remedy: "a smaller -c needs less",
        model_bytes: 665 * GIB,
        weights: 6.7e11,
        layers: 61,
        fixed_bytes: 5 * GIB,
        fixed_workspace_bytes: 0,
        stored_row_bytes: 20_000,
    }
}

fn memory(available: usize) -> Memory {
    Memory {
        available,
        resident: 50 * MIB,
        peak_resident: 60 * MIB,
    }
}

fn options(limit: Option<usize>) -> PlanOptions {
    PlanOptions {
        limit,
        threads: 8,
        wants_early_result: true,
        ..PlanOptions::default()
    }
}

fn wave_lens(options: PlanOptions, available: usize, chunks: usize) -> Vec<usize> {
    let plan = Plan::new(&giant(), &options, memory(available)).unwrap();
    assert!(plan.peak_bytes <= available);
    plan.waves(&vec![vec![0; 512]; chunks], 0)
        .map(|wave| wave.len())
        .collect()
}

#[test]
fn a_giant_model_is_read_a_few_times_and_a_cached_one_often() {
    assert_eq!(wave_lens(options(None), 32 * GIB, 213), [2, 211]);
    let patient = PlanOptions {
        wants_early_result: false,
        ..options(None)
    };
    assert_eq!(wave_lens(patient, 32 * GIB, 213), [213]);
    let cached = wave_lens(options(None), 1000 * GIB, 213);
    assert!(cached.iter().all(|chunks| (15..=16).contains(chunks)));
}

#[test]
fn the_limit_that_a_refusal_names_works_and_is_tight() {
    let plan = |limit| Plan::new(&giant(), &options(Some(limit)), memory(30 * GIB));
    let refusal = plan(GIB).unwrap_err().to_string();
    let (_, after) = refusal.split_once("works is ").unwrap();
    let (digits, _) = after.split_once("MiB").unwrap();
    let named: usize = digits.parse().unwrap();
    assert!(plan(named * MIB * 98 / 100).is_err());
    for limit in (named * MIB..40 * GIB).step_by(97 * MIB) {
        let plan = plan(limit).unwrap();
        assert!(plan.peak_bytes <= limit);
        assert!((512..=plan.max_rows).contains(&plan.wave_rows));
    }
}

#[test]
fn weights_are_read_further_ahead_when_they_are_used_faster() {
    let distances = |rows| {
        let needs = Needs { rows, ..giant() };
        Plan::new(&needs, &options(Some(12 * GIB)), memory(30 * GIB))
            .unwrap()
            .read_ahead
    };
    let short = distances(1024);
    let long = distances(100_000);
    assert!(
        long.lead < GIB && short.lead > short.most && short.most <= 4 * GIB,
        "{short:?} {long:?}"
    );
}

#[test]
fn waves_end_at_boundaries() {
    let options = PlanOptions {
        boundaries: Some(20),
        ..options(None)
    };
    assert_eq!(wave_lens(options, 1000 * GIB, 45), [10, 10, 10, 10, 5]);
}

#[test]
fn smaller_waves_are_granted_only_if_the_model_is_cached() {
    let options = PlanOptions {
        preferred_wave_chunks: Some(3),
        ..options(None)
    };
    assert_eq!(wave_lens(options, 1000 * GIB, 9), [3, 3, 3]);
    assert_eq!(wave_lens(options, 30 * GIB, 213), [2, 211]);
}

#[test]
fn threads_beyond_the_cpus_read_no_further_ahead() {
    let lead = |threads, cpus| {
        let options = PlanOptions {
            threads,
            cpus: Some(cpus),
            ..options(None)
        };
        Plan::new(&giant(), &options, memory(30 * GIB))
            .unwrap()
            .read_ahead
            .lead
    };
    assert_eq!(lead(128, 8), lead(8, 8));
    assert!(lead(128, 128) > 2 * lead(8, 8));
}

#[test]
fn threads_give_way_before_a_limit_is_refused() {
    let threads_in = |limit: usize| {
        let options = PlanOptions {
            threads: 192,
            ..options(Some(limit))
        };
        let plan = Plan::new(&giant(), &options, memory(30 * GIB)).unwrap();
        assert!(plan.peak_bytes <= limit);
        plan.threads
    };
    assert_eq!(threads_in(16 * GIB), 192);
    assert!((8..32).contains(&threads_in(6 * GIB + 200 * MIB)));
}

#[test]
fn a_refusal_of_several_jobs_names_the_limit_of_the_largest() {
    let large = Needs {
        least_rows: 50_000,
        ..giant()
    };
    let options = options(Some(GIB));
    let alone = Plan::new(&large, &options, memory(30 * GIB)).unwrap_err();
    for jobs in [[giant(), large.clone()], [large, giant()]] {
        let together = Plan::for_each(&jobs, &options, memory(30 * GIB)).unwrap_err();
        assert_eq!(together.to_string(), alone.to_string());
    }
}
