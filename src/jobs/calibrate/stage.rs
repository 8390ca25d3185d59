//! One stage of a wave of chunks. The wave's totals change only once the stage has succeeded.

use crate::engine::{Hooks, Step, Wave};
use crate::jobs::request::Request;
use crate::jobs::state::ChunkPayload;
use crate::model::{Demand, Halt, Head, Layer, Observer, PredictionLayer, Viewpoint};
use crate::stats::{
    InputCosineObserver, Predictions, SimilarityObserver, SquaresObserver, scored_rows,
};

pub fn run_layer(
    request: &Request,
    wave: &mut Wave<ChunkPayload>,
    layer: &Layer,
    viewpoint: &dyn Viewpoint,
    step: Step,
) -> Result<(), Halt> {
    let model = request.model;
    let Wave {
        stage,
        ref sequences,
        ref mut stream,
        ref mut payload,
    } = *wave;
    let rows = sequences.rows();
    let mut squares = SquaresObserver::adding_to(model, stage, &payload.totals.squares, rows);
    let mut similarity = request
        .similarity
        .then(|| SimilarityObserver::new(model, stage));
    let mut input_cosines = request.input_cosines.then(|| {
        InputCosineObserver::new(model, stage, rows, &payload.traces, step.compute.workspace)
    });

    let mut observers: Vec<&mut dyn Observer> = vec![&mut squares];
    if let Some(similarity) = &mut similarity {
        observers.push(similarity);
    }
    if let Some(input_cosines) = &mut input_cosines {
        observers.push(input_cosines);
    }
    step.run_layer(
        layer,
        sequences,
        stream,
        Hooks {
            observers,
            viewpoint,
        },
        demand(request, stage),
    )?;

    squares.finish(&mut payload.totals.squares);
    let layer_totals = &mut payload.totals.layers[stage];
    if let Some(similarity) = similarity {
        similarity.finish(sequences, layer_totals);
    }
    if let Some(input_cosines) = input_cosines {
        payload.traces = input_cosines.finish(sequences, layer_totals);
    }
    Ok(())
}

/// For a plain imatrix, nothing reads the result of the last layer.
fn demand(request: &Request, layer: usize) -> Demand {
    let model = request.model;
    let is_last = layer + 1 == model.layers.len();
    let is_read = !model.predictions.is_empty()
        || !is_last
        || request.perplexity
        || request.similarity
        || model.has_output_entry();
    if is_read {
        Demand::Result
    } else {
        Demand::InputsOnly
    }
}

pub fn run_head(
    request: &Request,
    wave: &mut Wave<ChunkPayload>,
    head: &Head,
    viewpoint: &dyn Viewpoint,
    step: Step,
) -> Result<(), Halt> {
    let model = request.model;
    let Wave {
        stage,
        ref sequences,
        ref stream,
        ref mut payload,
    } = *wave;
    let mut squares =
        SquaresObserver::adding_to(model, stage, &payload.totals.squares, sequences.rows());
    let hooks = Hooks {
        observers: vec![&mut squares],
        viewpoint,
    };
    let losses = step.run(sequences, hooks, |pass| {
        if model.has_output_entry() {
            head.show_inputs(pass, &stream.residual)?;
        }
        if !request.perplexity {
            return Ok(vec![]);
        }
        let mut predictions =
            Predictions::in_batches(head, pass, &stream.residual, scored_rows(sequences))?;
        predictions.add_all_spans(pass)?;
        Ok(predictions.means(sequences, |index| predictions.by_row[index].loss()))
    })?;

    squares.finish(&mut payload.totals.squares);
    payload.traces.clear();
    for (&chunk, loss) in payload.members.iter().zip(&losses) {
        payload.totals.add_loss(chunk, loss);
    }
    Ok(())
}

pub fn run_prediction(
    request: &Request,
    wave: &mut Wave<ChunkPayload>,
    layer: &PredictionLayer,
    step: Step,
) -> Result<(), Halt> {
    let model = request.model;
    let Wave {
        stage,
        ref sequences,
        ref mut stream,
        ref mut payload,
    } = *wave;
    let is_last = stage + 1 == model.stage_count();
    let demand = if is_last {
        Demand::InputsOnly
    } else {
        Demand::Result
    };
    let mut squares =
        SquaresObserver::adding_to(model, stage, &payload.totals.squares, sequences.rows());
    let hooks = Hooks::observed_by(vec![&mut squares]);
    if let Some(residual) = step.run(sequences, hooks, |pass| {
        layer.run(pass, &stream.residual, demand)
    })? {
        stream.residual = residual;
    }
    squares.finish(&mut payload.totals.squares);
    Ok(())
}
