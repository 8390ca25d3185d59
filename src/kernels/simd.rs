//! Runs plain Rust loops with the widest vectors that this CPU has.
//!
//! Such loops keep [`LANES`] partial sums and use no fused multiply-add, so every CPU gives the same bits.

pub const LANES: usize = 16;

/// Compiles `work` once per instruction set and runs the best. Mark it, and all it calls, `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            // SAFETY: the CPU has these instructions; AVX-512BW implies AVX-512F.
            return unsafe { with_avx512(work) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2.
            return unsafe { with_avx2(work) };
        }
    }
    baseline(work)
}

/// Not inlined, so that the caller holds no third copy of the loop.
#[inline(never)]
fn baseline<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// Folds three equally long slices, position by position, into one accumulator per lane. Loads that `step` does
/// not use are optimised away.
#[inline(always)]
pub fn fold_lanes(
    [a, b, c]: [&[f32]; 3],
    initial: f32,
    step: impl Fn(f32, [f32; 3]) -> f32,
) -> [f32; LANES] {
    let ((a, a_rest), (b, b_rest), (c, c_rest)) = (
        a.as_chunks::<LANES>(),
        b[..a.len()].as_chunks::<LANES>(),
        c[..a.len()].as_chunks::<LANES>(),
    );
    let mut lanes = [initial; LANES];
    for ((a, b), c) in a.iter().zip(b).zip(c) {
        for lane in 0..LANES {
            lanes[lane] = step(lanes[lane], [a[lane], b[lane], c[lane]]);
        }
    }
    // Hides the reduction that follows from the optimiser, which would shape the loop's vectors after it.
    let mut lanes = std::hint::black_box(lanes);
    for (((total, &a), &b), &c) in lanes.iter_mut().zip(a_rest).zip(b_rest).zip(c_rest) {
        *total = step(*total, [a, b, c]);
    }
    lanes
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch_line<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and never faults, and every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch reads nothing and never faults. It has no stable intrinsic.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Starts to bring `values` into the cache.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    values
        .chunks(64 / size_of::<T>())
        .for_each(|line| prefetch_line(line.as_ptr()));
}

/// Combines the lanes pairwise.
#[inline(always)]
pub fn reduce(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}
