//! Reads the next weights into the page cache while the current ones compute.

use std::ops::Range;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use crate::gguf::{LARGE_PAGE, Span, Tensor, layer_of};
use crate::model::{Model, Watcher};

/// How much is requested between two looks at the position.
const REQUEST_BYTES: usize = 4 * LARGE_PAGE;

/// How far ahead to read, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Distances {
    /// From the end of the weights in use.
    pub lead: usize,
    /// From their start.
    pub most: usize,
}

pub struct ReadAhead {
    /// For each layer and the head, where its weights start in the order of use, and where its experts do.
    marks: Vec<(usize, usize)>,
    total: usize,
    in_use: Sender<Range<usize>>,
}

/// Keeps the reader up with one layer's experts.
pub struct LayerReader<'a> {
    read_ahead: &'a ReadAhead,
    layer: usize,
}

impl ReadAhead {
    /// Reads one trip's weights from `first_layer` on, until dropped.
    pub fn start(model: &Model, first_layer: usize, distances: Distances) -> Self {
        let mut by_layer: Vec<Vec<&Tensor>> = vec![vec![]; model.blocks.len() + 1];
        let tensors = model.gguf.tensors();
        for tensor in model
            .slots
            .iter()
            .flat_map(|slot| &slot.tensors)
            .map(|&index| &tensors[index])
        {
            layer_of(&tensor.name)
                .into_iter()
                .for_each(|layer| by_layer[layer].push(tensor));
        }
        by_layer[model.blocks.len()].push(&tensors[model.head.weight.tensor]);

        let (mut spans, mut marks, mut total) = (Vec::<Span>::new(), vec![], 0);
        for (layer, tensors) in by_layer.into_iter().enumerate() {
            let tensors = tensors.into_iter().filter(|_| layer >= first_layer);
            let (experts, dense): (Vec<_>, Vec<_>) =
                tensors.partition(|tensor| tensor.name.contains("_exps"));
            let bytes = |tensors: &[&Tensor]| {
                tensors
                    .iter()
                    .map(|tensor| tensor.data.bytes().len())
                    .sum::<usize>()
            };
            marks.push((total, total + bytes(&dense)));
            total += bytes(&dense) + bytes(&experts);
            spans.extend(dense.iter().map(|tensor| tensor.data.clone()));
            let count = experts
                .first()
                .and_then(|tensor| tensor.shape.get(2))
                .copied()
                .unwrap_or(1);
            for (expert, tensor) in
                (0..count).flat_map(|expert| experts.iter().map(move |tensor| (expert, tensor)))
            {
                let len = tensor.data.bytes().len() / count;
                spans.push(tensor.data.slice(expert * len..(expert + 1) * len));
            }
        }

        model
            .gguf
            .mappings()
            .for_each(|mapping| mapping.prefer_large_pages());
        let (in_use, reached) = channel::<Range<usize>>();
        let Distances { lead, most } = distances;
        let read = move || {
            let (mut position, mut requested) = (0..0, 0);
            for span in spans {
                for start in (0..span.bytes().len()).step_by(REQUEST_BYTES) {
                    position = reached.try_iter().last().unwrap_or(position);
                    while requested > position.end.saturating_add(lead).min(position.start + most) {
                        position = reached.recv().ok()?;
                    }
                    let end = span.bytes().len().min(start + REQUEST_BYTES);
                    requested += end - start;
                    if requested > position.start {
                        span.slice(start..end).prefetch();
                    }
                }
            }
            Some(())
        };
        // Without the thread, weights are read when they are touched.
        let _ = thread::Builder::new().name("read-ahead".into()).spawn(read);
        Self {
            marks,
            total,
            in_use,
        }
    }

    /// The head counts as one more layer.
    pub fn reach_layer(&self, layer: usize) -> LayerReader<'_> {
        self.reach(self.marks[layer].0..self.marks[layer].1);
        LayerReader {
            read_ahead: self,
            layer,
        }
    }

    fn reach(&self, weights: Range<usize>) {
        // The reader may have finished.
        let _ = self.in_use.send(weights);
    }
}

impl Watcher for LayerReader<'_> {
    fn start_experts(&mut self, shares: Range<f64>) {
        let marks = &self.read_ahead.marks;
        let (start, end) = (marks[self.layer].1, marks[self.layer + 1].0);
        let position = |share: f64| start + (share * (end - start) as f64) as usize;
        self.read_ahead
            .reach(position(shares.start)..position(shares.end));
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.reach(self.total..self.total);
    }
}
