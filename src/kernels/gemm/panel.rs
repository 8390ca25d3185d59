//! Some rows of a part's weights: decoded, rounded and packed for the tiles.

use std::ops::Range;

use super::{Finish, Part, Product, ProductError, Route, Weights};
use crate::kernels::arithmetic::BadRow;
use crate::kernels::matrix::stride_for;
use crate::kernels::shared::SharedRows;
use crate::kernels::tile::MAX_STRIP_WIDTH;
use crate::kernels::{Arithmetic, Scratch, math, parallel, vectorized};

/// The most weight rows in a panel, those of `up` included. Each gives one column of sums. Every
/// panel reads all of the operand, so wide ones move fewer bytes.
pub const PANEL_COLUMNS: usize = 256;
/// Weight rows that fall back to `f32` together if one has outliers. The result's bits depend on
/// this, so it is the same for every kernel.
const OUTLIER_GROUP: usize = 16;

// A gate and its `up` must each fill half of a panel with whole strips and whole groups.
const _: () = assert!((PANEL_COLUMNS / 2).is_multiple_of(MAX_STRIP_WIDTH));
const _: () = assert!((PANEL_COLUMNS / 2).is_multiple_of(OUTLIER_GROUP));

/// The most scratch memory that packing takes: one strip before it is interleaved, and one row.
pub fn scratch_bytes(width: usize) -> usize {
    (MAX_STRIP_WIDTH + 1) * stride_for::<f32>(width) * size_of::<f32>()
}

pub struct Panel<'a> {
    pub product: &'a Product<'a>,
    pub arithmetic: Arithmetic,
    /// The strips of the part's weights, and then those of `up`.
    pub words: &'a [u32], // (strips, depth, strip_width)
    pub strips: usize,
    /// Words in each weight row.
    pub depth: usize,
    /// The panel's columns of the result.
    pub result_columns: Range<usize>,
    weight_rows: Range<usize>,
    /// The count of matrices: 2 with an `up`, else 1.
    pub matrices: usize,
    /// Each matrix's bias for `weight_rows`.
    biases: [Option<&'a [f32]>; 2],
    /// Columns of sums for each matrix, with the padding of the last strip.
    matrix_columns: usize,
    /// Each column's step times its matrix's scale.
    steps: [f32; PANEL_COLUMNS],
    /// Whether each group of rows has outliers in either matrix.
    outliers: [bool; PANEL_COLUMNS / OUTLIER_GROUP],
}

impl<'a> Panel<'a> {
    /// Packs `weight_rows` of the part's matrices into `words`.
    pub fn pack(
        product: &'a Product,
        part: &'a Part,
        arithmetic: Arithmetic,
        weight_rows: Range<usize>,
        words: &'a mut [u32],
    ) -> Result<Self, ProductError> {
        let kernel = product.compute.kernel;
        let strip_width = kernel.strip_width();
        let depth = arithmetic.words(product.operand.width());
        let matrices = part.matrices();
        let matrix_columns = weight_rows.len().next_multiple_of(strip_width);
        let columns = matrices.len() * matrix_columns;

        let factors = product.operand.factors(part.routes[0].input as usize);
        let mut row_steps = [Ok(1.0); PANEL_COLUMNS];
        let strips = words.chunks_exact_mut(kernel.strip_len(depth));
        let tasks = strips.zip(row_steps[..columns].chunks_exact_mut(strip_width));
        parallel::for_each(tasks.enumerate(), |(index, (strip, steps))| {
            let weights = matrices[index * strip_width / matrix_columns];
            let first = weight_rows.start + index * strip_width % matrix_columns;
            let rows = first..weight_rows.end.min(first + strip_width);
            pack_strip(product, arithmetic, weights, factors, rows, strip, steps);
        });

        let mut steps = [0.0; PANEL_COLUMNS];
        let mut outliers = [false; PANEL_COLUMNS / OUTLIER_GROUP];
        for (weights, first) in matrices.iter().zip([0, matrix_columns]) {
            let scale = weights.scale();
            for row in 0..weight_rows.len() {
                match row_steps[first + row] {
                    Ok(step) => steps[first + row] = step * scale,
                    Err(BadRow::Outliers) => outliers[row / OUTLIER_GROUP] = true,
                    Err(BadRow::NotFinite) => {
                        let input = part.routes[0].input as usize;
                        return Err(ProductError::NonFiniteWeights(weights.name().into(), input));
                    }
                }
            }
        }
        let bias = |matrix: usize| Some(&matrices.get(matrix)?.bias()?[weight_rows.clone()]);
        let first_column = part.columns.start + weight_rows.start;
        Ok(Self {
            product,
            arithmetic,
            words,
            strips: columns / strip_width,
            depth,
            result_columns: first_column..first_column + weight_rows.len(),
            matrices: matrices.len(),
            biases: [0, 1].map(bias),
            weight_rows,
            matrix_columns,
            steps,
            outliers,
        })
    }

    /// The sums that a tile writes for each route.
    pub fn padded_columns(&self) -> usize {
        self.matrices * self.matrix_columns
    }

    pub fn has_outliers(&self) -> bool {
        self.outliers.contains(&true)
    }

    /// Divides the weight rows into runs, each with the arithmetic that it needs.
    pub fn runs_by_arithmetic(&self) -> Vec<(Range<usize>, Arithmetic)> {
        let groups = &self.outliers[..self.weight_rows.len().div_ceil(OUTLIER_GROUP)];
        let mut runs = vec![];
        let mut start = self.weight_rows.start;
        for run in groups.chunk_by(|a, b| a == b) {
            let end = self.weight_rows.end.min(start + run.len() * OUTLIER_GROUP);
            let fallback = run[0].then_some(Arithmetic::F32);
            runs.push((start..end, fallback.unwrap_or(self.arithmetic)));
            start = end;
        }
        runs
    }

    /// Finishes `sums`, of shape (routes, padded columns), and writes them to the result.
    ///
    /// # Safety
    /// No other thread may touch the routes' outputs in [`Self::result_columns`] meanwhile.
    pub unsafe fn write(&self, routes: &[Route], sums: &[u32], result: &SharedRows) {
        vectorized(
            #[inline(always)]
            || {
                let spare = &mut [0.0; PANEL_COLUMNS][..self.result_columns.len()];
                for (route, sums) in routes.iter().zip(sums.chunks_exact(self.padded_columns())) {
                    let columns = self.result_columns.clone();
                    // SAFETY: the caller promises that these values are this thread's.
                    let out = unsafe { result.part(route.output as usize, columns) };
                    if self.product.finish == Finish::Add {
                        self.values(0, route, sums, spare);
                        math::add_scaled(out, spare, route.weight);
                        continue;
                    }
                    self.values(0, route, sums, out);
                    match self.product.finish {
                        Finish::Activate(activation) if self.matrices == 2 => {
                            self.values(1, route, sums, spare);
                            activation.gate(out, spare);
                        }
                        Finish::Activate(activation) => activation.apply(out),
                        _ => {}
                    }
                }
            },
        );
    }

    /// Computes y = sum * weight_step * row_step + bias, for the weights (0) or for `up` (1).
    #[inline(always)]
    fn values(&self, matrix: usize, route: &Route, sums: &[u32], y: &mut [f32]) {
        let (arithmetic, first) = (self.arithmetic, matrix * self.matrix_columns);
        let (row_step, total) = self
            .product
            .operand
            .step_and_total(route.input as usize, arithmetic);
        let excess = self.product.compute.kernel.excess(total);
        let store = |y: &mut f32, value| *y = value;
        arithmetic.rescale(
            &sums[first..],
            excess,
            &self.steps[first..],
            row_step,
            y,
            store,
        );
        if let Some(bias) = self.biases[matrix] {
            math::add_scaled(y, bias, 1.0);
        }
    }
}

/// Packs `rows` into one strip, padded with rows of zeros, and writes each row's step.
fn pack_strip(
    product: &Product,
    arithmetic: Arithmetic,
    weights: &dyn Weights,
    factors: &[f32],
    rows: Range<usize>,
    strip: &mut [u32],
    steps: &mut [Result<f32, BadRow>],
) {
    let (kernel, width) = (product.compute.kernel, product.operand.width());
    let depth = arithmetic.words(width);
    let stride = stride_for::<u32>(depth);
    let mut staged = Scratch::<u32>::with_len(kernel.strip_width() * stride);
    let mut spare = Scratch::new(width);
    staged[rows.len() * stride..].fill(0);
    for ((row, words), step) in rows.clone().zip(staged.chunks_exact_mut(stride)).zip(steps) {
        let decode = |out: &mut [f32]| weights.decode(row, out);
        *step = vectorized(
            #[inline(always)]
            || arithmetic.round_weights(decode, factors, &mut spare, &mut words[..depth]),
        );
    }
    kernel.pack(&staged, stride, depth, strip);
    kernel.offset_weights(arithmetic, strip);
    weights.finished(rows);
}
