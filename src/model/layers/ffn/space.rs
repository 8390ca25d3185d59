//! The way into and out of the narrower space in which some models' experts work.
//!
//! ```text
//! y = up · norm(experts(down · x))
//! ```

use anyhow::Result;

use crate::kernels::{Matrix, Operand};
use crate::model::binder::{Binder, WeightShape};
use crate::model::layers::norm::Norm;
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::site::Site;
use crate::model::spec::ExpertSpaceSpec;
use crate::model::weight::Weight;

pub struct ExpertSpace {
    /// This reads the same input as the router.
    pub down: Weight, // (space, width)
    norm: Option<Norm>,
    up: Weight, // (width, space)
}

impl ExpertSpace {
    pub fn bind(binder: &mut Binder, spec: ExpertSpaceSpec) -> Result<Self> {
        let width = binder.width;
        let down = binder.weight(spec.down, Site::Router, WeightShape::with_any_rows(width))?;
        Ok(Self {
            norm: Norm::bind_optional(binder, spec.norm, down.rows)?,
            up: binder.weight(spec.up, Site::ExpertSum, WeightShape::new(down.rows, width))?,
            down,
        })
    }

    pub fn work(&self) -> f64 {
        self.down.work() + self.up.work()
    }

    /// Bounds what each row of a wave takes on top of the experts' own memory.
    pub fn row_bytes(&self) -> usize {
        // The sum lies first beside the narrowed rows, and then as an input beside its result.
        let beside = Matrix::<f32>::row_bytes(self.down.width.max(self.down.rows));
        Operand::row_bytes(self.down.rows) + beside
    }

    /// Takes the sum of the experts' results back to the width of the stream.
    pub fn leave(&self, pass: &mut Pass, mut sum: Matrix) -> Result<Matrix, Halt> {
        let rows = 0..sum.rows();
        if let Some(norm) = &self.norm {
            sum.update(rows.clone(), |_, values| norm.apply(values));
        }
        let sum = pass.input(&self.up, sum, &rows)?;
        pass.project(&sum, [&self.up])
    }
}
