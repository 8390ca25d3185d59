//! Finds rows in a tensor's bytes, and decodes them to `f32`.
//!
//! ```text
//! tensor = group, group, ...
//! group  = a header for each of its rows, then block, block, ...
//! ```
//!
//! For llama.cpp's types a group is one row, and it has no header.

use std::ops::Range;

use anyhow::{Result, bail};

use super::bits::{f16_at, u32_at};
use super::types::{Dialect, GgmlType};
use super::{i_quants, ik, interleaved, k_quants, simple};

/// A type that can be decoded.
#[derive(Clone, Copy, Debug)]
pub struct Decoder {
    pub(super) ty: GgmlType,
    /// Decodes one row's whole blocks, at any alignment.
    decode_blocks: fn(&[u8], RowInGroup, &mut [f32]),
}

/// What some of ik_llama.cpp's types need to know of a row, besides its blocks.
struct RowInGroup {
    /// The row's index within its group.
    place: usize,
    /// The factor in the row's header.
    unit: f32,
}

/// Applies a one-block decoder to every block, and passes it the named fields of [`RowInGroup`].
/// The sizes come from its signature.
macro_rules! each_block {
    ($decode:path $(, $field:ident)*) => {
        |bytes, RowInGroup { $($field,)* .. }, out| {
            for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                $decode(block, $($field,)* out);
            }
        }
    };
}

impl Decoder {
    pub fn new(ty: GgmlType) -> Result<Self> {
        const ADVICE: &str = "use the model's BF16, F16 or Q8_0 file instead";
        let decode_blocks: fn(&[u8], RowInGroup, &mut [f32]) = match ty {
            GgmlType::F32 => |bytes, _, out| simple::f32(bytes, out),
            GgmlType::BF16 => |bytes, _, out| simple::bf16(bytes, out),
            GgmlType::Q8_0 => |bytes, _, out| simple::q8_0(bytes, out),
            GgmlType::F16 => |bytes, _, out| simple::f16(bytes, out),
            GgmlType::F8_E4M3 => |bytes, _, out| simple::f8_e4m3(bytes, out),
            GgmlType::Q1_0 => each_block!(simple::q1_0),
            GgmlType::Q2_0 => each_block!(simple::q2_0),
            GgmlType::Q4_0 => each_block!(simple::q4_0),
            GgmlType::Q4_1 => each_block!(simple::q4_1),
            GgmlType::Q5_0 => each_block!(simple::q5_0),
            GgmlType::Q5_1 => each_block!(simple::q5_1),
            GgmlType::TQ1_0 => each_block!(simple::tq1_0),
            GgmlType::TQ2_0 => each_block!(simple::tq2_0),
            GgmlType::MXFP4 => each_block!(simple::mxfp4),
            GgmlType::NVFP4 => each_block!(simple::nvfp4),
            GgmlType::Q2_K => each_block!(k_quants::q2_k),
            GgmlType::Q3_K => each_block!(k_quants::q3_k),
            GgmlType::Q4_K => each_block!(k_quants::q4_k),
            GgmlType::Q5_K => each_block!(k_quants::q5_k),
            GgmlType::Q6_K => each_block!(k_quants::q6_k),
            GgmlType::IQ1_S => each_block!(i_quants::iq1_s),
            GgmlType::IQ1_M => each_block!(i_quants::iq1_m),
            GgmlType::IQ2_XXS => each_block!(i_quants::iq2_xxs),
            GgmlType::IQ2_XS => each_block!(i_quants::iq2_xs),
            GgmlType::IQ2_S => each_block!(i_quants::iq2_s),
            GgmlType::IQ3_XXS => each_block!(i_quants::iq3_xxs),
            GgmlType::IQ3_S => each_block!(i_quants::iq3_s),
            GgmlType::IQ4_NL => each_block!(i_quants::iq4_nl),
            GgmlType::IQ4_XS => each_block!(i_quants::iq4_xs),
            GgmlType::Q6_0 => each_block!(ik::q6_0),
            GgmlType::Q8_KV => each_block!(ik::q8_kv, unit),
            GgmlType::IQ1_BN => each_block!(ik::iq1_bn, unit),
            GgmlType::IQ2_BN => each_block!(ik::iq2_bn, unit),
            GgmlType::IQ2_K => each_block!(ik::k_quants::iq2_k),
            GgmlType::IQ3_K => each_block!(ik::k_quants::iq3_k),
            GgmlType::IQ4_K => each_block!(ik::k_quants::iq4_k),
            GgmlType::IQ5_K => each_block!(ik::k_quants::iq5_k),
            GgmlType::IQ6_K => each_block!(ik::k_quants::iq6_k),
            GgmlType::IQ2_KS => each_block!(ik::k_quants::iq2_ks, unit),
            GgmlType::IQ2_KL => each_block!(ik::k_quants::iq2_kl, unit),
            GgmlType::IQ3_KS => each_block!(ik::k_quants::iq3_ks, unit),
            GgmlType::IQ4_KSS => each_block!(ik::k_quants::iq4_kss, unit),
            GgmlType::IQ4_KS => each_block!(ik::k_quants::iq4_ks, unit),
            GgmlType::IQ5_KS => each_block!(ik::k_quants::iq5_ks, unit),
            GgmlType::IQ1_KT => each_block!(ik::trellis::iq1_kt, unit),
            GgmlType::IQ2_KT => each_block!(ik::trellis::iq2_kt, unit),
            GgmlType::IQ3_KT => each_block!(ik::trellis::iq3_kt, unit),
            GgmlType::IQ4_KT => each_block!(ik::trellis::iq4_kt, unit),
            GgmlType::BF16_R16 => each_block!(interleaved::simple::bf16_r16, place),
            GgmlType::Q4_0_R8 => each_block!(interleaved::simple::q4_0_r8, place),
            GgmlType::Q5_0_R4 => each_block!(interleaved::simple::q5_0_r4, place),
            GgmlType::Q6_0_R4 => each_block!(interleaved::simple::q6_0_r4, place),
            GgmlType::Q8_0_R8 => each_block!(interleaved::simple::q8_0_r8, place),
            GgmlType::Q8_KV_R8 => each_block!(interleaved::simple::q8_kv_r8, place, unit),
            GgmlType::MXFP4_R8 => each_block!(interleaved::simple::mxfp4_r8, place),
            GgmlType::IQ2_BN_R4 => each_block!(interleaved::simple::iq2_bn_r4, place, unit),
            GgmlType::Q2_K_R4 => each_block!(interleaved::k_quants::q2_k_r4, place),
            GgmlType::Q3_K_R4 => each_block!(interleaved::k_quants::q3_k_r4, place),
            GgmlType::Q4_K_R4 => each_block!(interleaved::k_quants::q4_k_r4, place),
            GgmlType::Q5_K_R4 => each_block!(interleaved::k_quants::q5_k_r4, place),
            GgmlType::Q6_K_R4 => each_block!(interleaved::k_quants::q6_k_r4, place),
            GgmlType::Q8_K_R8 => each_block!(interleaved::k_quants::q8_k_r8, place),
            GgmlType::IQ1_S_R4 => each_block!(interleaved::i_quants::iq1_s_r4, place, unit),
            GgmlType::IQ1_M_R4 => each_block!(interleaved::i_quants::iq1_m_r4, place, unit),
            GgmlType::IQ2_XXS_R4 => each_block!(interleaved::i_quants::iq2_xxs_r4, place),
            GgmlType::IQ2_XS_R4 => each_block!(interleaved::i_quants::iq2_xs_r4, place),
            GgmlType::IQ2_S_R4 => each_block!(interleaved::i_quants::iq2_s_r4, place),
            GgmlType::IQ3_XXS_R4 => each_block!(interleaved::i_quants::iq3_xxs_r4, place),
            GgmlType::IQ3_S_R4 => each_block!(interleaved::i_quants::iq3_s_r4, place),
            GgmlType::IQ4_NL_R4 => each_block!(interleaved::i_quants::iq4_nl_r4, place),
            GgmlType::IQ4_XS_R8 => each_block!(interleaved::i_quants::iq4_xs_r8, place),
            GgmlType::IQ2_K_R4 => each_block!(interleaved::ik_quants::iq2_k_r4, place),
            GgmlType::IQ3_K_R4 => each_block!(interleaved::ik_quants::iq3_k_r4, place),
            GgmlType::IQ4_K_R4 => each_block!(interleaved::ik_quants::iq4_k_r4, place),
            GgmlType::IQ5_K_R4 => each_block!(interleaved::ik_quants::iq5_k_r4, place),
            GgmlType::IQ4_KS_R4 => each_block!(interleaved::ik_quants::iq4_ks_r4, place, unit),
            GgmlType::IQ5_KS_R4 => each_block!(interleaved::ik_quants::iq5_ks_r4, place, unit),
            GgmlType::IQ3_KS_R16 => each_block!(interleaved::ik_quants::iq3_ks_r16, place, unit),
            GgmlType::IQ4_KS_R16 => each_block!(interleaved::ik_quants::iq4_ks_r16, place, unit),
            GgmlType::IQ5_KS_R16 => each_block!(interleaved::ik_quants::iq5_ks_r16, place, unit),
            _ if ty.dialect() == Dialect::Ik => {
                bail!(
                    "type {ty} is an old layout for Arm that only ik_llama.cpp still reads; {ADVICE}"
                )
            }
            _ => bail!("type {ty} is not a type for weights; {ADVICE}"),
        };
        Ok(Self { ty, decode_blocks })
    }
}

/// The rows of a tensor, counted through all of its matrices.
#[derive(Clone, Copy)]
pub struct StoredRows<'a> {
    decoder: Decoder,
    bytes: &'a [u8],
    /// Bytes of a group, divided by its rows.
    row_bytes: usize,
}

impl<'a> StoredRows<'a> {
    /// Panics unless `width` is whole blocks, which the reader of a file checks.
    #[inline(always)]
    pub fn new(decoder: Decoder, bytes: &'a [u8], width: usize) -> Self {
        let row_bytes = decoder.ty.row_bytes(width);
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
        let ty = self.decoder.ty;
        let group_rows = ty.group_rows();
        assert_eq!(out.len(), rows.len() * columns.len());
        let offset_of = |column: usize| {
            assert!(
                column.is_multiple_of(ty.block_len()),
                "columns are whole blocks"
            );
            group_rows * ty.row_header_bytes() + column / ty.block_len() * ty.group_block_bytes()
        };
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
            let bytes = &group[blocks.clone()];
            // The commonest types are inlined, so that they get the caller's instruction set.
            match ty {
                GgmlType::F32 => simple::f32(bytes, out),
                GgmlType::F16 => simple::f16(bytes, out),
                GgmlType::BF16 => simple::bf16(bytes, out),
                GgmlType::F8_E4M3 => simple::f8_e4m3(bytes, out),
                GgmlType::Q8_0 => simple::q8_0(bytes, out),
                _ => (self.decoder.decode_blocks)(bytes, RowInGroup { place, unit }, out),
            }
        }
    }

    /// The bytes that decoding `rows` reads from, which are whole groups.
    #[inline(always)]
    pub fn byte_range(&self, rows: Range<usize>) -> Range<usize> {
        let group_rows = self.decoder.ty.group_rows();
        let start = rows.start - rows.start % group_rows;
        start * self.row_bytes..rows.end.next_multiple_of(group_rows) * self.row_bytes
    }

    /// The bytes to prefetch while `row` is decoded: its share of the next group, if there is one.
    #[inline(always)]
    pub fn bytes_ahead(&self, row: usize) -> &'a [u8] {
        let start = (row + self.decoder.ty.group_rows()) * self.row_bytes;
        self.bytes
            .get(start..start + self.row_bytes)
            .unwrap_or_default()
    }
}
