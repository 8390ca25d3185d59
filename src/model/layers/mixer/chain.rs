//! A projection of a mixer's input by one matrix, or by two with a short vector between them.
//!
//! ```text
//! y = second · first · x
//! ```

use anyhow::Result;

use crate::kernels::{Matrix, Operand};
use crate::model::binder::{Binder, WeightShape};
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::pass::input::Input;
use crate::model::site::Site;
use crate::model::spec::ChainSpec;
use crate::model::stream::Batch;
use crate::model::weight::Weight;

pub struct Chain {
    first: Weight,          // (rank or len, width)
    second: Option<Weight>, // (len, rank)
}

impl Chain {
    /// The result has `len` values, and `site` is that of the short vector.
    pub fn bind(binder: &mut Binder, spec: ChainSpec, site: Site, len: usize) -> Result<Self> {
        let width = binder.width;
        let Some(second) = spec.second else {
            return Ok(Self {
                first: binder.weight(spec.first, Site::Mixer, WeightShape::new(width, len))?,
                second: None,
            });
        };
        let first = binder.weight(spec.first, Site::Mixer, WeightShape::with_any_rows(width))?;
        Ok(Self {
            second: Some(binder.weight(second, site, WeightShape::new(first.rows, len))?),
            first,
        })
    }

    pub fn work(&self) -> f64 {
        self.first.work() + self.second.as_ref().map_or(0.0, Weight::work)
    }

    /// Gives the length of the short vector, or 0.
    pub fn rank(&self) -> usize {
        self.second.as_ref().map_or(0, |second| second.width)
    }

    /// Bounds the memory for one row, with its result.
    pub fn row_bytes(&self) -> usize {
        match &self.second {
            Some(second) => {
                Operand::row_bytes(second.width) + Matrix::<f32>::row_bytes(second.rows)
            }
            None => Matrix::<f32>::row_bytes(self.first.rows),
        }
    }

    pub fn run(&self, pass: &mut Pass, x: &Input, batch: &Batch) -> Result<Matrix, Halt> {
        let projected = pass.project(x, [&self.first])?;
        let Some(second) = &self.second else {
            return Ok(projected);
        };
        let short = pass.input(second, projected, &batch.rows)?;
        pass.project(&short, [second])
    }
}
