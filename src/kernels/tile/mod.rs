//! The inner loop of every product, once per instruction set.
//!
//! A *word* is one `f32` or a pair of `i16`. A *strip* holds [`STRIP`] weight rows, interleaved word by word.
//! A tile multiplies [`TILE_ROWS`] activation rows with any number of strips.

#[cfg(target_arch = "aarch64")]
mod neon;
mod plain;
mod sweep;
#[cfg(target_arch = "x86_64")]
pub(super) mod x86;

use anyhow::{Context, Result, ensure};

pub const TILE_ROWS: usize = 6;
pub const STRIP: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Pairs of 16-bit integers, summed in 32 bits with wrap-around.
    I16,
    F32,
}

impl Arithmetic {
    pub fn words(self, values: usize) -> usize {
        if self == Self::I16 {
            values.div_ceil(2)
        } else {
            values
        }
    }
}

pub struct Tile<'a> {
    /// Equally long; their length is the depth of the product.
    pub rows: [&'a [u32]; TILE_ROWS],
    pub panel: &'a [u32],
    /// Words from the start of one strip to the next.
    pub strip_len: usize,
    pub strips: usize,
    /// Bits of `i32` or `f32`.
    pub sums: &'a mut [u32],
    pub sums_stride: usize,
    /// Whether to add to `sums` rather than replace them.
    pub resume: bool,
    /// The next tile's rows, which are brought into the cache while this one computes.
    pub upcoming: [&'a [u32]; TILE_ROWS],
}

/// Requires its kernel's instructions and a tile whose sizes [`Kernel::multiply`] has checked.
type Routine = unsafe fn(&mut Tile);

/// Holding one proves that the CPU can run it.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    name: &'static str,
    i16: Routine,
    f32: Routine,
}

impl Kernel {
    /// The kernels that this CPU can run, the fastest first.
    pub fn available() -> Vec<Self> {
        let mut kernels = vec![];
        #[cfg(target_arch = "x86_64")]
        kernels.extend(x86::available());
        #[cfg(target_arch = "aarch64")]
        kernels.push(neon::KERNEL);
        kernels.push(plain::PORTABLE);
        kernels
    }

    /// The named kernel, or else the fastest, after checking it against the portable one.
    pub fn select(name: Option<&str>) -> Result<Self> {
        let available = Self::available();
        let names = available
            .iter()
            .map(|kernel| kernel.name)
            .collect::<Vec<_>>()
            .join(", ");
        let kernel = available
            .into_iter()
            .find(|kernel| name.is_none_or(|name| name == kernel.name));
        let kernel = kernel.with_context(|| {
            format!(
                "this CPU has no kernel {:?}; it can run {names}",
                name.unwrap_or_default()
            )
        })?;
        ensure!(
            kernel.agrees_with_portable(),
            "kernel {} gives wrong results on this CPU; choose another with --kernel ({names})",
            kernel.name
        );
        Ok(kernel)
    }

    /// Plain Rust in the tile shapes of the other kernels, so that any CPU can test those.
    #[cfg(test)]
    pub fn twins() -> [Self; 3] {
        plain::TWINS
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    #[inline]
    pub fn multiply(self, arithmetic: Arithmetic, mut tile: Tile) {
        let depth = tile.rows[0].len();
        assert!(tile.strips > 0 && tile.rows.iter().all(|row| row.len() == depth));
        let reach =
            |count: usize, stride: usize, last: usize| count.checked_mul(stride)?.checked_add(last);
        assert!(
            reach(tile.strips - 1, tile.strip_len, depth * STRIP)
                .is_some_and(|end| end <= tile.panel.len())
        );
        let columns = tile.strips.saturating_mul(STRIP);
        assert!(
            reach(TILE_ROWS - 1, tile.sums_stride, columns)
                .is_some_and(|end| end <= tile.sums.len())
        );
        let routine = if arithmetic == Arithmetic::I16 {
            self.i16
        } else {
            self.f32
        };
        // SAFETY: a kernel exists only if the CPU has its instructions, and the sizes were just checked.
        unsafe { routine(&mut tile) }
    }

    fn agrees_with_portable(self) -> bool {
        // Seven strips reach every width of tile. Small whole numbers make `f32` sums exact in any order.
        const STRIPS: usize = 7;
        const DEPTH: usize = 13;
        [Arithmetic::I16, Arithmetic::F32]
            .into_iter()
            .all(|arithmetic| {
                let word = |index: u32| match (arithmetic, index.wrapping_mul(0x9E37_79B9)) {
                    (Arithmetic::I16, bits) => bits,
                    (Arithmetic::F32, bits) => ((bits >> 24) as f32 - 128.0).to_bits(),
                };
                let words: Vec<u32> = (1..)
                    .map(word)
                    .take((STRIPS * STRIP + TILE_ROWS) * DEPTH)
                    .collect();
                let (rows, panel) = words.split_at(TILE_ROWS * DEPTH);
                let [ours, portable] = [self, plain::PORTABLE].map(|kernel| {
                    let mut sums = vec![1; TILE_ROWS * STRIPS * STRIP];
                    for resume in [false, true] {
                        let rows = std::array::from_fn(|row| &rows[row * DEPTH..][..DEPTH]);
                        let (strip_len, sums_stride, sums) =
                            (DEPTH * STRIP, STRIPS * STRIP, &mut sums[..]);
                        let tile = Tile {
                            rows,
                            panel,
                            strip_len,
                            strips: STRIPS,
                            sums,
                            sums_stride,
                            resume,
                            upcoming: rows,
                        };
                        kernel.multiply(arithmetic, tile);
                    }
                    sums
                });
                ours == portable
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_up_check_passes_good_kernels_and_fails_a_wrong_one() {
        for kernel in Kernel::available().into_iter().chain(Kernel::twins()) {
            assert!(kernel.agrees_with_portable(), "{}", kernel.name);
        }
        assert!(
            !Kernel {
                i16: plain::PORTABLE.f32,
                ..plain::PORTABLE
            }
            .agrees_with_portable()
        );
    }

    #[test]
    fn an_unknown_name_lists_the_choices() {
        assert!(
            Kernel::select(Some("mmx"))
                .unwrap_err()
                .to_string()
                .ends_with("portable")
        );
    }
}
