//! Chooses the kernel, and with it the instruction set of the whole process.
//!
//! A check at start-up catches a CPU, emulator or compiler that gets a kernel wrong. Its expected
//! sums come from a scalar loop that shares no code with the kernels.

use anyhow::{Context, Result, ensure};

use super::matrix::stride_for;
use super::simd::InstructionSet;
use super::{Arithmetic, Kernel, Tile, math, round_row, tile};

/// Strips in the check. Seven reach every width of step, as 4 + 2 + 1.
const STRIPS: usize = 7;
/// Words per row in the check. An odd number reaches the unrolled loop's remainder and the padding.
const DEPTH: usize = 13;

impl Kernel {
    /// The kernels that this CPU can run, the fastest first.
    pub fn available() -> Vec<Self> {
        let mut kernels = vec![];
        #[cfg(target_arch = "x86_64")]
        kernels.extend(tile::x86::available());
        #[cfg(target_arch = "aarch64")]
        kernels.extend(tile::i8mm::available());
        #[cfg(target_arch = "aarch64")]
        kernels.extend(tile::neon::dotprod());
        #[cfg(target_arch = "aarch64")]
        kernels.push(tile::neon::KERNEL);
        kernels.push(tile::plain::PORTABLE);
        kernels
    }

    /// Looks up the named kernel, or else the fastest. It runs none of the kernel's code.
    pub fn named(name: Option<&str>) -> Result<Self> {
        let available = Self::available();
        let Some(name) = name else {
            return Ok(available[0]);
        };
        let found = available.into_iter().find(|kernel| kernel.name() == name);
        found.with_context(|| {
            format!(
                "this CPU has no kernel {name:?}; it can run {}",
                available_names()
            )
        })
    }

    /// Checks the kernel's packing, its inner loops and its elementwise loops against plain Rust.
    pub fn self_check(self) -> Result<()> {
        let mut all = Arithmetic::ALL.into_iter();
        let baseline = elementwise_bits(InstructionSet::BASELINE);
        ensure!(
            all.all(|arithmetic| product_is_right(self, arithmetic))
                && elementwise_bits(self.instructions()) == baseline,
            "kernel {} gives wrong results on this CPU; choose another with --kernel ({})",
            self.name(),
            available_names()
        );
        Ok(())
    }

    /// Looks a kernel up and checks it. From then on, `vectorized` uses no wider instructions than
    /// that kernel does.
    pub fn select(name: Option<&str>) -> Result<Self> {
        let kernel = Self::named(name)?;
        kernel.self_check()?;
        kernel.instructions().make_current();
        Ok(kernel)
    }
}

fn available_names() -> String {
    let names: Vec<_> = Kernel::available().into_iter().map(Kernel::name).collect();
    names.join(", ")
}

/// Packs some weights, multiplies them twice into the same sums, and compares every sum.
fn product_is_right(kernel: Kernel, arithmetic: Arithmetic) -> bool {
    let columns = STRIPS * kernel.strip_width();
    let stride = stride_for::<u32>(DEPTH);
    let words: Vec<u32> = (0..(columns + kernel.tile_rows()) * stride)
        .map(|index| sample_word(index, arithmetic))
        .collect();
    let (weights, activations) = words.split_at(columns * stride);
    let rows: Vec<_> = activations
        .chunks(stride)
        .map(|row| &row[..DEPTH])
        .collect();

    let strip_len = kernel.strip_len(DEPTH);
    let mut panel = vec![0; STRIPS * strip_len];
    let strip_rows = weights.chunks(kernel.strip_width() * stride);
    for (strip, strip_rows) in panel.chunks_mut(strip_len).zip(strip_rows) {
        kernel.pack(strip_rows, stride, DEPTH, strip);
        kernel.offset_weights(arithmetic, strip);
    }

    let mut sums = vec![1; rows.len() * columns]; // (tile_rows, columns)
    for resume in [false, true] {
        let tile = Tile {
            rows: &rows,
            panel: &panel,
            strip_len,
            strips: STRIPS,
            sums: &mut sums,
            sums_stride: columns,
            resume,
            upcoming: &[],
        };
        kernel.multiply(arithmetic, tile);
    }

    sums.iter().enumerate().all(|(index, &sum)| {
        let weights = &weights[index % columns * stride..][..DEPTH];
        let row = rows[index / columns];
        let total = match arithmetic {
            Arithmetic::I8 => bytes_of(row).sum(),
            _ => 0,
        };
        sum.wrapping_sub(kernel.excess(2 * total))
            == twice_the_dot_product(row, weights, arithmetic)
    })
}

fn sample_word(index: usize, arithmetic: Arithmetic) -> u32 {
    let bits = (index as u32 + 1).wrapping_mul(0x9E37_79B9);
    match arithmetic {
        // Odd bytes are never -128, which rounding does not give.
        Arithmetic::I8 => bits | 0x0101_0101,
        Arithmetic::I16 => bits,
        // Small whole numbers make `f32` sums exact, with or without fused multiply-add.
        Arithmetic::F32 => ((bits >> 24) as f32 - 128.0).to_bits(),
    }
}

fn bytes_of(words: &[u32]) -> impl Iterator<Item = i32> {
    let bytes: &[i8] = bytemuck::cast_slice(words);
    bytes.iter().map(|&byte| i32::from(byte))
}

fn twice_the_dot_product(a: &[u32], b: &[u32], arithmetic: Arithmetic) -> u32 {
    match arithmetic {
        Arithmetic::I8 => bytes_of(a)
            .zip(bytes_of(b))
            .map(|(a, b)| 2 * a * b)
            .sum::<i32>() as u32,
        Arithmetic::I16 => {
            let a: &[i16] = bytemuck::cast_slice(a);
            let b: &[i16] = bytemuck::cast_slice(b);
            let terms = a.iter().zip(b).map(|(&a, &b)| i64::from(a) * i64::from(b));
            (2 * terms.sum::<i64>()) as u32
        }
        Arithmetic::F32 => {
            let terms = a
                .iter()
                .zip(b)
                .map(|(&a, &b)| f32::from_bits(a) * f32::from_bits(b));
            (2.0 * terms.fold(0.0, |sum, term| sum + term)).to_bits()
        }
    }
}

/// Takes a softmax and rounds it, which covers reductions, `exp` and the conversion to integers.
fn elementwise_bits(instructions: InstructionSet) -> (Option<u32>, Vec<i16>) {
    // The length reaches the unrolled loops and their remainders. It is hidden from the optimiser,
    // which could otherwise compute the answer at compile time.
    let len = std::hint::black_box(309);
    let mut values: Vec<_> = (0..len)
        .map(|index| f32::from_bits(sample_word(index, Arithmetic::F32)) / 64.0)
        .collect();
    let mut rounded = vec![0; len];
    let step = instructions.run(
        #[inline(always)]
        || {
            let top = math::max(&values);
            let total = math::exponentiate(&mut values, top);
            math::scale(&mut values, 1.0 / total);
            round_row(&values, &mut rounded)
        },
    );
    (step.map(f32::to_bits), rounded)
}
