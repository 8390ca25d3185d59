//! Gemma 3n's alternating updates (AltUp): a layer runs on the first of four streams, and corrects the others by it.
//!
//! ```text
//! m(x) = tanh(altup_router · norm(x) / width)
//! Pⱼ   = Xⱼ + Σᵢ (altup_predict_coef · m(X₀))ⱼᵢ · Xᵢ            the predictions; attention reads n = norm(P₀)
//! h    = (P₀ + attention + n + norm(laurel_r · laurel_l · n)) / √2
//! f    = h + ffn(h)
//! Xⱼ  ← Pⱼ + (1 + altup_correct_coef · m(f))ⱼ · (f − P₀)
//! Xⱼ  ← Xⱼ + per_layer_input(altup_correct_scale ⊙ X₀)         for all but the first
//! ```
//!
//! No quantizer converts the small `altup_*` tensors, so they are read as vectors and get no imatrix entries.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::Result;

use crate::kernels::{Finish, Matrix, Operand, Scratch, math};
use crate::model::pass::Multiplication;
use crate::model::spec::{AltUpSpec, AltUpStep};
use crate::model::{Binder, Footprint, Halt, Norm, Pass, Shape, Site, Weight};

const STREAMS: usize = AltUpSpec::STREAMS;

pub struct AltUp {
    step: AltUpStep,
    router_norm: Norm,
    router: Vec<f32>,        // (streams, width)
    predict: Vec<f32>,       // (streams · streams, streams)
    correct: Vec<f32>,       // (streams, streams)
    correct_scale: Vec<f32>, // (width)
    laurel: Option<Laurel>,
}

/// The learned augmented residual layer (LAuReL), a low-rank path beside attention.
struct Laurel {
    input_norm: Norm,
    left: Weight,  // (rank, width)
    right: Weight, // (width, rank)
    norm: Norm,
}

pub struct AltUpInput {
    pub x: Matrix, // (rows, width)
    /// The terms of h besides attention, or P₀ for the correction.
    kept: Option<Matrix>, // (rows, width)
}

impl AltUp {
    pub fn bind(binder: &mut Binder, AltUpSpec { step, epsilon }: AltUpSpec) -> Result<Self> {
        let width = binder.width;
        let norm =
            |binder: &mut Binder, name| anyhow::Ok(Norm::rms(binder.vector(name, width)?, epsilon));
        let mut laurel = None;
        if step == AltUpStep::Predict {
            let left = binder.weight("laurel_l", Site::Laurel, Shape::with_any_rows(width))?;
            laurel = Some(Laurel {
                input_norm: norm(binder, "attn_norm.weight")?,
                right: binder.weight(
                    "laurel_r",
                    Site::LaurelLatent,
                    Shape::new(left.rows, width),
                )?,
                left,
                norm: norm(binder, "laurel_post_norm.weight")?,
            });
        }
        Ok(Self {
            step,
            router_norm: norm(binder, "altup_router_norm.weight")?,
            router: binder.vector("altup_router.weight", STREAMS * width)?,
            predict: binder.vector("altup_predict_coef.weight", STREAMS.pow(3))?,
            correct: binder.vector("altup_correct_coef.weight", STREAMS.pow(2))?,
            correct_scale: binder.vector("altup_correct_scale.weight", width)?,
            laurel,
        })
    }

    fn width(&self) -> usize {
        self.correct_scale.len()
    }

    pub fn work(&self) -> f64 {
        self.laurel
            .as_ref()
            .map_or(0.0, |laurel| laurel.left.work() + laurel.right.work())
    }

    /// Workspace bytes per row of an [`AltUpInput`].
    pub fn input_row_bytes(&self) -> usize {
        2 * Matrix::<f32>::row_bytes(self.width())
    }

    /// Bounds the workspace of [`Self::open`], without its output.
    pub fn footprint(&self) -> Footprint {
        let rank = self.laurel.as_ref().map_or(0, |laurel| laurel.left.rows);
        let others = Operand::row_bytes(rank) + Matrix::<f32>::row_bytes(self.width());
        Footprint::of_products(self.width(), others)
    }

    pub fn open(
        &self,
        pass: &mut Pass,
        layer_start: &Matrix,
        latest: &Matrix,
    ) -> Result<AltUpInput, Halt> {
        let width = self.width();
        let predicted = |pass: &Pass| {
            pass.wave_from_rows(width, |row, out| {
                self.write_predictions(layer_start.row(row), out)
            })
        };
        if let Some(laurel) = &self.laurel {
            let x = predicted(pass)?;
            let kept = Some(laurel.added_to(pass, &x)?);
            return Ok(AltUpInput { x, kept });
        }
        let x = pass.wave_from_rows(width, |row, out| {
            out.copy_from_slice(&latest.row(row)[..width]);
            if self.step == AltUpStep::Inject {
                math::multiply(out, &self.correct_scale);
            }
        })?;
        let kept = (self.step == AltUpStep::Correct).then(|| predicted(pass));
        Ok(AltUpInput {
            x,
            kept: kept.transpose()?,
        })
    }

    /// Computes one row's new streams from the `latest` ones and the sublayer's output `y`.
    pub fn join(
        &self,
        input: &AltUpInput,
        row: usize,
        y: &mut [f32],
        latest: &[f32],
        out: &mut [f32],
    ) {
        let width = self.width();
        let kept = input.kept.as_ref().map_or(&[][..], |kept| kept.row(row));
        out.copy_from_slice(latest);
        match self.step {
            AltUpStep::Predict => {
                self.write_predictions(latest, out);
                math::add_scaled(y, kept, 1.0);
                math::scale(y, FRAC_1_SQRT_2);
                out[..width].copy_from_slice(y);
            }
            AltUpStep::Correct => {
                math::add_scaled(y, &latest[..width], 1.0);
                let modalities = self.modalities(y);
                math::add_scaled(y, kept, -1.0);
                out[..width].copy_from_slice(kept);
                for (stream, weights) in out
                    .chunks_exact_mut(width)
                    .zip(self.correct.chunks_exact(STREAMS))
                {
                    math::add_scaled(stream, y, 1.0 + math::dot(weights, &modalities));
                }
            }
            AltUpStep::Inject => {
                for stream in out.chunks_exact_mut(width).skip(1) {
                    math::add_scaled(stream, y, 1.0);
                }
            }
        }
    }

    /// Computes the m of the formula.
    fn modalities(&self, x: &[f32]) -> [f32; STREAMS] {
        let mut normed = Scratch::new(x.len());
        self.router_norm.write(x, &mut normed);
        std::array::from_fn(|index| {
            let weights = &self.router[index * x.len()..][..x.len()];
            (math::dot(weights, &normed) / x.len() as f32).tanh()
        })
    }

    /// Writes as many predictions as `out` has room for.
    fn write_predictions(&self, streams: &[f32], out: &mut [f32]) {
        let width = self.width();
        let modalities = self.modalities(&streams[..width]);
        let mut weights = self.predict.chunks_exact(STREAMS);
        out.copy_from_slice(&streams[..out.len()]);
        for prediction in out.chunks_exact_mut(width) {
            for (stream, weights) in streams.chunks_exact(width).zip(&mut weights) {
                math::add_scaled(prediction, stream, math::dot(weights, &modalities));
            }
        }
    }
}

impl Laurel {
    /// Computes x + n + norm(right · left · n), with n = norm(x).
    fn added_to(&self, pass: &mut Pass, x: &Matrix) -> Result<Matrix, Halt> {
        let mut sum = pass.wave_matrix(x.columns())?;
        for batch in pass.batches() {
            let rows = batch.rows;
            let normed = pass.matrix_from_rows(rows.len(), x.columns(), |row, out| {
                self.input_norm.write(x.row(rows.start + row), out)
            });
            let normed = pass.input(&self.left, normed, &rows)?;
            let latent = pass.project(&normed, [&self.left])?;
            let latent = pass.input(&self.right, latent, &rows)?;
            let path = pass.project(&latent, [&self.right])?;
            sum.update(rows.clone(), |row, out| {
                self.norm.write(path.row(row), out);
                math::add_scaled(out, normed.values().row(row), 1.0);
                math::add_scaled(out, x.row(rows.start + row), 1.0);
            });
        }
        Ok(sum)
    }
}

/// The matrices that make the further streams from the embedding, or bring them back for the head.
#[derive(Clone)]
pub struct StreamProjection {
    pub weight: Weight, // (streams − 1, width, width)
}

impl StreamProjection {
    pub fn bind(binder: &mut Binder, kind: &str) -> Result<Self> {
        let shape = Shape::new(binder.width, binder.width).stacked(STREAMS - 1);
        let mut weight = binder.biased_table(kind, shape)?;
        weight.site = Some(Site::HeadStreams);
        Ok(Self { weight })
    }

    /// Takes each stream but the first through its matrix, and gives it the length of the first, in some `rows` of `residual`.
    pub fn run(&self, pass: &Pass, rows: &[u32], residual: &Matrix) -> Result<Matrix, Halt> {
        let width = self.weight.width;
        let mut result = pass.matrix(rows.len(), STREAMS * width);
        for stream in 1..STREAMS {
            let values = pass.matrix_from_rows(rows.len(), width, |row, out| {
                out.copy_from_slice(&residual.row(rows[row] as usize)[stream * width..][..width])
            });
            let input = pass.unobserved_input(&self.weight, values, rows.to_vec())?;
            let multiplication = Multiplication {
                matrix: stream - 1,
                column: stream * width,
                ..Multiplication::of_rows(&self.weight, 0..rows.len(), 0)
            };
            pass.multiply(&input, &[multiplication], Finish::Store, &mut result)?;
        }
        result.update(0..rows.len(), |row, out| {
            let (first, others) = out.split_at_mut(width);
            first.copy_from_slice(&residual.row(rows[row] as usize)[..width]);
            for stream in others.chunks_exact_mut(width) {
                let energy = math::sum_of_squares(stream).max(f32::MIN_POSITIVE);
                math::scale(stream, (math::sum_of_squares(first) / energy).sqrt());
            }
        });
        Ok(result)
    }

    /// Bounds the workspace of [`Self::run`], with its output.
    pub fn footprint(&self) -> Footprint {
        let width = self.weight.width;
        Footprint::of_products(width, Matrix::<f32>::row_bytes(STREAMS * width))
    }
}
