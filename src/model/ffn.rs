//! The weights of a feed-forward network, and the dense way to run them.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Site;
use super::architectures::Gate;
use super::binder::Binder;
use super::cost::Cost;
use super::input::Input;
use super::pass::{Halt, Job, Pass, routes};
use super::weight::Weight;
use crate::kernels::math::Activation;
use crate::kernels::{Finish, Matrix, Operand, Product};

pub struct Ffn {
    /// The product that is activated.
    pub gate: Weight,
    pub up: Option<Weight>,
    pub down: Weight,
    pub activation: Activation,
}

impl Ffn {
    /// `suffix` is empty, or that of a shared expert.
    pub fn bind_dense(binder: &mut Binder, suffix: &str) -> Result<Self> {
        Self::bind(
            binder,
            suffix,
            binder.architecture.gate,
            "ffn_up",
            1,
            [Site::Ffn, Site::Hidden],
        )
    }

    pub fn bind_experts(binder: &mut Binder, experts: usize) -> Result<Self> {
        let gate = if binder.has_weight("ffn_gate_up_exps") {
            Gate::InUp
        } else {
            Gate::Separate
        };
        Self::bind(
            binder,
            "_exps",
            gate,
            "ffn_gate_up",
            experts,
            [Site::Experts, Site::ExpertHidden],
        )
    }

    fn bind(
        binder: &mut Binder,
        suffix: &str,
        gate: Gate,
        fused: &str,
        matrices: usize,
        sites: [Site; 2],
    ) -> Result<Self> {
        let (width, name) = (binder.width, |kind: &str| format!("{kind}{suffix}"));
        let first = if gate == Gate::Separate {
            "ffn_gate"
        } else {
            fused
        };
        let first = binder.stack(&name(first), sites[0], width, None, matrices)?;
        let (gate, up) = match gate {
            Gate::None => (first, None),
            Gate::InUp => {
                ensure!(
                    first.rows.is_multiple_of(2),
                    "tensor {} has an odd number of rows",
                    first.name
                );
                let (gate, up) = first.halves();
                (gate, Some(up))
            }
            Gate::Separate => {
                let up = binder.factor(&name("ffn_up"), width, Some(first.rows), matrices)?;
                let up = binder.record_with(up, &first);
                (first, Some(up))
            }
        };
        let down = binder.stack(
            &name("ffn_down"),
            sites[1],
            gate.rows,
            Some(width),
            matrices,
        )?;
        Ok(Self {
            gate,
            up,
            down,
            activation: binder.architecture.activation,
        })
    }

    /// For one trip of a row through it.
    pub fn cost(&self) -> Cost {
        let Weight {
            width: hidden,
            rows: width,
            ..
        } = self.down;
        Cost {
            work: self.down.work() * if self.up.is_some() { 3.0 } else { 2.0 },
            wave_bytes: 0,
            batch_bytes: Operand::row_bytes(width) + Operand::row_bytes(hidden),
            thread_bytes: Product::thread_bytes(width.max(hidden)),
        }
    }

    /// Writes the stream's `rows` of `result`. Without one, stops at the last input.
    pub fn run(
        &self,
        pass: &mut Pass,
        input: &Input,
        rows: &Range<usize>,
        result: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let job = |weight, up, first| {
            [Job {
                weight,
                up,
                matrix: 0,
                routes: routes(0..rows.len(), first),
                column: 0,
            }]
        };
        let mut hidden = Matrix::new(rows.len(), self.gate.rows);
        pass.multiply(
            input,
            &job(&self.gate, self.up.as_ref(), 0),
            Finish::Activate(self.activation),
            &mut hidden,
        )?;
        let hidden = pass.input(Site::Hidden, hidden, rows);
        match result {
            Some(result) => pass.multiply(
                &hidden,
                &job(&self.down, None, rows.start),
                Finish::Store,
                result,
            ),
            None => pass.skip(&hidden, &self.down),
        }
    }
}
