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

/// Folds each of `N` equally long slices' values, position by position, into one accumulator per lane.
#[inline(always)]
pub fn fold_lanes<const N: usize>(
    slices: [&[f32]; N],
    initial: f32,
    step: impl Fn(f32, [f32; N]) -> f32,
) -> [f32; LANES] {
    let len = slices[0].len();
    let mut groups = [slices[0].as_chunks::<LANES>(); N];
    for (group, slice) in groups.iter_mut().zip(slices) {
        *group = slice[..len].as_chunks();
    }
    let mut lanes = [initial; LANES];
    for index in 0..len / LANES {
        for (lane, total) in lanes.iter_mut().enumerate() {
            let mut values = [0.0; N];
            for (value, group) in values.iter_mut().zip(&groups) {
                *value = group.0[index][lane];
            }
            *total = step(*total, values);
        }
    }
    // Hides the reduction that follows from the optimiser, which would shape the loop's vectors after it.
    let mut lanes = std::hint::black_box(lanes);
    for (lane, total) in lanes.iter_mut().enumerate().take(len % LANES) {
        *total = step(*total, groups.map(|group| group.1[lane]));
    }
    lanes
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
