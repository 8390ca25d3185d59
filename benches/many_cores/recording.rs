//! Records the CPU time of every task and serial stretch of a run.

use std::cell::RefCell;
use std::panic::Location;
use std::rc::Rc;

use lim_imatrix::kernels::parallel::{self, TraceEvent};
use rustix::time::{ClockId, clock_gettime};

use crate::replay::{Loop, Step};

#[derive(Default)]
pub struct Recording {
    pub steps: Vec<Step>,
    /// Each loop of `steps` starts at this place in the source.
    pub places: Vec<&'static Location<'static>>,
    pub bytes: usize,
    pub multiply_adds: usize,
}

#[derive(Default)]
struct Recorder {
    recording: Recording,
    /// These loops have not ended. The innermost comes last.
    open: Vec<Loop>,
    last_reading: f64,
}

/// Runs `work` on this thread, divided as it would be for `threads`.
///
/// It runs twice, and each stretch counts with its shorter time. A run on many cores is so short
/// that one interruption of the recording, or the first touch of its memory, would decide it.
pub fn record(threads: usize, work: impl Fn()) -> Recording {
    let mut recording = record_once(threads, &work);
    keep_shorter(&mut recording.steps, &record_once(threads, &work).steps);
    recording
}

fn keep_shorter(steps: &mut [Step], others: &[Step]) {
    assert_eq!(steps.len(), others.len(), "both runs do the same");
    for pair in steps.iter_mut().zip(others) {
        match pair {
            (Step::Work(seconds), Step::Work(other)) => *seconds = seconds.min(*other),
            (Step::Loop(own), Step::Loop(other)) => {
                for (task, other) in own.tasks.iter_mut().zip(&other.tasks) {
                    keep_shorter(task, other);
                }
            }
            _ => unreachable!("both runs do the same"),
        }
    }
}

fn record_once(threads: usize, work: impl FnOnce()) -> Recording {
    let recorder = Rc::new(RefCell::new(Recorder {
        last_reading: thread_seconds(),
        ..Recorder::default()
    }));
    let listener = Rc::clone(&recorder);
    let listen = move |event| listener.borrow_mut().hear(event);
    parallel::trace(threads, Box::new(listen), work);
    let mut recorder = recorder.take();
    recorder.end_stretch();
    recorder.recording
}

fn thread_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

impl Recorder {
    fn hear(&mut self, event: TraceEvent) {
        match event {
            TraceEvent::Fork { place, workers } => {
                self.end_stretch();
                if self.open.is_empty() {
                    self.recording.places.push(place);
                }
                let tasks = vec![];
                self.open.push(Loop { workers, tasks });
            }
            TraceEvent::Task => {
                // What a worker does before its first task counts as part of that task.
                if self.open.last().is_some_and(|open| !open.tasks.is_empty()) {
                    self.end_stretch();
                }
                let innermost = self.open.last_mut().expect("a task is in a loop");
                innermost.tasks.push(vec![]);
            }
            TraceEvent::Join => {
                self.end_stretch();
                let ended = self.open.pop().expect("a loop has started");
                self.current_steps().push(Step::Loop(ended));
            }
            TraceEvent::Traffic {
                bytes,
                multiply_adds,
            } => {
                self.recording.bytes += bytes;
                self.recording.multiply_adds += multiply_adds;
            }
        }
    }

    fn end_stretch(&mut self) {
        let now = thread_seconds();
        let seconds = now - std::mem::replace(&mut self.last_reading, now);
        self.current_steps().push(Step::Work(seconds));
    }

    fn current_steps(&mut self) -> &mut Vec<Step> {
        let mut open = self.open.iter_mut().rev();
        open.find_map(|open| open.tasks.last_mut())
            .unwrap_or(&mut self.recording.steps)
    }
}
