//! How the head makes one vector of the residual's streams.

use anyhow::Result;

use super::hyper::HyperConnection;
use super::low_rank::LowRankConnection;
use crate::kernels::{Matrix, math};
use crate::model::binder::Binder;
use crate::model::footprint::Footprint;
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::spec::{StreamsEnd, StreamsSpec};

#[derive(Clone)]
pub enum EndBlend {
    /// This also serves a single stream.
    Mean {
        width: usize,
    },
    Hyper(Box<HyperConnection>),
    LowRank(Box<LowRankConnection>),
}

impl EndBlend {
    pub fn bind(binder: &mut Binder, streams: Option<StreamsSpec>) -> Result<Self> {
        let width = binder.width;
        let Some(StreamsSpec { count, end }) = streams else {
            return Ok(Self::Mean { width });
        };
        Ok(match end {
            StreamsEnd::Mean => Self::Mean { width },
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
            Self::Mean { .. } => 0.0,
            Self::Hyper(blend) => blend.work(),
            Self::LowRank(blend) => blend.work(),
        }
    }

    /// Leaves out the result.
    pub fn footprint(&self) -> Footprint {
        match self {
            Self::Mean { .. } => Footprint::default(),
            Self::Hyper(blend) => blend.footprint(),
            Self::LowRank(blend) => blend.footprint(),
        }
    }

    /// Blends some rows of `residual`, unobserved.
    pub fn read(&self, pass: &Pass, residual: &Matrix, rows: &[u32]) -> Result<Matrix, Halt> {
        match self {
            Self::Mean { width } => Ok(pass.matrix_from_rows(rows.len(), *width, |index, out| {
                write_mean(residual.row(rows[index] as usize), out);
            })),
            Self::Hyper(blend) => blend.read(pass, residual, rows),
            Self::LowRank(blend) => blend.read(pass, residual, rows),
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
