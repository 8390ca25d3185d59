//! A softplus for scans that need one for every channel of every token.

use crate::kernels::math::{exp, larger};

/// Computes ln(1 + e^x) within a relative 1e-6, for x above -60. Unlike `math::softplus`, a loop
/// over it is vectorized.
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
