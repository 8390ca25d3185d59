//! Elementwise functions and reductions. Call them inside [`super::vectorized`].

use super::simd::{LANES, fold_lanes, reduce};

/// 1.5 * 2^23. Adding it rounds a value under 2^22 to a whole number, in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;

/// Unlike `f32::max`, this is one instruction. It gives `a` if either is NaN.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Gives `a` if either is NaN.
#[inline(always)]
pub fn smaller(a: f32, b: f32) -> f32 {
    if b < a { b } else { a }
}

/// The sum of `term` over the positions of equally long slices.
#[inline(always)]
pub fn sum_of(slices: [&[f32]; 3], term: impl Fn([f32; 3]) -> f32) -> f32 {
    let [lanes] = fold_lanes(slices, [0.0], |[total], values| [total + term(values)]);
    reduce(lanes, |a, b| a + b)
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    sum_of([values; 3], |[x, ..]| x)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of([a, b, b], |[a, b, _]| a * b)
}

#[inline(always)]
pub fn sum_of_squares(values: &[f32]) -> f32 {
    sum_of([values; 3], |[x, ..]| x * x)
}

/// Ignores NaN.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let lowest = [f32::NEG_INFINITY];
    let [lanes] = fold_lanes([values; 3], lowest, |[top], [x, ..]| [larger(top, x)]);
    reduce(lanes, larger)
}

/// Ignores NaN.
#[inline(always)]
pub fn max_magnitude(values: &[f32]) -> f32 {
    let [lanes] = fold_lanes([values; 3], [0.0], |[top], [x, ..]| [larger(top, x.abs())]);
    reduce(lanes, larger)
}

/// Gives [`sum_of_squares`] and [`max_magnitude`] in one pass.
#[inline(always)]
pub fn energy_and_peak(values: &[f32]) -> (f32, f32) {
    let [energy, peak] = fold_lanes([values; 3], [0.0; 2], |[energy, peak], [x, ..]| {
        [energy + x * x, larger(peak, x.abs())]
    });
    (reduce(energy, |a, b| a + b), reduce(peak, larger))
}

/// Gives the dot products a·a, b·b, c·c, a·b, a·c and b·c in one pass.
#[inline(always)]
pub fn dots_among(slices: [&[f32]; 3]) -> [f32; 6] {
    let totals = fold_lanes(slices, [0.0; 6], |[aa, bb, cc, ab, ac, bc], [a, b, c]| {
        [
            aa + a * a,
            bb + b * b,
            cc + c * c,
            ab + a * b,
            ac + a * c,
            bc + b * c,
        ]
    });
    totals.map(|lanes| reduce(lanes, |a, b| a + b))
}

/// e^x within a relative 3e-7. The argument is held within -60 and 80, so that neither the result
/// nor its product with an ordinary value is subnormal or infinite. NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // e^x = 2^power * e^r, where power is whole and r = x - power * ln 2 is small. ln 2 is split so
    // that the product of its first part with a whole number is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = smaller(larger(x, -60.0), 80.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let r = x - power * LN_2_HIGH - power * LN_2_LOW;
    let square = r * r;
    let high = (0.041_898_12 + 0.008_290_289 * r) * square + (0.499_991_48 + 0.166_676_37 * r);
    let near_one = (1.0 + 0.999_999_7 * r) + square * high;
    near_one * f32::from_bits((shifted.to_bits() << 23).wrapping_add(1.0_f32.to_bits()))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3))), written with the logistic function.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    const TWICE_ROOT_OF_2_OVER_PI: f32 = 1.595_769_2;
    x / (1.0 + exp(-TWICE_ROOT_OF_2_OVER_PI * x * (1.0 + 0.044_715 * x * x)))
}

/// ln(1 + e^x), by the standard library. A loop over it is not vectorized.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    // Above 20, the result is x in `f32`.
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// ln(1 + e^x) within a relative 1e-6, for x above -60. A loop over it is vectorized.
#[inline(always)]
pub fn quick_softplus(x: f32) -> f32 {
    // The result is max(x, 0) + ln(1 + t), with t = e^-|x|. That logarithm is
    // 2 * (s + s^3 / 3 + s^5 / 5 + ...), where s = t / (2 + t) is at most a third.
    let t = exp(-x.abs());
    let s = t / (2.0 + t);
    // The series is 1 in `f32` below this bound, which keeps the square from being subnormal.
    let square = larger(s, 1e-6) * larger(s, 1e-6);
    let tail = 1.0 / 7.0 + square * (1.0 / 9.0 + square * (1.0 / 11.0 + square * (1.0 / 13.0)));
    let series = 1.0 + square * (1.0 / 3.0 + square * (1.0 / 5.0 + square * tail));
    larger(x, 0.0) + 2.0 * s * series
}

/// cap * tanh(x / cap)
#[inline(always)]
pub fn soft_capped(x: f32, cap: f32) -> f32 {
    let falling = exp(-2.0 / cap * x);
    cap * ((1.0 - falling) / (1.0 + falling))
}

#[inline(always)]
pub fn soft_cap(values: &mut [f32], cap: f32) {
    for value in values {
        *value = soft_capped(*value, cap);
    }
}

/// Replaces each value by e^(value - top) and returns their sum.
#[inline(always)]
pub fn exponentiate(values: &mut [f32], top: f32) -> f32 {
    let (whole, rest) = values.as_chunks_mut::<LANES>();
    let mut totals = [0.0; LANES];
    for values in whole {
        for lane in 0..LANES {
            values[lane] = exp(values[lane] - top);
            totals[lane] += values[lane];
        }
    }
    // Rows of attention are short, so a scalar loop over the remainder would take much of the time.
    let mut last = [top; LANES];
    last[..rest.len()].copy_from_slice(rest);
    let mut totals = std::hint::black_box(totals);
    for lane in 0..LANES {
        last[lane] = exp(last[lane] - top);
        totals[lane] += if (lane as u32) < rest.len() as u32 {
            last[lane]
        } else {
            0.0
        };
    }
    rest.copy_from_slice(&last[..rest.len()]);
    reduce(std::hint::black_box(totals), |a, b| a + b)
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
pub fn add_scaled(total: &mut [f32], values: &[f32], factor: f32) {
    for (total, value) in total.iter_mut().zip(values) {
        *total += factor * value;
    }
}

#[inline(always)]
pub fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}

#[inline(always)]
pub fn add_squares(total: &mut [f32], values: &[f32]) {
    for (total, value) in total.iter_mut().zip(values) {
        *total += value * value;
    }
}

/// The factor that gives `values` a root mean square of 1. It is NaN if the squares overflow, which
/// would otherwise turn the row into zeros unnoticed.
#[inline(always)]
pub fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    let mean_square = sum_of_squares(values) / values.len() as f32;
    if mean_square.is_finite() {
        1.0 / (mean_square + epsilon).sqrt()
    } else {
        f32::NAN
    }
}

/// Rounds each block to 8 bits with a step of its own, as llama.cpp rounds activations on a CPU.
#[inline(always)]
pub fn round_to_8_bits(values: &mut [f32], block_len: usize) {
    for block in values.chunks_mut(block_len) {
        let step = larger(max_magnitude(block), f32::MIN_POSITIVE) / 127.0;
        for value in block {
            *value = (*value / step + ROUNDER - ROUNDER) * step;
        }
    }
}
