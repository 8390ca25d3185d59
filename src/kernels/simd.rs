//! Runs plain Rust loops with the vectors of the process's instruction set.
//!
//! Such loops keep [`LANES`] partial sums and use no fused multiply-add, so every instruction set
//! gives the same bits.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};

pub const LANES: usize = 16;
pub const CACHE_LINE: usize = 64;

const BASELINE: u8 = 1;
#[cfg(target_arch = "x86_64")]
const AVX2: u8 = 2;
#[cfg(target_arch = "x86_64")]
const AVX512: u8 = 3;

/// The [`InstructionSet`] that [`vectorized`] uses.
static CURRENT: LazyLock<AtomicU8> = LazyLock::new(|| AtomicU8::new(InstructionSet::widest().0));

/// The instructions that a loop may be compiled with. Holding one proves that the CPU has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(u8);

impl InstructionSet {
    /// What every CPU of the target has, which on Arm includes NEON.
    pub const BASELINE: Self = Self(BASELINE);

    #[cfg(target_arch = "x86_64")]
    pub fn avx2() -> Option<Self> {
        is_x86_feature_detected!("avx2").then_some(Self(AVX2))
    }

    #[cfg(target_arch = "x86_64")]
    pub fn avx512() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl");
        is_present.then_some(Self(AVX512))
    }

    /// Whether a vector has 512 bits.
    pub fn is_wide(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.0 == AVX512 {
            return true;
        }
        false
    }

    fn widest() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(widest) = Self::avx512().or_else(Self::avx2) {
            return widest;
        }
        Self::BASELINE
    }

    /// The set that [`vectorized`] uses.
    #[inline(always)]
    pub fn current() -> Self {
        Self(CURRENT.load(Ordering::Relaxed))
    }

    /// Makes [`vectorized`] use this set from now on, on all threads.
    pub fn make_current(self) {
        CURRENT.store(self.0, Ordering::Relaxed);
    }

    /// Runs the copy of `work` that was compiled for this set.
    #[inline(always)]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: only `Self::avx512` makes this value, after finding these instructions.
            AVX512 => unsafe { with_avx512(work) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: only `Self::avx2` makes this value, after finding AVX2.
            AVX2 => unsafe { with_avx2(work) },
            _ => with_baseline(work),
        }
    }
}

/// Compiles `work` once per instruction set, and runs the copy for the selected kernel. Before a
/// kernel is selected, it runs the widest. Mark `work`, and all it calls, `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    InstructionSet::current().run(work)
}

#[cfg(test)]
thread_local! {
    /// The copy of a loop that ran last. Results cannot tell, since all copies give the same bits.
    pub static LAST_COPY: std::cell::Cell<&'static str> = const { std::cell::Cell::new("none") };
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(test)]
    LAST_COPY.set("avx512");
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(test)]
    LAST_COPY.set("avx2");
    work()
}

/// Not inlined, so that the caller holds no third copy of the loop.
#[inline(never)]
fn with_baseline<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(test)]
    LAST_COPY.set("baseline");
    work()
}

/// Folds three equally long slices, position by position, into `N` accumulators per lane. Loads
/// that `step` does not use are optimised away.
#[inline(always)]
pub fn fold_lanes<const N: usize>(
    [a, b, c]: [&[f32]; 3],
    initial: [f32; N],
    step: impl Fn([f32; N], [f32; 3]) -> [f32; N],
) -> [[f32; LANES]; N] {
    let (b, b_rest) = b[..a.len()].as_chunks::<LANES>();
    let (c, c_rest) = c[..a.len()].as_chunks::<LANES>();
    let (a, a_rest) = a.as_chunks::<LANES>();
    let mut totals = [[0.0; LANES]; N];
    for (lanes, initial) in totals.iter_mut().zip(initial) {
        *lanes = [initial; LANES];
    }
    for ((a, b), c) in a.iter().zip(b).zip(c) {
        for lane in 0..LANES {
            step_lane(&mut totals, lane, [a[lane], b[lane], c[lane]], &step);
        }
    }
    // If the optimiser saw the reduction that follows, it would narrow the loop's vectors to suit it.
    let mut totals = std::hint::black_box(totals);
    for (lane, ((&a, &b), &c)) in a_rest.iter().zip(b_rest).zip(c_rest).enumerate() {
        step_lane(&mut totals, lane, [a, b, c], &step);
    }
    totals
}

#[inline(always)]
fn step_lane<const N: usize>(
    totals: &mut [[f32; LANES]; N],
    lane: usize,
    values: [f32; 3],
    step: &impl Fn([f32; N], [f32; 3]) -> [f32; N],
) {
    let mut own = [0.0; N];
    for index in 0..N {
        own[index] = totals[index][lane];
    }
    own = step(own, values);
    for index in 0..N {
        totals[index][lane] = own[index];
    }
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
        std::arch::asm!(
            "prfm pldl2keep, [{0}]",
            in(reg) address,
            options(nostack, readonly, preserves_flags),
        );
    }
    let _ = address;
}

#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    values
        .chunks(CACHE_LINE / size_of::<T>())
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
