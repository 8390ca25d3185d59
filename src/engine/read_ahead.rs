//! Reads the next weights into the page cache while the current ones compute.
//!
//! The weights of one wave are laid end to end in the order of their use, and a position is a number of
//! bytes along that line.

use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::gguf::{LARGE_PAGE, Span, Tensor};
use crate::model::{Model, Site};

/// Bytes that a reader takes at once.
const REQUEST_BYTES: usize = 4 * LARGE_PAGE;

/// How far ahead to read, and how fast.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// Bytes read beyond the end of the weights in use.
    pub lead: usize,
    /// The most bytes read beyond the start of the weights in use.
    pub most: usize,
    /// Reading threads. Each waits for one large page at a time, and a fast disk needs several in flight.
    pub readers: usize,
}

pub struct ReadAhead {
    stages: Vec<StageBytes>,
    total: usize,
    in_use: Sender<Range<usize>>,
}

/// The positions of one stage's weights.
struct StageBytes {
    dense: Range<usize>,
    experts: Range<usize>,
}

impl ReadAhead {
    /// Reads one wave's weights from `first_stage` on, until it is dropped.
    pub fn start(model: &Model, first_stage: usize, pace: Pace) -> Self {
        let mut spans: Vec<Span> = vec![];
        let mut total = 0;
        let mut append = |more: Vec<Span>| {
            let start = total;
            total += more.iter().map(|span| span.bytes().len()).sum::<usize>();
            spans.extend(more);
            start..total
        };
        let mut stages = vec![];
        for stage in 0..model.stage_count() {
            let (dense, experts) = if stage < first_stage {
                Default::default()
            } else {
                spans_of(model, stage)
            };
            stages.push(StageBytes {
                dense: append(dense),
                experts: append(experts),
            });
        }

        let recorded = model.slots.iter().flat_map(|slot| &slot.tensors);
        for &index in recorded.chain([&model.head.weight.tensor]) {
            model.gguf.tensors()[index].data.expect_whole_reads();
        }
        let (in_use, reached) = channel();
        let requests = Arc::new(Mutex::new(requests(spans, reached, pace)));
        for _ in 0..pace.readers {
            let requests = Arc::clone(&requests);
            let read = move || {
                let next = || requests.lock().ok()?.next();
                std::iter::from_fn(next).for_each(|span| span.prefetch());
            };
            // Without the threads, weights are read when they are touched.
            let _ = thread::Builder::new().name("read-ahead".into()).spawn(read);
        }
        Self {
            stages,
            total,
            in_use,
        }
    }

    pub fn reach_stage(&self, stage: usize) {
        self.reach(self.stages[stage].dense.clone());
    }

    /// `shares` say which of the stage's experts run next, on a scale from 0 to 1.
    pub fn reach_experts(&self, stage: usize, shares: Range<f64>) {
        let experts = &self.stages[stage].experts;
        let position = |share: f64| experts.start + (share * experts.len() as f64) as usize;
        self.reach(position(shares.start)..position(shares.end));
    }

    fn reach(&self, weights: Range<usize>) {
        // The readers may have finished.
        let _ = self.in_use.send(weights);
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.reach(self.total..self.total);
    }
}

/// Lists a stage's dense weights, and then the matrices of each of its experts in turn.
fn spans_of(model: &Model, stage: usize) -> (Vec<Span>, Vec<Span>) {
    let tensors = model.gguf.tensors();
    if stage == model.head_stage() {
        return (vec![tensors[model.head.weight.tensor].data.clone()], vec![]);
    }
    let mut dense = vec![];
    let mut stacks: Vec<&Tensor> = vec![];
    let mut expert_count = 0;
    for slot in &model.slots[model.slots_of(stage)] {
        let members = slot.tensors.iter().map(|&index| &tensors[index]);
        if matches!(slot.site, Site::Experts | Site::ExpertHidden) {
            stacks.extend(members);
            expert_count = slot.matrices;
        } else {
            dense.extend(members.map(|tensor| tensor.data.clone()));
        }
    }
    let mut experts = vec![];
    for expert in 0..expert_count {
        for stack in &stacks {
            let len = stack.data.bytes().len() / expert_count;
            experts.push(stack.data.slice(expert * len..(expert + 1) * len));
        }
    }
    (dense, experts)
}

/// Yields the spans in pieces, and waits whenever it is too far ahead of the weights in use.
fn requests(
    spans: Vec<Span>,
    reached: Receiver<Range<usize>>,
    pace: Pace,
) -> impl Iterator<Item = Span> {
    let mut pieces = spans.into_iter().flat_map(|span| {
        let len = span.bytes().len();
        let starts = (0..len).step_by(REQUEST_BYTES);
        starts.map(move |start| span.slice(start..len.min(start + REQUEST_BYTES)))
    });
    let mut in_use = 0..0_usize;
    let mut requested = 0;
    std::iter::from_fn(move || {
        loop {
            in_use = reached.try_iter().last().unwrap_or(in_use.clone());
            while requested
                > in_use
                    .end
                    .saturating_add(pace.lead)
                    .min(in_use.start + pace.most)
            {
                in_use = reached.recv().ok()?;
            }
            let piece = pieces.next()?;
            requested += piece.bytes().len();
            // Weights that have had their turn are not worth reading.
            if requested > in_use.start {
                return Some(piece);
            }
        }
    })
}
