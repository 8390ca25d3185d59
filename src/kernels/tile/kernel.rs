//! What a kernel is: the shape of its tile, its packing, and its inner loops.
//!
//! A *word* is one `f32` or a pair of `i16`. A *strip* holds a few weight rows, interleaved word by
//! word, so that *line* `k` of it has word `k` of each row. A *tile* multiplies a few activation
//! rows with any number of strips:
//!
//! ```text
//! sums[row, strip, column] (+)= sum over k of rows[row, k] * panel[strip, k, column]
//! ```

use crate::kernels::simd::InstructionSet;

/// No kernel has taller tiles, so the rows of a tile can be gathered on the stack.
pub const MAX_TILE_ROWS: usize = 16;
/// Every kernel's strip width divides this, so memory can be planned without knowing the kernel.
pub const MAX_STRIP_WIDTH: usize = 32;
/// Packing may move this many lines at once, so the depth of a strip is padded to a multiple of it.
const LINE_GROUP: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Pairs of 16-bit integers are multiplied, and summed in 32 bits with wrap-around.
    I16,
    F32,
}

impl Arithmetic {
    /// The words that hold this many values.
    pub fn words(self, values: usize) -> usize {
        match self {
            Self::I16 => values.div_ceil(2),
            Self::F32 => values,
        }
    }
}

pub struct Tile<'a> {
    /// The shape is (tile_rows, depth).
    pub rows: &'a [&'a [u32]],
    /// The shape is (strips, depth, strip_width).
    pub panel: &'a [u32],
    /// The strips start this many words apart.
    pub strip_len: usize,
    pub strips: usize,
    /// These are the bits of `i32` or `f32`, in the shape (tile_rows, strips * strip_width).
    pub sums: &'a mut [u32],
    pub sums_stride: usize,
    /// If this is set, the products are added to `sums`. Otherwise they replace them.
    pub resume: bool,
    /// This memory is brought into the cache while the tile computes, up to its depth in each run.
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

#[derive(Clone, Copy, Debug)]
pub(super) struct TileShape {
    rows: usize,
    strip_width: usize,
}

impl TileShape {
    pub(super) const fn new(rows: usize, strip_width: usize) -> Self {
        assert!(rows > 0 && rows <= MAX_TILE_ROWS);
        assert!(MAX_STRIP_WIDTH.is_multiple_of(strip_width));
        Self { rows, strip_width }
    }
}

/// It requires its kernel's instructions, and a tile whose sizes [`Kernel::multiply`] has checked.
pub(super) type TileRoutine = unsafe fn(&mut Tile);

/// It requires its kernel's instructions. It gets rows and a strip that are padded in depth.
type PackRoutine = unsafe fn(rows: &[u32], stride: usize, strip: &mut [u32]);

/// Holding one proves that the CPU can run it. Whoever makes one must see to that, and must give it
/// routines that were written for its shape.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub(super) name: &'static str,
    /// Elementwise loops use these instructions once the kernel is selected.
    pub(super) instructions: InstructionSet,
    pub(super) shape: TileShape,
    pub(super) gains_from_strassen: bool,
    pub(super) multiply_i16: TileRoutine,
    pub(super) multiply_f32: TileRoutine,
    pub(super) interleave: PackRoutine,
}

impl Kernel {
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The activation rows in one tile.
    #[inline]
    pub fn tile_rows(self) -> usize {
        self.shape.rows
    }

    /// The weight rows in one strip, each of which gives one column of sums.
    #[inline]
    pub fn strip_width(self) -> usize {
        self.shape.strip_width
    }

    pub(in crate::kernels) fn instructions(self) -> InstructionSet {
        self.instructions
    }

    /// Whether the products that Strassen's scheme saves take longer than moving its sums.
    pub fn gains_from_strassen(self) -> bool {
        self.gains_from_strassen
    }

    /// This many words of weights stay in the L2 cache, which is larger in CPUs with 512-bit vectors.
    pub(in crate::kernels) fn cached_words(self) -> usize {
        let bytes = if self.instructions.is_wide() {
            512 << 10
        } else {
            256 << 10
        };
        bytes / size_of::<u32>()
    }

    /// The words from the start of one strip to the next, for rows of `depth` words.
    #[inline]
    pub(in crate::kernels) fn strip_len(self, depth: usize) -> usize {
        strip_lines(depth) * self.strip_width()
    }

    /// The most rows up to `limit` that make whole tiles.
    pub(in crate::kernels) fn rows_in_whole_tiles(self, limit: usize) -> usize {
        limit / self.tile_rows() * self.tile_rows()
    }

    /// Packs a strip from [`Self::strip_width`] rows of `depth` words, which lie `stride` apart.
    /// Both sides must be padded in depth to a multiple of [`LINE_GROUP`].
    pub(in crate::kernels) fn pack(
        self,
        rows: &[u32],
        stride: usize,
        depth: usize,
        strip: &mut [u32],
    ) {
        let depth = depth.next_multiple_of(LINE_GROUP);
        let rows = &rows[..(self.strip_width() - 1) * stride + depth];
        let strip = &mut strip[..depth * self.strip_width()];
        // SAFETY: a kernel exists only if the CPU has its instructions.
        unsafe { (self.interleave)(rows, stride, strip) }
    }

    /// Spreads one word of each of several rows over `strips`, for rows of `depth` words.
    #[inline(always)]
    pub(in crate::kernels) fn write_line(
        self,
        strips: &mut [u32],
        depth: usize,
        line: usize,
        words: &[u32],
    ) {
        let width = self.strip_width();
        for (strip, words) in words.chunks_exact(width).enumerate() {
            strips[strip * self.strip_len(depth) + line * width..][..width].copy_from_slice(words);
        }
    }

    #[inline]
    pub fn multiply(self, arithmetic: Arithmetic, mut tile: Tile) {
        self.assert_in_bounds(&tile);
        let routine = match arithmetic {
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
        let TileShape { rows, strip_width } = self.shape;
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
    /// Copies of this kernel, each with one routine that is safe to call but wrong.
    pub(in crate::kernels) fn broken_copies(self) -> [Self; 3] {
        [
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
