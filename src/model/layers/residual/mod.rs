//! How a sublayer reads the residual stream and writes its output back, and how the head reads it.
//!
//! Most models have one stream and add to it. Others have several streams, or attend over earlier layers' outputs.

mod alt_up;
mod attn_res;
mod hyper;
mod low_rank;

use anyhow::Result;

use self::alt_up::{AltUp, AltUpInput};
use self::hyper::HyperConnection;
use self::low_rank::LowRankConnection;
use crate::kernels::{Matrix, Scratch, math, vectorized};
use crate::model::spec::{OperatorSpec, Reads, StreamsEnd, StreamsSpec, SublayerSpec};
use crate::model::{Binder, Footprint, Halt, Pass, Site};

pub use alt_up::StreamProjection;
pub use attn_res::AttnRes;

/// The bound form of [`Reads`].
pub enum Connection {
    Latest,
    LayerStart,
    Hyper(Box<HyperConnection>),
    LowRank(Box<LowRankConnection>),
    AttnRes(AttnRes),
    AltUp(Box<AltUp>),
}

/// A residual branch in progress: a sublayer's input for a whole wave, and how its output will be added.
pub enum Branch<'a> {
    /// The residual itself, which the output is added to.
    Direct(&'a Matrix),
    Hyper(&'a HyperConnection, SublayerInput),
    LowRank(SublayerInput),
    AttnRes {
        x: Matrix,
        restarts: bool,
    },
    AltUp(&'a AltUp, AltUpInput),
}

impl Connection {
    pub fn bind(binder: &mut Binder, spec: &SublayerSpec, streams: usize) -> Result<Self> {
        let blends = matches!(
            spec.reads,
            Reads::Hyper(_) | Reads::LowRank(_) | Reads::AltUp(_)
        );
        assert!(
            streams == 1 || blends || matches!(spec.operator, OperatorSpec::Ngram(_)),
            "several streams need a blend"
        );
        let sites = match spec.operator {
            OperatorSpec::Mixer(_) => [Site::MixerStreams, Site::MixerStreamsLatent],
            _ => [Site::FfnStreams, Site::FfnStreamsLatent],
        };
        Ok(match spec.reads {
            Reads::Latest => Self::Latest,
            Reads::LayerStart => Self::LayerStart,
            Reads::Hyper(hyper) => Self::Hyper(
                HyperConnection::bind_for_sublayer(binder, hyper, streams, sites[0])?.into(),
            ),
            Reads::LowRank(mix) => Self::LowRank(
                LowRankConnection::bind_for_sublayer(binder, mix, streams, sites)?.into(),
            ),
            Reads::AttnRes(saved) => Self::AttnRes(AttnRes::bind(binder, saved)?),
            Reads::AltUp(step) => Self::AltUp(AltUp::bind(binder, step)?.into()),
        })
    }

    /// Counts the saved attention residuals before and after the sublayer.
    pub fn saved(&self) -> [usize; 2] {
        match self {
            Self::AttnRes(AttnRes { spec, .. }) => {
                [spec.saved, spec.saved + usize::from(spec.saves)]
            }
            _ => [0, 0],
        }
    }

    pub fn work(&self) -> f64 {
        match self {
            Self::Latest | Self::LayerStart => 0.0,
            Self::Hyper(hyper) => hyper.work(),
            Self::LowRank(mix) => mix.work(),
            Self::AttnRes(mix) => mix.work(),
            Self::AltUp(step) => step.work(),
        }
    }

    /// Adds the workspace of a [`Branch`], and of computing it, to that of the operator.
    pub fn footprint_around(&self, operator: Footprint) -> Footprint {
        let (mut footprint, branch) = match self {
            Self::Latest | Self::LayerStart => (operator, 0),
            Self::Hyper(hyper) => (hyper.footprint().then(operator), hyper.input_row_bytes()),
            Self::LowRank(mix) => (mix.footprint().then(operator), mix.input_row_bytes()),
            Self::AttnRes(mix) => (operator, mix.row_bytes()),
            Self::AltUp(step) => (step.footprint().then(operator), step.input_row_bytes()),
        };
        footprint.per_wave_row += branch;
        footprint
    }

    pub fn open<'a>(
        &'a self,
        pass: &mut Pass,
        layer_start: &'a Matrix,
        latest: &'a Matrix,
        shared: &mut [Matrix],
    ) -> Result<Branch<'a>, Halt> {
        Ok(match self {
            Self::Latest => Branch::Direct(latest),
            Self::LayerStart => Branch::Direct(layer_start),
            Self::Hyper(hyper) => Branch::Hyper(hyper, hyper.open(pass, latest)?),
            Self::LowRank(mix) => Branch::LowRank(mix.open(pass, latest)?),
            Self::AttnRes(mix) => Branch::AttnRes {
                x: mix.read(pass, latest, shared)?,
                restarts: mix.spec.saves,
            },
            Self::AltUp(step) => Branch::AltUp(step, step.open(pass, layer_start, latest)?),
        })
    }
}

impl Branch<'_> {
    /// Gives what the operator reads, before its norm.
    pub fn x(&self) -> &Matrix {
        match self {
            Self::Direct(x) => x,
            Self::Hyper(_, SublayerInput { x, .. })
            | Self::LowRank(SublayerInput { x, .. })
            | Self::AltUp(_, AltUpInput { x, .. })
            | Self::AttnRes { x, .. } => x,
        }
    }

    /// Replaces one row of the operator's output, at the start of `values`, by that row of the new residual. `values`
    /// is as long as `latest`.
    pub fn join(&self, row: usize, values: &mut [f32], scale: f32, latest: &[f32]) {
        match self {
            Self::Hyper(hyper, SublayerInput { x, factors }) => {
                let y = scaled_copy(&values[..x.columns()], scale);
                hyper.join(factors.row(row), &y, latest, values);
            }
            Self::LowRank(SublayerInput { x, factors }) => {
                let y = scaled_copy(&values[..x.columns()], scale);
                low_rank::join(factors.row(row), &y, latest, values);
            }
            Self::AltUp(step, input) => {
                let mut y = scaled_copy(&values[..input.x.columns()], scale);
                step.join(input, row, &mut y, latest, values);
            }
            Self::AttnRes { restarts: true, .. } => math::scale(values, scale),
            Self::Direct(_) | Self::AttnRes { .. } => vectorized(
                #[inline(always)]
                || {
                    for (y, residual) in values.iter_mut().zip(latest) {
                        *y = residual + scale * *y;
                    }
                },
            ),
        }
    }
}

fn scaled_copy(values: &[f32], scale: f32) -> Scratch {
    let mut copy = Scratch::new(values.len());
    copy.copy_from_slice(values);
    math::scale(&mut copy, scale);
    copy
}

/// What a hyper-connection computes from the streams before its operator runs.
pub struct SublayerInput {
    pub x: Matrix, // (rows, width)
    /// The weights with which the output and the old streams make the new streams.
    pub factors: Matrix, // (rows, factors)
}

/// How the head makes one vector of the residual streams.
#[derive(Clone)]
pub enum StreamMerge {
    /// The mean of the streams, or the stream itself if there is only one.
    Mean {
        width: usize,
    },
    Hyper(Box<HyperConnection>),
    LowRank(Box<LowRankConnection>),
    Lagged {
        width: usize,
        streams: usize,
    },
    AltUp(Box<StreamProjection>),
}

impl StreamMerge {
    pub fn bind(binder: &mut Binder, streams: Option<StreamsSpec>) -> Result<Self> {
        let width = binder.width;
        let Some(StreamsSpec { count, end }) = streams else {
            return Ok(Self::Mean { width });
        };
        Ok(match end {
            StreamsEnd::Mean => Self::Mean { width },
            StreamsEnd::Lagged => Self::Lagged {
                width,
                streams: count,
            },
            StreamsEnd::AltUp => {
                Self::AltUp(StreamProjection::bind(binder, "altup_unembd_proj")?.into())
            }
            StreamsEnd::Hyper(spec) => {
                Self::Hyper(HyperConnection::bind_for_head(binder, spec, count)?.into())
            }
            StreamsEnd::LowRank(spec) => {
                Self::LowRank(LowRankConnection::bind_for_head(binder, spec, count)?.into())
            }
        })
    }

    pub fn work(&self) -> f64 {
        match self {
            Self::Mean { .. } | Self::Lagged { .. } => 0.0,
            Self::AltUp(back) => back.weight.work() * back.weight.matrices as f64,
            Self::Hyper(mix) => mix.work(),
            Self::LowRank(mix) => mix.work(),
        }
    }

    /// Bounds the workspace, without the output.
    pub fn footprint(&self) -> Footprint {
        match self {
            Self::Mean { .. } | Self::Lagged { .. } => Footprint::default(),
            Self::AltUp(back) => back.footprint(),
            Self::Hyper(mix) => mix.footprint(),
            Self::LowRank(mix) => mix.footprint(),
        }
    }

    /// Merges the streams in some rows of `residual`, unobserved.
    pub fn read(&self, pass: &Pass, residual: &Matrix, rows: &[u32]) -> Result<Matrix, Halt> {
        match self {
            Self::Mean { width } => Ok(pass.matrix_from_rows(rows.len(), *width, |index, out| {
                write_mean(residual.row(rows[index] as usize), out);
            })),
            Self::Lagged { width, streams } => {
                Ok(pass.matrix_from_rows(rows.len(), *width, |index, out| {
                    let (streams, carried) =
                        residual.row(rows[index] as usize).split_at(streams * width);
                    hyper::write_mix(carried, streams, out);
                }))
            }
            Self::AltUp(back) => {
                let streams = back.run(pass, rows, residual)?;
                Ok(
                    pass.matrix_from_rows(rows.len(), back.weight.width, |row, out| {
                        write_mean(streams.row(row), out)
                    }),
                )
            }
            Self::Hyper(mix) => mix.read(pass, residual, rows),
            Self::LowRank(mix) => mix.read(pass, residual, rows),
        }
    }
}

/// `streams` lie side by side, and each is as long as `out`.
fn write_mean(streams: &[f32], out: &mut [f32]) {
    let share = out.len() as f32 / streams.len() as f32;
    out.fill(0.0);
    for stream in streams.chunks_exact(out.len()) {
        math::add_scaled(out, stream, share);
    }
}
