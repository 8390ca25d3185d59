//! Finds rows in a tensor's bytes, and decodes them.
//!
//! ```text
//! tensor = group, group, ...
//! group  = a header for each of its rows, then block, block, ...
//! ```
//!
//! For llama.cpp's types a group is one row, and it has no header.

use std::ops::Range;

use super::bits::{f16_at, u32_at};
use super::decoder::{Decoder, RowInGroup};

/// The rows of a tensor, counted through all of its matrices.
#[derive(Clone, Copy)]
pub struct StoredRows<'a> {
    decoder: Decoder,
    bytes: &'a [u8],
    /// Each row has this share of its group's bytes.
    row_bytes: usize,
}

impl<'a> StoredRows<'a> {
    /// Panics unless `width` is whole blocks, which the reader of a file checks.
    #[inline(always)]
    pub fn new(decoder: Decoder, bytes: &'a [u8], width: usize) -> Self {
        let row_bytes = decoder.ty().row_bytes(width);
        Self {
            decoder,
            bytes,
            row_bytes: row_bytes.expect("a row is whole blocks"),
        }
    }

    /// Fills `out`, whose shape is (rows, columns). The columns must be whole blocks, but the rows
    /// may start and end inside a group.
    #[inline(always)]
    pub fn decode(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32]) {
        let ty = self.decoder.ty();
        let group_rows = ty.group_rows();
        assert_eq!(out.len(), rows.len() * columns.len());
        let offset_of =
            |column| group_rows * ty.row_bytes(column).expect("columns are whole blocks");
        let blocks = offset_of(columns.start)..offset_of(columns.end);
        for (index, row) in rows.enumerate() {
            let place = row % group_rows;
            let group =
                &self.bytes[(row - place) * self.row_bytes..][..group_rows * self.row_bytes];
            let unit = match ty.row_header_bytes() {
                0 => 1.0,
                2 => f16_at(group, 2 * place),
                // Q8_KV has the sum of its codes after the factor.
                len => f32::from_bits(u32_at(group, len * place)),
            };
            let out = &mut out[index * columns.len()..][..columns.len()];
            self.decoder
                .decode_blocks(&group[blocks.clone()], RowInGroup { place, unit }, out);
        }
    }

    /// Returns the bytes that decoding `rows` reads from, which are whole groups.
    #[inline(always)]
    pub fn byte_range(&self, rows: Range<usize>) -> Range<usize> {
        let group_rows = self.decoder.ty().group_rows();
        let start = rows.start - rows.start % group_rows;
        start * self.row_bytes..rows.end.next_multiple_of(group_rows) * self.row_bytes
    }

    /// Returns this row's share of the next group, or nothing after the last. Whoever prefetches that
    /// with each row finds each group in the cache.
    #[inline(always)]
    pub fn bytes_ahead(&self, row: usize) -> &'a [u8] {
        let start = (row + self.decoder.ty().group_rows()) * self.row_bytes;
        self.bytes
            .get(start..start + self.row_bytes)
            .unwrap_or_default()
    }
}
