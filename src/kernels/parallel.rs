//! Every parallel loop of the program. Workers claim its tasks in order, and a task may start a loop
//! of its own, which idle threads join.
//!
//! A run can also be [traced](trace), to find out how it would keep any number of cores busy.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

/// Enough tasks per thread that little time is lost in waiting for the last.
const TASKS_PER_THREAD: usize = 16;

/// The threads that work is divided for.
pub fn threads() -> usize {
    let traced = TRACER.with_borrow(|tracer| tracer.as_ref().map(|tracer| tracer.threads));
    traced.unwrap_or_else(rayon::current_num_threads)
}

/// How many of `count` like items a task should take, if fewer than `least` are not worth one.
pub fn items_per_task(count: usize, least: usize) -> usize {
    (count / (TASKS_PER_THREAD * threads())).max(least).max(1)
}

/// Calls `work` with a worker's number and a task's, once for each of the `tasks`.
#[track_caller]
fn share(tasks: usize, most_workers: usize, work: &(dyn Fn(usize, usize) + Sync)) {
    let workers = tasks.min(most_workers).min(threads());
    let next = AtomicUsize::new(0);
    let worker = |number| {
        let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for task in claims.take_while(|&task| task < tasks) {
            tell(TraceEvent::Task);
            work(number, task);
        }
    };
    let place = Location::caller();
    tell(TraceEvent::Fork { place, workers });
    if workers <= 1 || TRACER.with_borrow(Option::is_some) {
        (0..workers.min(1)).for_each(worker);
    } else {
        (0..workers)
            .into_par_iter()
            .with_max_len(1)
            .for_each(worker);
    }
    tell(TraceEvent::Join);
}

#[track_caller]
pub fn for_each_index(tasks: usize, task: impl Fn(usize) + Sync) {
    share(tasks, usize::MAX, &|_, index| task(index));
}

/// Runs as many tasks at once as there are `states`. Each has one of those to itself.
#[track_caller]
pub fn for_each_with<S: Send>(states: Vec<S>, tasks: usize, task: impl Fn(&mut S, usize) + Sync) {
    assert!(tasks == 0 || !states.is_empty());
    let states: Vec<_> = states.into_iter().map(Mutex::new).collect();
    share(tasks, states.len(), &|worker, index| {
        let mut state = states[worker].lock().expect("each worker has its own");
        task(&mut state, index);
    });
}

/// Makes a task of each item.
#[track_caller]
pub fn for_each<T: Send>(items: impl IntoIterator<Item = T>, task: impl Fn(T) + Sync) {
    // The locks are never contended. They only let a worker move its item out.
    let slot = |item| Mutex::new(Some(item));
    let slots: Vec<_> = items.into_iter().map(slot).collect();
    for_each_index(slots.len(), |index| {
        let item = slots[index].lock().ok().and_then(|mut slot| slot.take());
        task(item.expect("a task is claimed once"));
    });
}

/// Makes a task of each item, and lists the results in the order of the items.
#[track_caller]
pub fn map<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    task: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let items: Vec<_> = items.into_iter().collect();
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    for_each(items.into_iter().zip(&mut results), |(item, result)| {
        *result = Some(task(item));
    });
    results.into_iter().flatten().collect()
}

/// Changes each value, which comes with its index. A task takes at least `least` of them.
#[track_caller]
pub fn update<T: Send>(values: &mut [T], least: usize, change: impl Fn(usize, &mut T) + Sync) {
    let len = items_per_task(values.len(), least);
    for_each(values.chunks_mut(len).enumerate(), |(task, values)| {
        for (index, value) in (task * len..).zip(values) {
            change(index, value);
        }
    });
}

/// What happens in a traced run.
pub enum TraceEvent {
    /// A loop starts, in which `workers` tasks could run at once.
    Fork {
        place: &'static Location<'static>,
        workers: usize,
    },
    /// The next task of the innermost loop starts.
    Task,
    /// The innermost loop has ended.
    Join,
    /// The work of one block of a product, with the bytes that it moves if nothing is cached.
    Traffic { bytes: usize, multiply_adds: usize },
}

struct Tracer {
    threads: usize,
    listener: Box<dyn FnMut(TraceEvent)>,
}

thread_local! {
    static TRACER: RefCell<Option<Tracer>> = const { RefCell::new(None) };
}

/// Divides `work` as for `threads`, but runs all of it on this thread and tells the listener.
pub fn trace<T>(
    threads: usize,
    listener: Box<dyn FnMut(TraceEvent)>,
    work: impl FnOnce() -> T,
) -> T {
    TRACER.set(Some(Tracer { threads, listener }));
    let result = work();
    TRACER.set(None);
    result
}

pub(super) fn tell(event: TraceEvent) {
    TRACER.with_borrow_mut(|tracer| {
        if let Some(tracer) = tracer {
            (tracer.listener)(event);
        }
    });
}
