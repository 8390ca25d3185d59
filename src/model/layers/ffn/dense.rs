//! An MLP that every token goes through: a dense FFN or a shared expert.
//!
//! ```text
//! y = post_norm(mlp(x) · sigmoid(output_gate · x))
//! ```

use std::ops::Range;

use anyhow::Result;

use super::mlp::Mlp;
use crate::kernels::{Finish, Matrix, math};
use crate::model::binder::{Binder, WeightShape};
use crate::model::layers::norm::{Norm, Normed};
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::pass::multiplication::Multiplication;
use crate::model::site::Site;
use crate::model::spec::DenseSpec;
use crate::model::weight::Weight;

pub struct Dense {
    pub mlp: Mlp,
    output_gate: Option<Weight>, // (1, width)
    post_norm: Option<Norm>,
}

impl Dense {
    pub fn bind(binder: &mut Binder, spec: &DenseSpec) -> Result<Self> {
        let width = binder.width;
        let mlp = Mlp::bind_dense(binder, spec.mlp)?;
        let mut output_gate = None;
        if let Some(kind) = spec.output_gate {
            output_gate = Some(
                binder
                    .weight(kind, Site::Ffn, WeightShape::new(width, 1))?
                    .exact(),
            );
        }
        let post_norm = Norm::bind_optional(binder, spec.post_norm, width)?;
        Ok(Self {
            mlp,
            output_gate,
            post_norm,
        })
    }

    /// Writes the stream's `rows` of `result`. Without one, it ends after the last input.
    pub fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        rows: Range<usize>,
        result: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let Mlp {
            gate,
            up,
            down,
            activation,
        } = &self.mlp;
        let x = x.input(pass, gate, &rows)?; // (rows, width)

        let inward = Multiplication {
            up: up.as_ref(),
            ..Multiplication::of_rows(gate, 0..rows.len(), 0)
        };
        let mut hidden = pass.matrix(rows.len(), gate.rows); // (rows, hidden)
        pass.multiply(&x, &[inward], Finish::Activate(*activation), &mut hidden)?;
        let hidden = pass.input(down, hidden, &rows)?;

        let Some(result) = result else {
            return Ok(());
        };
        pass.project_into(&hidden, down, result, rows.start)?;
        drop(hidden);
        if let Some(output_gate) = &self.output_gate {
            let gates = pass.project(&x, [output_gate])?; // (rows, 1)
            result.update(rows.clone(), |row, y| {
                math::scale(y, math::sigmoid(gates.row(row)[0]))
            });
        }
        if let Some(norm) = &self.post_norm {
            result.update(rows, |_, y| norm.apply(y));
        }
        Ok(())
    }
}
