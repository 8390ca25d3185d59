//! From the heads' results back to the stream, in two steps.
//!
//! ```text
//! y = attn_output_b · [attn_output_a[group] · the results of the group's heads, for each group]
//! ```

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::kernels::{Finish, Matrix, Operand, Product};
use crate::model::binder::{Binder, WeightShape};
use crate::model::footprint::Footprint;
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::pass::input::{Arrangement, RowRun};
use crate::model::pass::multiplication::Multiplication;
use crate::model::site::Site;
use crate::model::spec::GroupedOutputSpec;
use crate::model::weight::Weight;

pub struct GroupedOutput {
    per_group: Weight, // (groups, rank, group width)
    joint: Weight,     // (width, groups · rank)
}

impl GroupedOutput {
    pub fn bind(
        binder: &mut Binder,
        spec: GroupedOutputSpec,
        heads: usize,
        head_len: usize,
    ) -> Result<Self> {
        let GroupedOutputSpec {
            groups,
            rank,
            is_stacked,
        } = spec;
        ensure!(
            heads.is_multiple_of(groups),
            "{heads} heads cannot form {groups} groups"
        );
        let group_width = heads / groups * head_len;
        let shape = if is_stacked {
            WeightShape::new(group_width, rank).stacked(groups)
        } else {
            WeightShape::new(group_width, groups * rank)
        };
        let per_group = Weight {
            rows: rank,
            matrix_rows: rank,
            matrices: groups,
            ..binder.biased_table("attn_output_a", shape)?
        };
        let joint_shape = WeightShape::new(groups * rank, binder.width);
        Ok(Self {
            per_group: binder.give_entry(per_group, Site::HeadGroup),
            joint: binder.weight("attn_output_b", Site::Mixed, joint_shape)?,
        })
    }

    /// Counts the channels of one group's heads.
    pub fn group_width(&self) -> usize {
        self.per_group.width
    }

    pub fn work(&self) -> f64 {
        self.per_group.work() * self.per_group.matrices as f64 + self.joint.work()
    }

    /// Includes one group's results, and y.
    pub fn footprint(&self) -> Footprint {
        let group = Operand::row_bytes(self.group_width());
        let y = Matrix::<f32>::row_bytes(self.joint.rows);
        Footprint {
            per_wave_row: 0,
            per_batch_row: Operand::row_bytes(self.joint.width) + group.max(y),
            per_thread: Product::thread_bytes(self.group_width().max(self.joint.width)),
        }
    }

    /// `results_of` gives those of one group's heads for the stream's `rows`.
    pub fn run(
        &self,
        pass: &mut Pass,
        rows: &Range<usize>,
        results_of: impl Fn(&Pass, usize) -> Result<Matrix, Halt>,
    ) -> Result<Matrix, Halt> {
        let weight = &self.per_group;
        let mut narrowed = pass.matrix(rows.len(), self.joint.width); // (rows, groups, rank)
        for group in 0..weight.matrices {
            let results = results_of(pass, group)?; // (rows, group width)
            let origins = (rows.start as u32..rows.end as u32).collect();
            let run = RowRun {
                matrix: group,
                rows: 0..rows.len(),
            };
            let arrangement = Arrangement::Heads(vec![run]);
            let results = pass.arranged_input(weight, results, origins, arrangement, &|_, _| {})?;
            let multiplication = Multiplication {
                matrix: group,
                column: group * weight.rows,
                ..Multiplication::of_rows(weight, 0..rows.len(), 0)
            };
            pass.multiply(&results, &[multiplication], Finish::Store, &mut narrowed)?;
        }
        let narrowed = pass.input(&self.joint, narrowed, rows)?;
        pass.project(&narrowed, [&self.joint])
    }
}
