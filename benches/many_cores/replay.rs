//! Replays recorded work on cores that never slow each other down.
//!
//! As in a real run, a worker stays with its loop until all tasks are claimed, and idle cores join
//! any loop that can take another worker. The core that ends a loop goes on with what follows it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

pub enum Step {
    /// This many seconds on one core.
    Work(f64),
    Loop(Loop),
}

pub struct Loop {
    /// At most this many tasks run at once.
    pub workers: usize,
    pub tasks: Vec<Vec<Step>>,
}

#[derive(Clone, Copy)]
pub struct Machine {
    pub cores: usize,
    /// An idle core takes this long to join a loop.
    pub wake_up_seconds: f64,
}

/// A task under way.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    steps_left: &'a [Step],
    /// It belongs to this one of the started loops. The whole run belongs to none.
    in_loop: Option<usize>,
}

struct StartedLoop<'a> {
    unclaimed: &'a [Vec<Step>],
    unfinished: usize,
    vacancies: usize,
    /// This task started the loop, and waits for its end.
    parent: Cursor<'a>,
}

struct Replay<'a> {
    wake_up_seconds: f64,
    now: f64,
    idle_cores: usize,
    loops: Vec<StartedLoop<'a>>,
    /// These loops may want more workers, and get them in turn.
    hiring: VecDeque<usize>,
    /// Each busy core has the bits of the time at which it goes on, and an index into `cursors`.
    /// Positive numbers have the order of their bits.
    busy: BinaryHeap<Reverse<(u64, usize)>>,
    cursors: Vec<Cursor<'a>>,
}

impl Step {
    pub fn cpu_seconds(&self) -> f64 {
        match self {
            Self::Work(seconds) => *seconds,
            Self::Loop(each) => each.tasks.iter().flatten().map(Self::cpu_seconds).sum(),
        }
    }
}

impl Machine {
    pub fn seconds_for(self, steps: &[Step]) -> f64 {
        let mut replay = Replay {
            wake_up_seconds: self.wake_up_seconds,
            now: 0.0,
            idle_cores: self.cores - 1,
            loops: vec![],
            hiring: VecDeque::new(),
            busy: BinaryHeap::new(),
            cursors: vec![],
        };
        let whole = Cursor {
            steps_left: steps,
            in_loop: None,
        };
        replay.go_on_after(0.0, whole);
        while let Some(Reverse((time, cursor))) = replay.busy.pop() {
            replay.now = f64::from_bits(time);
            replay.advance(replay.cursors[cursor]);
            replay.hire();
        }
        replay.now
    }
}

impl<'a> Replay<'a> {
    fn go_on_after(&mut self, seconds: f64, cursor: Cursor<'a>) {
        let time = (self.now + seconds).to_bits();
        self.busy.push(Reverse((time, self.cursors.len())));
        self.cursors.push(cursor);
    }

    /// Takes one core through its next step.
    fn advance(&mut self, mut cursor: Cursor<'a>) {
        match cursor.steps_left.split_off_first() {
            Some(Step::Work(seconds)) => self.go_on_after(*seconds, cursor),
            Some(Step::Loop(Loop { workers, tasks })) => {
                let index = self.loops.len();
                self.loops.push(StartedLoop {
                    unclaimed: tasks,
                    unfinished: tasks.len(),
                    vacancies: workers.saturating_sub(1),
                    parent: cursor,
                });
                self.hiring.push_back(index);
                self.look_for_work(index);
            }
            None => {
                if let Some(index) = cursor.in_loop {
                    self.loops[index].unfinished -= 1;
                    self.look_for_work(index);
                }
            }
        }
    }

    fn look_for_work(&mut self, index: usize) {
        if let Some(task) = self.claim(index) {
            self.go_on_after(0.0, task);
        } else if self.loops[index].unfinished == 0 {
            self.go_on_after(0.0, self.loops[index].parent);
        } else {
            self.idle_cores += 1;
        }
    }

    fn claim(&mut self, index: usize) -> Option<Cursor<'a>> {
        Some(Cursor {
            steps_left: self.loops[index].unclaimed.split_off_first()?,
            in_loop: Some(index),
        })
    }

    fn hire(&mut self) {
        while self.idle_cores > 0
            && let Some(index) = self.hiring.pop_front()
        {
            if self.loops[index].vacancies > 0
                && let Some(task) = self.claim(index)
            {
                self.loops[index].vacancies -= 1;
                self.idle_cores -= 1;
                self.go_on_after(self.wake_up_seconds, task);
                self.hiring.push_back(index);
            }
        }
    }
}
