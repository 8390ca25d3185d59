//! One layer: a list of sublayers, each of which adds to the residual stream.

use anyhow::Result;

use super::blend::saved::SavedBlend;
use super::connection::Connection;
use super::embedding::Embedding;
use super::norm::Norm;
use super::sublayer::Sublayer;
use crate::kernels::{Matrix, math};
use crate::model::binder::Binder;
use crate::model::footprint::Footprint;
use crate::model::pass::halt::Halt;
use crate::model::pass::observer::ResidualState;
use crate::model::pass::{Demand, Pass};
use crate::model::spec::LayerSpec;
use crate::model::stream::Stream;

pub struct Layer {
    sublayers: Vec<Sublayer>,
    output_scale: Option<f32>,
    output_blend: Option<SavedBlend>,
}

impl Layer {
    pub(in crate::model) fn bind(
        binder: &mut Binder,
        spec: &LayerSpec,
        embedding: &Embedding,
    ) -> Result<Self> {
        let mut sublayers = vec![];
        for sublayer in &spec.sublayers {
            sublayers.push(Sublayer::bind(binder, sublayer, embedding)?);
        }
        let mut output_scale = None;
        if let Some(tensor) = spec.output_scale {
            output_scale = Some(binder.vector(tensor, 1)?[0]);
        }
        let mut output_blend = None;
        if let Some(blend) = spec.output_blend {
            output_blend = Some(binder.globally(|binder| SavedBlend::bind(binder, blend))?);
        }
        Ok(Self {
            sublayers,
            output_scale,
            output_blend,
        })
    }

    /// Counts the mixers at the start of the layer. They are its first half, and the rest is its second.
    pub fn leading_mixers(&self) -> usize {
        self.sublayers
            .iter()
            .take_while(|sublayer| sublayer.is_mixer())
            .count()
    }

    /// Whether it has both halves, and the second reads what entered the layer.
    pub fn has_parallel_halves(&self) -> bool {
        let mixers = self.leading_mixers();
        let second_half = self.sublayers.get(mixers);
        mixers > 0
            && second_half.is_some_and(|first| matches!(first.connection, Connection::LayerStart))
    }

    /// Lists the norm in front of each sublayer.
    pub fn norms(&self) -> impl Iterator<Item = Option<&Norm>> {
        self.sublayers.iter().map(|sublayer| sublayer.norm.as_ref())
    }

    /// Counts the multiply-adds for one token in a sequence of `context`. Those in `f32` count twice.
    pub fn work(&self, context: usize) -> f64 {
        self.sublayers
            .iter()
            .map(|sublayer| sublayer.work(context))
            .sum()
    }

    pub fn footprint(&self, context: usize) -> Footprint {
        let mut footprint = Footprint::default();
        let mut states = 0;
        for sublayer in &self.sublayers {
            // The states that the sublayers leave are all kept for the observer.
            states += Matrix::<f32>::row_bytes(sublayer.residual_width);
            let mut own = sublayer.footprint(context);
            own.per_wave_row += states;
            footprint = footprint.then(own);
        }
        if let Some(blend) = &self.output_blend {
            footprint.per_wave_row = footprint.per_wave_row.max(states + blend.row_bytes());
        }
        footprint
    }

    /// Returns the new residual, if that was demanded. The stream keeps its old one, so that a layer that
    /// has been stopped can be run again.
    pub fn run(
        &self,
        pass: &mut Pass,
        stream: &mut Stream,
        demand: Demand,
    ) -> Result<Option<Matrix>, Halt> {
        let start = &stream.residual; // (rows, width)
        let mut states: Vec<Matrix> = vec![]; // each (rows, width)
        for (index, sublayer) in self.sublayers.iter().enumerate() {
            let is_last = index + 1 == self.sublayers.len();
            let demand = if is_last { demand } else { Demand::Result };
            let latest = states.last().unwrap_or(start);
            match sublayer.run(pass, start, latest, &mut stream.shared, demand)? {
                Some(state) => states.push(state),
                None => return Ok(None),
            }
        }
        if let (Some(scale), Some(end)) = (self.output_scale, states.last_mut()) {
            end.update(0..start.rows(), |_, values| math::scale(values, scale));
        }
        self.show_states(pass, stream, &states);
        Ok(states.pop().map(|end| match &self.output_blend {
            Some(blend) => blend.read(pass, &end, &mut stream.shared),
            None => end,
        }))
    }

    /// `states` are what the sublayers have left.
    fn show_states(&self, pass: &mut Pass, stream: &Stream, states: &[Matrix]) {
        let [saved_at_start, _] = self
            .sublayers
            .first()
            .map_or([0; 2], |first| first.connection.saved());
        let mut shown = vec![ResidualState {
            streams: &stream.residual,
            saved: &stream.shared[..saved_at_start],
        }];
        for (sublayer, streams) in self.sublayers.iter().zip(states) {
            let [_, saved] = sublayer.connection.saved();
            shown.push(ResidualState {
                streams,
                saved: &stream.shared[..saved],
            });
        }
        pass.observer.residuals(&shown);
    }
}
