//! The division of work for many threads, and the benchmark that simulates it.

#[allow(dead_code, reason = "these tests use a part")]
#[path = "../../benches/many_cores/replay.rs"]
mod replay;

use std::cell::Cell;
use std::rc::Rc;

use lim_imatrix::jobs::State;
use lim_imatrix::kernels::Workspace;
use lim_imatrix::kernels::parallel::{self, TraceEvent};

use self::replay::{Loop, Machine, Step};
use crate::harness::check_each;
use crate::support::in_process;
use crate::support::tiny::{Tiny, VOCABULARY_LEN};

fn parallel_loop(workers: usize, seconds: &[f64]) -> Step {
    let tasks = seconds.iter().map(|&each| vec![Step::Work(each)]).collect();
    Step::Loop(Loop { workers, tasks })
}

fn seconds_on(cores: usize, steps: &[Step]) -> f64 {
    let machine = Machine {
        cores,
        wake_up_seconds: 0.0,
    };
    machine.seconds_for(steps)
}

#[test]
fn a_replay_keeps_to_the_order_of_tasks_the_cores_and_the_workers() {
    let steps = |workers| {
        [
            Step::Work(1.0),
            parallel_loop(workers, &[1.0, 1.0, 1.0, 4.0]),
        ]
    };
    let times = [1, 2, 3, 8].map(|cores| seconds_on(cores, &steps(4)));
    assert_eq!(times, [8.0, 6.0, 6.0, 5.0]);
    assert_eq!(seconds_on(8, &steps(1)), 8.0);
    let sleepy = Machine {
        cores: 8,
        wake_up_seconds: 0.5,
    };
    assert_eq!(sleepy.seconds_for(&steps(4)), 5.5);
}

#[test]
fn idle_cores_of_a_replay_join_inner_loops() {
    let task = || vec![Step::Work(1.0), parallel_loop(4, &[2.0; 4])];
    let steps = [Step::Loop(Loop {
        workers: 2,
        tasks: vec![task(), task()],
    })];
    let times = [1, 2, 4, 8].map(|cores| seconds_on(cores, &steps));
    assert_eq!(times, [18.0, 9.0, 5.0, 3.0]);
}

/// Batches of one chunk cut experts into several groups, and many threads add the experts' results apart.
#[test]
fn experts_give_the_same_sums_however_they_are_divided() {
    check_each(
        ["mixtral", "llama4", "gemma4-moe", "nemotron_h_moe"],
        |case| {
            let model = in_process::bind(Tiny::new(case).build().bytes(), 32).unwrap();
            let tokens: Vec<_> = (0..256).map(|i| (i * i % VOCABULARY_LEN) as u32).collect();
            let chunks: Vec<_> = tokens.chunks(32).map(<[u32]>::to_vec).collect();
            let request = in_process::request(&model, &chunks, None);
            let totals_and_work = |threads: usize, batch_rows: usize| {
                let mut plan = in_process::plan(&request.needs(0), threads, 64 << 30).unwrap();
                plan.batch_rows = batch_rows;
                let workspace = Workspace::default();
                let mut state = State::new(&request);
                let work = Rc::new(Cell::new(0));
                let counted = Rc::clone(&work);
                let listen = move |event| {
                    if let TraceEvent::Traffic { multiply_adds, .. } = event {
                        counted.set(counted.get() + multiply_adds);
                    }
                };
                let mut driver = in_process::driver(&plan, &workspace);
                let run = || in_process::calibrate(&mut driver, request, &mut state).unwrap();
                parallel::trace(threads, Box::new(listen), run);
                (state.findings.totals, work.get())
            };
            let expected = totals_and_work(1, 256);
            assert!(expected.1 > 0);
            for (threads, batch_rows) in [(1, 32), (128, 256), (128, 64)] {
                assert!(
                    totals_and_work(threads, batch_rows) == expected,
                    "{threads}, {batch_rows}"
                );
            }
        },
    );
}
