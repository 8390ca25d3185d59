//! The balances for 8-bit products, which are learned from one chunk and a few of the weights' rows.
//!
//! That chunk is the *sample*. It is the first of the whole job, so waves, shards and stops change no balance. A run
//! that begins with it learns each balance as its first wave gets there. Any other run first takes the sample through
//! the model alone, and finds the same, since no row's result depends on the other chunks.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;

use half::bf16;

use crate::engine::{Hooks, Job, Needs, Step, Wave};
use crate::jobs::{Shard, State};
use crate::kernels::{Scratch, balance, math, parallel, vectorized};
use crate::model::{Demand, Halt, Model, Sequences, Site, Slot, Stage, Viewpoint, Weight};

/// A first chunk with fewer tokens is passed over, if there is one with more.
const LEAST_SAMPLE_TOKENS: usize = 64;
/// Rows of weights that are read for each balance and tensor.
const WEIGHT_ROWS: usize = 64;
/// The parts in which a mean is summed. Its bits depend on that, so it is the same for any threads.
const TASKS: usize = 8;
/// Rows of ones that stand in for what a sample has not seen. They matter for an expert with few tokens.
const PRIOR_ROWS: f32 = 1.0;

pub struct Balances<'a> {
    model: &'a Model,
    inputs: Vec<InputBalances>,
    /// The position in `inputs` for each tensor's position in the file.
    input_of: HashMap<usize, usize>,
    /// The rows of the current wave that are learned from.
    sample: Range<usize>,
    /// Whether the sample is the run's own first good chunk.
    starts_with_sample: bool,
}

struct InputBalances {
    slot: Slot,
    /// One balance, or one for each expert. Any factors cancel in the product, so they can be stored in few bits.
    factors: Vec<OnceLock<Box<[bf16]>>>,
}

impl<'a> Balances<'a> {
    /// For a run that begins with the sample.
    pub fn new(model: &'a Model) -> Self {
        let mut inputs = vec![];
        let mut input_of = HashMap::new();
        for slot in slots(model) {
            input_of.extend(slot.tensors.iter().map(|&tensor| (tensor, inputs.len())));
            let factors = vec![OnceLock::new(); balances_in(&slot)];
            inputs.push(InputBalances { slot, factors });
        }
        Self {
            model,
            inputs,
            input_of,
            sample: 0..0,
            starts_with_sample: true,
        }
    }

    /// Changes the needs of a calibration to those in 8 bits.
    pub fn add_needs(model: &Model, needs: &mut Needs) {
        let factors = slots(model).map(|slot| balances_in(&slot) * slot.width);
        needs.fixed_bytes += factors.sum::<usize>() * size_of::<bf16>();
        needs.speedup = 2;
    }

    /// Whether nine tenths of the weights are stored in 8.5 bits or fewer, so that 8-bit products lose little more.
    pub fn suit(model: &Model) -> bool {
        let (mut coarse, mut all) = (0, 0);
        for &index in model.slots.iter().flat_map(|slot| &slot.tensors) {
            let tensor = &model.gguf.tensors()[index];
            let weights: usize = tensor.shape.iter().product();
            all += weights;
            if 16 * tensor.data.bytes().len() <= 17 * weights {
                coarse += weights;
            }
        }
        10 * coarse >= 9 * all
    }

    /// Whether a run that goes on from `state` must first do a [`BalancingJob`].
    pub fn need_own_pass(shard: &Shard, state: &State) -> bool {
        let has_begun = state.findings.totals.has_chunks() || state.chunk_wave.is_some();
        has_begun || !starts_with_sample(shard)
    }

    /// `has_chunks` tells whether an earlier wave has been finished.
    pub(super) fn begin_wave(&mut self, sequences: &Sequences, has_chunks: bool) {
        self.sample = 0..0;
        if self.starts_with_sample && !has_chunks {
            self.learn_from(sequences);
        }
    }

    /// Forgets all, and takes the rows of the first sequence that the head scores, since it may see no others.
    fn learn_from(&mut self, sequences: &Sequences) {
        for input in &mut self.inputs {
            input.factors.fill(OnceLock::new());
        }
        let len = sequences.ranges[0].len();
        self.sample = len / 2..len - 1;
    }
}

impl Viewpoint for Balances<'_> {
    fn sample(&self) -> Range<usize> {
        self.sample.clone()
    }

    fn balance(&self, weight: &Weight, matrix: usize, sample: &[&[f32]]) -> Option<Vec<f32>> {
        let InputBalances { slot, factors } = &self.inputs[*self.input_of.get(&weight.tensor)?];
        let learn = || {
            let inputs = mean_squares(slot.width, sample.len(), |row, values| {
                values.copy_from_slice(sample[row]);
                1.0
            });
            let weights = weight_squares(self.model, slot, matrix);
            let factors = balance::factors(&inputs, &weights);
            factors.into_iter().map(bf16::from_f32).collect()
        };
        let factors = factors[matrix].get_or_init(learn);
        Some(factors.iter().map(|factor| factor.to_f32()).collect())
    }
}

/// Lists the inputs that can be balanced. The output matrix is one of them even if it gets no entry.
fn slots(model: &Model) -> impl Iterator<Item = Slot> {
    let head = &model.head.weight;
    let of_head = Slot {
        tensors: vec![head.tensor],
        stage: model.head_stage(),
        site: Site::Global,
        width: head.width,
        matrices: 1,
    };
    let of_layers = model.slots[..model.slots_of(of_head.stage).start].iter();
    let all = of_layers.cloned().chain([of_head]);
    all.filter(|slot| balance::suits(slot.width))
}

fn balances_in(slot: &Slot) -> usize {
    match slot.site {
        Site::ExpertHidden => slot.matrices,
        _ => 1,
    }
}

fn first_long_chunk(shard: &Shard) -> usize {
    let mut chunks = shard.corpus.chunks.iter();
    chunks
        .position(|chunk| chunk.len() >= LEAST_SAMPLE_TOKENS)
        .unwrap_or(0)
}

fn starts_with_sample(shard: &Shard) -> bool {
    shard.number == 1 && first_long_chunk(shard) == 0
}

/// Takes the sample through the model alone.
pub struct BalancingJob<'a> {
    pub balances: Balances<'a>,
    /// The sample last, and before it the chunks that take its place if it gives NaN or infinity.
    candidates: Vec<&'a [u32]>,
}

impl<'a> BalancingJob<'a> {
    pub fn new(model: &'a Model, shard: &'a Shard, state: &State) -> Self {
        let chunks = &shard.corpus.chunks;
        let own = shard.share();
        let skipped = &state.findings.totals.skipped;
        let is_good =
            |chunk: &usize| !own.contains(chunk) || !skipped.contains(&(chunk - own.start));
        let candidates = (first_long_chunk(shard)..chunks.len()).filter(is_good);
        Self {
            balances: Balances {
                starts_with_sample: starts_with_sample(shard),
                ..Balances::new(model)
            },
            candidates: candidates.rev().map(|chunk| &chunks[chunk][..]).collect(),
        }
    }

    /// Tokens that are yet to go through the model.
    pub fn work(&self) -> f64 {
        self.candidates.last().map_or(0, |chunk| chunk.len()) as f64
    }
}

impl<'a> Job<'a> for BalancingJob<'a> {
    type Payload = ();

    fn model(&self) -> &'a Model {
        self.balances.model
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<()>>, Halt> {
        let Some(sample) = self.candidates.pop() else {
            self.balances.sample = 0..0;
            return Ok(None);
        };
        let sequences = Sequences::new([sample]);
        self.balances.learn_from(&sequences);
        Wave::new(step, sequences, ()).map(Some)
    }

    fn run_stage(&mut self, wave: &mut Wave<()>, stage: Stage<'a>, step: Step) -> Result<(), Halt> {
        let Wave {
            sequences, stream, ..
        } = wave;
        let hooks = Hooks {
            observers: vec![],
            viewpoint: &self.balances,
        };
        match stage {
            Stage::Layer(layer) => step.run_layer(layer, sequences, stream, hooks, Demand::Result),
            Stage::Head(head) => step.run(sequences, hooks, |pass| {
                head.show_inputs(pass, &stream.residual)
            }),
            Stage::Prediction(_) => Ok(()),
        }
    }

    fn finish_wave(&mut self, _: Wave<()>) {
        self.candidates.clear();
    }

    /// The run that meets the same fault in its own chunks will name it.
    fn recover(&mut self, wave: &mut Option<Wave<()>>, halt: Halt) -> Result<f64, Halt> {
        let Halt::NotFinite { in_weights, .. } = halt else {
            return Err(halt);
        };
        if in_weights {
            self.candidates.clear();
        }
        *wave = None;
        Ok(self.work())
    }
}

/// Gives each column's mean square over `count` rows. `write_row` makes one, and says for how many it counts. Each
/// is first scaled to a mean square of 1, since it gets a step of its own when it is rounded.
fn mean_squares(
    width: usize,
    count: usize,
    write_row: impl Fn(usize, &mut [f32]) -> f32 + Sync,
) -> Vec<f32> {
    let task_rows = count.div_ceil(TASKS).max(1);
    let parts = parallel::map((0..count).step_by(task_rows), |first| {
        let (mut sums, mut total) = (vec![0.0; width], 0.0);
        let mut values = Scratch::new(width);
        for row in first..count.min(first + task_rows) {
            let rows = write_row(row, &mut values);
            vectorized(
                #[inline(always)]
                || {
                    let factor = rows * width as f32 / math::sum_of_squares(&values);
                    if factor.is_normal() {
                        total += rows;
                        for (sum, value) in sums.iter_mut().zip(&*values) {
                            *sum += value * value * factor;
                        }
                    }
                },
            );
        }
        (sums, total)
    });
    let (mut sums, mut total) = (vec![PRIOR_ROWS; width], PRIOR_ROWS);
    for (part, rows) in parts {
        math::add_scaled(&mut sums, &part, 1.0);
        total += rows;
    }
    math::scale(&mut sums, 1.0 / total);
    sums
}

/// Reads rows at even distances from each of the slot's tensors, which count by their sizes.
fn weight_squares(model: &Model, slot: &Slot, balance: usize) -> Vec<f32> {
    let tensors = slot
        .tensors
        .iter()
        .map(|&index| &model.gguf.tensors()[index]);
    let tensors: Vec<_> = tensors
        .filter(|tensor| tensor.shape[0] == slot.width)
        .collect();
    mean_squares(slot.width, tensors.len() * WEIGHT_ROWS, |index, values| {
        let tensor = tensors[index / WEIGHT_ROWS];
        let rows = tensor.rows() / balances_in(slot);
        model.read_row(
            tensor,
            balance * rows + index % WEIGHT_ROWS * rows / WEIGHT_ROWS,
            values,
        );
        rows as f32 / WEIGHT_ROWS as f32
    })
}
