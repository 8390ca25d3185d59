//! Finds the balances for 8-bit products, from one chunk and a sample of the weights' rows.
//!
//! The chunk is the first of the whole job, so waves, shards and stops do not change the balances. Every row is
//! scaled to a mean square of 1, since each gets a step of its own when it is rounded.

use std::collections::HashMap;
use std::sync::Arc;

use crate::engine::{Hooks, Job, Step, Wave};
use crate::gguf::Tensor;
use crate::kernels::{Balance, Matrix, math, parallel, vectorized};
use crate::model::{
    Demand, Halt, Head, Input, Model, Observer, Pass, Sequences, Site, Slot, Stage, Viewpoint,
    Weight,
};
use crate::quant::{Decoder, StoredRows};
use crate::stats::{Predictions, scored_rows};

/// The most tokens of the sample.
const SAMPLE_TOKENS: usize = 256;
/// Rows of weights that are read for each balance and tensor.
const WEIGHT_ROWS: usize = 64;
/// Rows of ones that stand in for what a sample has not seen. They matter for an expert with few tokens.
const PRIOR_ROWS: f32 = 1.0;

/// The balance of each tensor's input, by the tensor's position in the file.
#[derive(Default)]
pub struct Balances(HashMap<usize, Arc<Balance>>);

impl Viewpoint for Balances {
    fn balance(&self, weight: &Weight) -> Option<Arc<Balance>> {
        self.0.get(&weight.tensor).cloned()
    }
}

impl Balances {
    pub fn bytes(model: &Model) -> usize {
        let values = model
            .slots
            .iter()
            .map(|slot| balances_in(slot) * slot.width);
        (values.sum::<usize>() + model.head.weight.width) * size_of::<f32>()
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
}

/// The hidden units of two experts have nothing in common, so each has a balance of its own.
fn balances_in(slot: &Slot) -> usize {
    if slot.site == Site::ExpertHidden {
        slot.matrices
    } else {
        1
    }
}

/// Takes the sample through the model in 16 bits.
pub struct BalancingJob<'a> {
    model: &'a Model,
    /// `None` once its wave has begun.
    sample: Option<&'a [u32]>,
    pub balances: Balances,
    wants_perplexity: bool,
    /// The sample's perplexity, which tells early whether the model is sound.
    pub perplexity: Option<f64>,
}

impl<'a> BalancingJob<'a> {
    pub fn new(model: &'a Model, first_chunk: &'a [u32], wants_perplexity: bool) -> Self {
        Self {
            model,
            sample: Some(&first_chunk[..first_chunk.len().min(SAMPLE_TOKENS)]),
            balances: Balances::default(),
            wants_perplexity,
            perplexity: None,
        }
    }

    /// Tokens that are yet to go through the model.
    pub fn work(&self) -> f64 {
        self.sample.map_or(0, <[u32]>::len) as f64
    }
}

impl<'a> Job<'a> for BalancingJob<'a> {
    type Payload = ();

    fn model(&self) -> &'a Model {
        self.model
    }

    fn stage_count(&self) -> usize {
        self.model.head_stage() + 1
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<()>>, Halt> {
        let Some(sample) = self.sample.take() else {
            return Ok(None);
        };
        let sequences = Sequences::new([sample]);
        Ok(Some(Wave {
            stage: 0,
            stream: step.embed(&sequences, Hooks::none())?,
            sequences,
            payload: (),
        }))
    }

    fn stage_work(&self, wave: &Wave<()>) -> f64 {
        wave.stream.rows() as f64 * self.model.shares_of_work()[wave.stage]
    }

    fn run_stage(&mut self, wave: &mut Wave<()>, stage: Stage<'a>, step: Step) -> Result<(), Halt> {
        let Wave {
            sequences, stream, ..
        } = wave;
        let model = self.model;
        let slots = match stage {
            // The output matrix has a slot only if it gets an entry.
            Stage::Head(head) => &[Slot {
                tensors: vec![head.weight.tensor],
                stage: wave.stage,
                site: head.weight.site.expect("the output matrix has an input"),
                width: head.weight.width,
                matrices: 1,
            }],
            _ => &model.slots[model.slots_of(wave.stage)],
        };
        let slots = slots.iter().filter(|slot| Balance::suits(slot.width));
        let mut inputs = InputSquares(slots.map(|slot| (slot, MeanSquares::new(slot))).collect());
        let hooks = Hooks::observed_by(vec![&mut inputs]);
        match stage {
            Stage::Layer(layer) => {
                step.run_layer(layer, sequences, stream, hooks, Demand::Result)?
            }
            Stage::Head(head) => step.run(sequences, hooks, |pass| {
                head.show_inputs(pass, &stream.residual)?;
                if self.wants_perplexity {
                    self.perplexity = perplexity(head, pass, &stream.residual);
                }
                Ok(())
            })?,
            Stage::Prediction(_) => {}
        }
        for (slot, squares) in inputs.0 {
            let weights = weight_squares(model, slot);
            let balance = Arc::new(Balance::new(slot.width, &squares.finish(), &weights));
            for &tensor in &slot.tensors {
                self.balances.0.insert(tensor, Arc::clone(&balance));
            }
        }
        model.check_unchanged()
    }

    fn finish_wave(&mut self, _: Wave<()>) {}

    /// The layers that a bad sample did not reach stay in 16 bits. The calibration meets the same fault, and names it.
    fn recover(&mut self, wave: &mut Option<Wave<()>>, halt: Halt) -> Result<f64, Halt> {
        *wave = None;
        match halt {
            Halt::NotFinite { .. } => Ok(0.0),
            _ => Err(halt),
        }
    }
}

/// A fault here must not change the balances, so it is left for the calibration to meet.
fn perplexity(head: &Head, pass: &Pass, residual: &Matrix) -> Option<f64> {
    let rows = scored_rows(pass.sequences);
    let mut predictions = Predictions::in_batches(head, pass, residual, rows).ok()?;
    predictions.add_all_spans(pass).ok()?;
    let losses = predictions.means(pass.sequences, |index| predictions.by_row[index].loss());
    Some(losses[0].estimate()?.mean.exp())
}

/// The mean square of each column, for each balance of a slot.
struct MeanSquares {
    width: usize,
    sums: Vec<f32>, // (balances, width)
    /// The rows in each sum.
    counts: Vec<f32>,
}

impl MeanSquares {
    fn new(slot: &Slot) -> Self {
        Self {
            width: slot.width,
            sums: vec![PRIOR_ROWS; balances_in(slot) * slot.width],
            counts: vec![PRIOR_ROWS; balances_in(slot)],
        }
    }

    /// Adds a row that counts as `rows` of them.
    fn add(&mut self, matrix: usize, values: &[f32], rows: f32) {
        let index = matrix % self.counts.len();
        vectorized(
            #[inline(always)]
            || {
                let factor = rows * self.width as f32 / math::sum_of_squares(values);
                if factor.is_normal() {
                    self.counts[index] += rows;
                    for (sum, value) in self.sums[index * self.width..].iter_mut().zip(values) {
                        *sum += value * value * factor;
                    }
                }
            },
        );
    }

    fn finish(mut self) -> Vec<f32> {
        for (sums, count) in self.sums.chunks_mut(self.width).zip(self.counts) {
            math::scale(sums, 1.0 / count);
        }
        self.sums
    }
}

struct InputSquares<'a>(Vec<(&'a Slot, MeanSquares)>);

impl Observer for InputSquares<'_> {
    fn input(&mut self, input: &Input) {
        let Some((_, squares)) = self.0.iter_mut().find(|(slot, _)| slot.site == input.site) else {
            return;
        };
        for run in input.runs() {
            // A first token is unlike all others.
            for row in run.rows.filter(|&row| input.origins[row] > 0) {
                squares.add(run.matrix, input.values().row(row), 1.0);
            }
        }
    }
}

/// Reads rows at even distances from each of the slot's tensors, which count by their sizes.
fn weight_squares(model: &Model, slot: &Slot) -> Vec<f32> {
    let tensors = slot
        .tensors
        .iter()
        .map(|&index| &model.gguf.tensors()[index]);
    let tensors: Vec<&Tensor> = tensors
        .filter(|tensor| tensor.shape[0] == slot.width)
        .collect();
    let balances = balances_in(slot);
    let of_balance = |balance: usize| {
        let mut squares = MeanSquares {
            width: slot.width,
            sums: vec![PRIOR_ROWS; slot.width],
            counts: vec![PRIOR_ROWS],
        };
        let mut values = vec![0.0; slot.width];
        for tensor in &tensors {
            let decoder = Decoder::new(tensor.ty).expect("the model is bound");
            let stored = StoredRows::new(decoder, tensor.data.bytes(), slot.width);
            let rows = tensor.rows() / balances;
            let count = rows.min(WEIGHT_ROWS);
            for row in (0..count).map(|index| balance * rows + index * rows / count) {
                vectorized(
                    #[inline(always)]
                    || stored.decode(row..row + 1, 0..slot.width, &mut values),
                );
                model
                    .pager
                    .touched(&tensor.data, stored.byte_range(row..row + 1));
                squares.add(0, &values, rows as f32 / count as f32);
            }
        }
        squares.finish()
    };
    parallel::map(0..balances, of_balance).concat()
}
