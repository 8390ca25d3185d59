//! How operands are rounded and packed into 32-bit *words*, and how sums become values again.
//!
//! A row of an operand is its words times its *step*. In 16 bits,
//!
//! ```text
//! rounded = round(values / step),  step = max(norm(values) / sqrt(2^31), max|values| / 32767)
//! ```
//!
//! so by the Cauchy-Schwarz inequality the dot product of any two rows fits in 32 bits. In 8 bits, a row is
//! first balanced and rotated, and its step is max|values| / 127.
//!
//! Products and Hessians only move words about. A new arithmetic is a variant here, and an inner
//! loop in each kernel.

use super::hadamard;
use super::math::{self, ROUNDER};
use super::scratch::Scratch;
use super::simd::{InstructionSet, vectorized};

/// The square root of 2^31, less a margin for the error of a sum in `f32`.
const NORM_LIMIT: f32 = 46_300.0;
/// An activation under this many steps keeps fewer than two digits.
const FEW_ACTIVATION_STEPS: u16 = 32;
/// The same limit for weights. It is stricter, because a huge weight also magnifies the rounding
/// error of its input, for every token.
const FEW_WEIGHT_STEPS: f32 = 256.0;
/// The limit for weights as a share of their root mean square, for long rows, in which every value
/// has few steps.
const SMALL_SHARE_OF_RMS: f32 = 0.35;

/// The number format of a product's operands. Call its methods on rows inside `vectorized`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Four 8-bit integers to a word, with exact sums in `i32`. A product needs a balance for its input.
    I8,
    /// Two 16-bit integers to a word, with exact sums in `i32`.
    I16,
    /// One unrounded value to a word, with a step of 1. Rows with outliers fall back to it.
    F32,
}

/// Why a row cannot be multiplied in an arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BadRow {
    /// A few huge values make the step too coarse for three quarters of the others.
    Outliers,
    /// A value or the sum of the squares is NaN or infinite.
    NotFinite,
}

impl Arithmetic {
    pub const ALL: [Self; 3] = [Self::I8, Self::I16, Self::F32];

    /// The name on the command line and in checkpoints.
    pub fn name(self) -> &'static str {
        match self {
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::F32 => "f32",
        }
    }

    /// What takes its place for an input that has no balance.
    pub fn without_balance(self) -> Self {
        if self == Self::I8 { Self::I16 } else { self }
    }

    pub fn values_per_word(self) -> usize {
        match self {
            Self::I8 => 4,
            Self::I16 => 2,
            Self::F32 => 1,
        }
    }

    /// The words that hold this many values.
    pub fn words(self, values: usize) -> usize {
        values.div_ceil(self.values_per_word())
    }

    /// Whether Strassen's scheme gives the bits of the plain product. It adds operands in `i16`.
    pub(super) fn allows_strassen(self) -> bool {
        self == Self::I16
    }

    /// Rounds a row of activations into `words`, and returns its step. `F32` writes nothing, since
    /// the values are their own words. Only `I8` reads the `inverses` of the balance's factors.
    #[inline(always)]
    pub(super) fn round_activations(
        self,
        values: &[f32],
        inverses: &[f32],
        words: &mut [u32],
    ) -> Result<f32, BadRow> {
        match self {
            Self::I8 => {
                check_outliers(values, f32::from(FEW_ACTIVATION_STEPS))?;
                let mut balanced = Scratch::new(values.len());
                for ((out, value), inverse) in balanced.iter_mut().zip(values).zip(inverses) {
                    *out = value * inverse;
                }
                Ok(rotate_and_round(&mut balanced, words))
            }
            Self::I16 => round_without_outliers(values, words, FEW_ACTIVATION_STEPS),
            Self::F32 => unrounded(values),
        }
    }

    /// Rounds the row of weights that `decode` writes into `words`, and returns its step. `spare`
    /// has the row's length.
    #[inline(always)]
    pub(super) fn round_weights(
        self,
        decode: impl FnOnce(&mut [f32]),
        factors: &[f32],
        spare: &mut [f32],
        words: &mut [u32],
    ) -> Result<f32, BadRow> {
        let rms_steps = NORM_LIMIT / (spare.len() as f32).sqrt();
        let few_steps = FEW_WEIGHT_STEPS.min(SMALL_SHARE_OF_RMS * rms_steps);
        match self {
            Self::I8 => {
                decode(spare);
                check_outliers(spare, few_steps)?;
                math::multiply(spare, factors);
                Ok(rotate_and_round(spare, words) / hadamard::block_len(spare.len()) as f32)
            }
            Self::I16 => {
                decode(spare);
                round_without_outliers(spare, words, few_steps as u16)
            }
            Self::F32 => {
                let values = bytemuck::cast_slice_mut(words);
                decode(values);
                unrounded(values)
            }
        }
    }

    /// What takes its place for attention's scores. Their error goes through an exponential, so 8 bits are too few,
    /// and 16 are worth their error only beside products in 8.
    pub(super) fn for_scores(self) -> Self {
        if self == Self::I8 {
            Self::I16
        } else {
            Self::F32
        }
    }

    /// Replaces a query or a key by its words, at the row's start, and returns its step. That is NaN for a row that
    /// is not finite.
    pub(super) fn round_in_place(self, row: &mut [f32]) -> f32 {
        if self == Self::F32 {
            return 1.0;
        }
        let mut values = Scratch::new(row.len());
        values.copy_from_slice(row);
        let rounded = bytemuck::cast_slice_mut(&mut row[..self.words(values.len())]);
        vectorized(
            #[inline(always)]
            || round_row(&values, rounded).unwrap_or(f32::NAN),
        )
    }

    /// Turns the sums of such rows, which `sums` holds as bits, into values.
    pub(super) fn rescale_in_place(self, sums: &mut [f32], column_steps: &[f32], row_step: f32) {
        if self != Self::F32 {
            vectorized(
                #[inline(always)]
                || {
                    for (sum, step) in sums.iter_mut().zip(column_steps) {
                        *sum = sum.to_bits() as i32 as f32 * step * row_step;
                    }
                },
            );
        }
    }

    /// Rounds the `N` columns of a matrix for sums that run down its `rows`, and returns each
    /// column's step. `read` must give zeros past the last row, and `write` gets word `k` of every
    /// column.
    #[inline(always)]
    pub(super) fn round_columns<const N: usize>(
        self,
        rows: usize,
        read: impl Fn(usize) -> [f32; N],
        mut write: impl FnMut(usize, &[u32; N]),
    ) -> [f32; N] {
        if self == Self::F32 {
            for k in 0..rows {
                write(k, &read(k).map(f32::to_bits));
            }
            return [1.0; N];
        }
        let mut energies = [0.0; N];
        let mut peaks = [0.0; N];
        for row in 0..rows {
            let values = read(row);
            math::add_squares(&mut energies, &values);
            for (peak, value) in peaks.iter_mut().zip(values) {
                *peak = math::larger(*peak, value.abs());
            }
        }
        let steps = std::array::from_fn(|at| match self {
            Self::I8 => peaks[at] / f32::from(i8::MAX),
            _ => step_for(energies[at], peaks[at], rows),
        });
        let factors: [_; N] = std::array::from_fn(|at| inverse_step(steps[at], peaks[at]));
        let per_word = self.values_per_word();
        let bits = 32 / per_word;
        for k in 0..self.words(rows) {
            let mut words = [0; N];
            for part in 0..per_word {
                let values = read(k * per_word + part);
                for ((word, value), factor) in words.iter_mut().zip(values).zip(factors) {
                    let rounded = (value * factor + ROUNDER).to_bits() & ((1 << bits) - 1);
                    *word |= rounded << (part * bits);
                }
            }
            write(k, &words);
        }
        steps
    }

    /// Turns one row of a tile's sums into `(sum - excess) * column_step * row_step`, and has `store`
    /// put each into its place in `out`.
    #[inline(always)]
    pub(super) fn rescale(
        self,
        sums: &[u32],
        excess: u32,
        column_steps: &[f32],
        row_step: f32,
        out: &mut [f32],
        store: impl Fn(&mut f32, f32),
    ) {
        let terms = out.iter_mut().zip(sums).zip(column_steps);
        match self {
            Self::I8 | Self::I16 => {
                for ((out, &sum), step) in terms {
                    store(
                        out,
                        sum.wrapping_sub(excess) as i32 as f32 * step * row_step,
                    );
                }
            }
            Self::F32 => {
                for ((out, &sum), step) in terms {
                    store(out, f32::from_bits(sum) * step * row_step);
                }
            }
        }
    }
}

#[inline(always)]
fn unrounded(values: &[f32]) -> Result<f32, BadRow> {
    if math::sum_of_squares(values).is_finite() {
        Ok(1.0)
    } else {
        Err(BadRow::NotFinite)
    }
}

/// Rounds `values` to 16 bits, pads `out` with zeros, and returns the step, or `None` if the sum of
/// the squares is not finite. Call it inside `vectorized`.
#[inline(always)]
pub fn round_row(values: &[f32], out: &mut [i16]) -> Option<f32> {
    let (energy, peak) = math::energy_and_peak(values);
    if !energy.is_finite() {
        return None;
    }
    let step = step_for(energy, peak, values.len());
    let factor = inverse_step(step, peak);
    let (rounded, padding) = out.split_at_mut(values.len());
    for (rounded, value) in rounded.iter_mut().zip(values) {
        *rounded = (value * factor + ROUNDER).to_bits() as i16;
    }
    if !padding.is_empty() {
        padding.fill(0);
    }
    Some(step)
}

/// The 16-bit step for `len` values with this sum of squares and this largest magnitude.
#[inline(always)]
fn step_for(energy: f32, peak: f32, len: usize) -> f32 {
    let root_len = (len as f32).sqrt();
    // The squares of tiny values underflow, so their norm is bounded from the largest.
    let norm = if peak < 1e-15 {
        peak * root_len
    } else {
        energy.sqrt()
    };
    // Rounding moves each value by up to a half, and so the norm by up to half of `root_len`.
    (norm / (NORM_LIMIT - 0.5 * root_len)).max(peak / f32::from(i16::MAX))
}

/// Zero where the inverse could overflow, so that such tiny values round to zero.
#[inline(always)]
fn inverse_step(step: f32, peak: f32) -> f32 {
    if peak < 1e-30 { 0.0 } else { 1.0 / step }
}

/// Rounds to 16 bits, and fails if three quarters of the values are under `few_steps`. Zeros do not
/// count, because they round exactly.
#[inline(always)]
fn round_without_outliers(
    values: &[f32],
    words: &mut [u32],
    few_steps: u16,
) -> Result<f32, BadRow> {
    let rounded = bytemuck::cast_slice_mut(words);
    let step = round_row(values, rounded).ok_or(BadRow::NotFinite)?;
    // An ordinary row passes within its first few blocks.
    let mut fine = 0;
    for block in rounded.chunks(256) {
        let is_fine = |level: &i16| u16::from(level.unsigned_abs() > few_steps);
        fine += usize::from(block.iter().map(is_fine).fold(0, u16::wrapping_add));
        if 4 * fine >= values.len() {
            return Ok(step);
        }
    }
    count_coarse(values, f32::from(few_steps) * step).map(|()| step)
}

/// The same test without the rounding, for rows that go on to 8 bits.
#[inline(always)]
fn check_outliers(values: &[f32], few_steps: f32) -> Result<(), BadRow> {
    let (energy, peak) = math::energy_and_peak(values);
    if !energy.is_finite() {
        return Err(BadRow::NotFinite);
    }
    let threshold = few_steps * step_for(energy, peak, values.len());
    let mut fine = 0;
    for block in values.chunks(256) {
        fine += block
            .iter()
            .map(|value| u32::from(value.abs() >= threshold))
            .sum::<u32>();
        if 4 * fine as usize >= values.len() {
            return Ok(());
        }
    }
    count_coarse(values, threshold)
}

/// Rotates the row, rounds it to ±127, and returns the step.
#[inline(always)]
fn rotate_and_round(values: &mut [f32], words: &mut [u32]) -> f32 {
    let peak = hadamard::transform(InstructionSet::current(), values);
    let step = peak / f32::from(i8::MAX);
    let factor = inverse_step(step, peak);
    for (byte, value) in bytemuck::cast_slice_mut::<_, u8>(words)
        .iter_mut()
        .zip(values)
    {
        *byte = (*value * factor + ROUNDER).to_bits() as u8;
    }
    step
}

/// Fails if three quarters of the values that are not zero are under `threshold`.
#[inline(always)]
fn count_coarse(values: &[f32], threshold: f32) -> Result<(), BadRow> {
    let (mut coarse, mut fine) = (0_u32, 0_u32);
    for value in values {
        coarse += u32::from((value.abs() < threshold) & (*value != 0.0));
        fine += u32::from(value.abs() >= threshold);
    }
    if coarse > 3 * fine {
        return Err(BadRow::Outliers);
    }
    Ok(())
}
