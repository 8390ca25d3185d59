//! Compares quantized models with their base, wave by wave, so that no logits are stored.

use std::iter::once;

use super::read_ahead::ReadAhead;
use super::scoring::{Scored, scored_rows};
use super::{Needs, Plan};
use crate::kernels::Matrix;
use crate::model::{Engine, Halt, Model, Pass, Sequences, Watcher};
use crate::stats::RunningMean;

/// Each with one sample per scored token.
#[derive(Clone, Debug, Default)]
pub struct Evaluation {
    pub loss: RunningMean,
    pub divergence: RunningMean,
    /// Whether the likeliest token is the base's.
    pub agreement: RunningMean,
}

impl Needs {
    /// The base comes first. All models' last inputs are kept until the head has run.
    pub fn of_evaluation(models: &[Model], tokens: usize) -> Self {
        let mut needs = Self::of_model(&models[0], tokens);
        for model in &models[1..] {
            let other = Self::of_model(model, tokens);
            needs.cost = needs.cost.then(other.cost);
            needs.model_bytes += other.model_bytes;
            needs.weights += other.weights;
            needs.layers += other.layers;
        }
        needs.cost.wave_bytes += models
            .iter()
            .map(|model| model.head.cost().batch_bytes)
            .sum::<usize>();
        needs
    }
}

/// One result per model, the base first. A halt comes with the index of its model. `advance` gets tokens done.
pub fn evaluate(
    models: &[Model],
    chunks: &[Vec<u32>],
    plan: &Plan,
    engine: Engine,
    advance: &dyn Fn(f64),
) -> Result<Vec<Evaluation>, (usize, Halt)> {
    let mut results = vec![Evaluation::default(); models.len()];
    for wave in plan.waves(chunks, 0) {
        let sequences = Sequences::new(&chunks[wave.clone()]);
        let rows = scored_rows(&sequences);
        if rows.is_empty() {
            continue;
        }
        let in_model = |index: usize| {
            move |halt: Halt| (index, halt.renumbered(|sequence| wave.start + sequence))
        };
        let mut scored = vec![];
        for (index, model) in models.iter().enumerate() {
            let mut pass = Pass::new(engine, &sequences, &model.pager);
            let residual = run_layers(model, &mut pass, plan, advance).map_err(in_model(index))?;
            let batch_rows = if index == 0 {
                usize::MAX
            } else {
                engine.batch_rows
            };
            scored.push((
                Scored::new(&model.head, &pass, &residual, rows.clone(), batch_rows),
                pass,
            ));
        }
        let ((base, base_pass), others) = scored.split_first_mut().expect("there is a base");
        for tile in models[0].head.tiles() {
            let base = base.base_tile(base_pass, &tile).map_err(in_model(0))?;
            for (index, (other, pass)) in (1..).zip(others.iter_mut()) {
                other
                    .add_tile(pass, &tile, Some(&base))
                    .map_err(in_model(index))?;
            }
        }
        let base = &*base;
        for (index, scored) in once(base)
            .chain(others.iter().map(|(other, _)| other))
            .enumerate()
        {
            Halt::if_changed(&models[index]).map_err(in_model(index))?;
            scored.check(&sequences).map_err(in_model(index))?;
            let result = &mut results[index];
            for (own, base) in scored.predictions.iter().zip(&base.predictions) {
                result.loss.add(own.loss(), 1.0);
                result.divergence.add(own.divergence(base), 1.0);
                result
                    .agreement
                    .add(f64::from(own.top_token == base.top_token), 1.0);
            }
            advance(
                sequences.rows() as f64 * models[index].share_of_work(models[index].blocks.len()),
            );
        }
    }
    Ok(results)
}

fn run_layers(
    model: &Model,
    pass: &mut Pass,
    plan: &Plan,
    advance: &dyn Fn(f64),
) -> Result<Matrix, Halt> {
    let read_ahead = (!plan.is_cached).then(|| ReadAhead::start(model, 0, plan.read_ahead));
    let mut stream = model.embed(pass);
    for (layer, block) in model.blocks.iter().enumerate() {
        let mut reader = read_ahead
            .as_ref()
            .map(|read_ahead| read_ahead.reach_layer(layer));
        let watcher = reader.as_mut().map(|reader| reader as &mut dyn Watcher);
        let mut pass = Pass {
            watcher,
            ..Pass::new(pass.engine, pass.sequences, &model.pager)
        };
        let outcome = block.run(&mut pass, &mut stream, true);
        Halt::if_changed(model)?;
        if let Some(after) = outcome? {
            stream.residual = after.end;
        }
        advance(pass.sequences.rows() as f64 * model.share_of_work(layer));
    }
    Ok(stream.residual)
}
