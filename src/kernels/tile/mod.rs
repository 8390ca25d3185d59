//! The inner loop of every product. A *kernel* is its tile shape, packing and loops for one
//! instruction set. A new one is a file here, and a line in `Kernel::available`.
//!
//! A *word* is 32 bits of a row, in some [`Arithmetic`]. A *strip* holds a few weight rows,
//! interleaved word by word, so that its *line* `k` has word `k` of each. A *tile* multiplies a few
//! activation rows with any number of strips:
//!
//! ```text
//! sums[row, strip, column] (+)= sum over k of rows[row, k] * panel[strip, k, column]
//! ```

#[cfg(target_arch = "aarch64")]
pub mod i8mm;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod plain;
mod sweep;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use super::arithmetic::Arithmetic;
use super::simd::InstructionSet;

/// The most rows in any kernel's tile, so that they can be gathered on the stack.
pub const MAX_TILE_ROWS: usize = 16;
/// A multiple of every kernel's strip width, so that memory can be planned for any kernel.
pub const MAX_STRIP_WIDTH: usize = 32;
/// Lines that packing moves at once. A strip's depth is padded to a multiple of it.
const LINE_GROUP: usize = 8;

pub struct Tile<'a> {
    pub rows: &'a [&'a [u32]], // (tile_rows, depth)
    pub panel: &'a [u32],      // (strips, depth, strip_width)
    /// Words from one strip to the next.
    pub strip_len: usize,
    pub strips: usize,
    /// The bits of `i32` or `f32` sums.
    pub sums: &'a mut [u32], // (tile_rows, strips * strip_width)
    pub sums_stride: usize,
    /// Whether the products are added to `sums`, rather than replace them.
    pub resume: bool,
    /// Memory to prefetch meanwhile, up to the tile's depth of each run.
    pub upcoming: &'a [Upcoming],
}

/// A run of words that will be needed soon. It is only ever prefetched, so it need not be valid.
#[derive(Clone, Copy)]
pub struct Upcoming {
    pub start: *const u32,
    pub words: usize,
}

impl Upcoming {
    #[inline(always)]
    pub fn of(words: &[u32]) -> Self {
        Self {
            start: words.as_ptr(),
            words: words.len(),
        }
    }
}

/// The lines from the start of one strip to the next, for rows of `depth` words.
pub fn strip_lines(depth: usize) -> usize {
    // The odd line keeps neighbouring strips out of each other's cache sets.
    depth.next_multiple_of(LINE_GROUP) + 1
}

/// Requires its kernel's instructions, and a tile whose sizes [`Kernel::multiply`] has checked.
type TileRoutine = unsafe fn(&mut Tile);

/// Requires its kernel's instructions. The rows and the strip are padded in depth.
type PackRoutine = unsafe fn(rows: &[u32], stride: usize, strip: &mut [u32]);

/// How a kernel multiplies 8-bit integers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ByteProduct {
    /// By widening them, which is no faster than 16 bits.
    Widened,
    /// With dot products of signed bytes.
    #[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
    Signed,
    /// With dot products of unsigned by signed bytes, for which 128 is added to each weight.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    UnsignedWeights,
}

/// Holding one proves that the CPU can run it, and that its routines are written for its shape.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    name: &'static str,
    /// The instructions of elementwise loops once the kernel is selected.
    instructions: InstructionSet,
    tile_rows: usize,
    strip_width: usize,
    gains_from_strassen: bool,
    bytes: ByteProduct,
    multiply_i8: TileRoutine,
    multiply_i16: TileRoutine,
    multiply_f32: TileRoutine,
    interleave: PackRoutine,
}

impl Kernel {
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The activation rows in one tile.
    #[inline]
    pub fn tile_rows(self) -> usize {
        self.tile_rows
    }

    /// The weight rows in one strip, each of which gives one column of sums.
    #[inline]
    pub fn strip_width(self) -> usize {
        self.strip_width
    }

    pub(super) fn instructions(self) -> InstructionSet {
        self.instructions
    }

    /// Whether the products that Strassen's scheme saves take longer than moving its sums.
    pub fn gains_from_strassen(self) -> bool {
        self.gains_from_strassen
    }

    /// Whether it multiplies 8-bit integers faster than 16-bit ones.
    pub fn gains_from_8_bits(self) -> bool {
        self.bytes != ByteProduct::Widened
    }

    /// Turns packed weights into the form that the tile reads.
    pub(super) fn offset_weights(self, arithmetic: Arithmetic, strip: &mut [u32]) {
        if arithmetic == Arithmetic::I8 && self.bytes == ByteProduct::UnsignedWeights {
            super::simd::vectorized(
                #[inline(always)]
                || strip.iter_mut().for_each(|word| *word ^= 0x8080_8080),
            );
        }
    }

    /// What that offset adds to each sum of a row whose 8-bit integers have this `total`.
    #[inline(always)]
    pub(super) fn excess(self, total: i32) -> u32 {
        match self.bytes {
            ByteProduct::UnsignedWeights => (128 * total) as u32,
            _ => 0,
        }
    }

    /// Words of weights that stay in the L2 cache, which is larger in CPUs with 512-bit vectors.
    pub(super) fn cached_words(self) -> usize {
        let bytes = if self.instructions.is_wide() {
            512 << 10
        } else {
            256 << 10
        };
        bytes / size_of::<u32>()
    }

    /// The words from the start of one strip to the next, for rows of `depth` words.
    #[inline]
    pub(super) fn strip_len(self, depth: usize) -> usize {
        strip_lines(depth) * self.strip_width()
    }

    /// The most rows up to `limit` that make whole tiles.
    pub(super) fn rows_in_whole_tiles(self, limit: usize) -> usize {
        limit / self.tile_rows() * self.tile_rows()
    }

    /// Packs a strip from [`Self::strip_width`] rows of `depth` words, which lie `stride` apart.
    /// Both sides must be padded in depth to a multiple of [`LINE_GROUP`].
    pub(super) fn pack(self, rows: &[u32], stride: usize, depth: usize, strip: &mut [u32]) {
        let depth = depth.next_multiple_of(LINE_GROUP);
        let rows = &rows[..(self.strip_width() - 1) * stride + depth];
        let strip = &mut strip[..depth * self.strip_width()];
        // SAFETY: a kernel exists only if the CPU has its instructions.
        unsafe { (self.interleave)(rows, stride, strip) }
    }

    /// Writes one line of several strips, whose rows have `depth` words.
    #[inline(always)]
    pub(super) fn write_line(self, strips: &mut [u32], depth: usize, line: usize, words: &[u32]) {
        let width = self.strip_width();
        for (strip, words) in words.chunks_exact(width).enumerate() {
            strips[strip * self.strip_len(depth) + line * width..][..width].copy_from_slice(words);
        }
    }

    #[inline]
    pub fn multiply(self, arithmetic: Arithmetic, mut tile: Tile) {
        self.assert_in_bounds(&tile);
        let routine = match arithmetic {
            Arithmetic::I8 => self.multiply_i8,
            Arithmetic::I16 => self.multiply_i16,
            Arithmetic::F32 => self.multiply_f32,
        };
        // SAFETY: a kernel exists only if the CPU has its instructions, and the sizes were just
        // checked.
        unsafe { routine(&mut tile) }
    }

    /// Checks that the tile holds every word that a routine of this shape touches.
    #[inline]
    fn assert_in_bounds(self, tile: &Tile) {
        let (rows, strip_width) = (self.tile_rows, self.strip_width);
        assert!(tile.rows.len() == rows && tile.strips > 0);
        let depth = tile.rows[0].len();
        assert!(tile.rows.iter().all(|row| row.len() == depth));
        let strip_words = depth.saturating_mul(strip_width);
        assert!(span(tile.strips, tile.strip_len, strip_words) <= tile.panel.len());
        let columns = tile.strips.saturating_mul(strip_width);
        assert!(span(rows, tile.sums_stride, columns) <= tile.sums.len());
    }
}

/// The words that `count` runs of `len` words cover when they start `stride` apart. An overflow
/// gives a number that no slice reaches.
#[inline]
fn span(count: usize, stride: usize, len: usize) -> usize {
    (count - 1).saturating_mul(stride).saturating_add(len)
}

#[cfg(test)]
impl Kernel {
    /// A copy of this kernel that panics if it multiplies integers.
    pub(crate) fn floats_only(self) -> Self {
        Self {
            multiply_i16: |_| panic!("a tile was multiplied in 16 bits"),
            ..self
        }
    }

    /// Copies of this kernel, each with one routine that is safe to call but wrong.
    pub(super) fn broken_copies(self) -> [Self; 4] {
        [
            Self {
                multiply_i8: self.multiply_i16,
                ..self
            },
            Self {
                multiply_i16: self.multiply_f32,
                ..self
            },
            Self {
                multiply_f32: self.multiply_i16,
                ..self
            },
            Self {
                interleave: |rows, _, strip| strip.copy_from_slice(&rows[..strip.len()]),
                ..self
            },
        ]
    }
}
