//! Chooses the routine that turns a type's blocks into `f32`.

use anyhow::{Result, bail};

use super::types::{Dialect, GgmlType};
use super::{i_quants, ik, interleaved, k_quants, simple};

/// Decodes one weight type, for `StoredRows`.
#[derive(Clone, Copy, Debug)]
pub struct Decoder {
    ty: GgmlType,
    routine: DecodeRoutine,
}

/// The commonest types are named, so that their loops are inlined and get the caller's instruction
/// set.
#[derive(Clone, Copy, Debug)]
enum DecodeRoutine {
    F32,
    F16,
    Bf16,
    Q8_0,
    Call(fn(&[u8], RowInGroup, &mut [f32])),
}

/// What some of ik_llama.cpp's types need to know of a row, besides its blocks.
#[derive(Clone, Copy)]
pub(super) struct RowInGroup {
    /// This counts from the first row of the group.
    pub place: usize,
    /// This is the factor in the row's header.
    pub unit: f32,
}

/// Applies a one-block decoder to every block, and passes it the named fields of [`RowInGroup`]. The
/// sizes come from its signature.
macro_rules! each_block {
    ($decode:path $(, $field:ident)*) => {
        DecodeRoutine::Call(|bytes, RowInGroup { $($field,)* .. }, out| {
            for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                $decode(block, $($field,)* out);
            }
        })
    };
}

impl Decoder {
    pub fn new(ty: GgmlType) -> Result<Self> {
        const ADVICE: &str = "use the model's BF16, F16 or Q8_0 file instead";
        let routine = match ty {
            GgmlType::F32 => DecodeRoutine::F32,
            GgmlType::BF16 => DecodeRoutine::Bf16,
            GgmlType::Q8_0 => DecodeRoutine::Q8_0,
            GgmlType::F16 => DecodeRoutine::F16,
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
            GgmlType::Q6_0 => each_block!(ik::simple::q6_0),
            GgmlType::Q8_KV => each_block!(ik::simple::q8_kv, unit),
            GgmlType::IQ1_BN => each_block!(ik::simple::iq1_bn, unit),
            GgmlType::IQ2_BN => each_block!(ik::simple::iq2_bn, unit),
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
            _ if ty.dialect() == Dialect::Ik => {
                bail!(
                    "type {ty} is an old layout for Arm that only ik_llama.cpp still reads; {ADVICE}"
                )
            }
            _ => bail!("type {ty} is not a type for weights; {ADVICE}"),
        };
        Ok(Self { ty, routine })
    }

    pub(super) fn ty(self) -> GgmlType {
        self.ty
    }

    /// Decodes one row's values from whole blocks, at any alignment.
    #[inline(always)]
    pub(super) fn decode_blocks(self, bytes: &[u8], row: RowInGroup, out: &mut [f32]) {
        match self.routine {
            DecodeRoutine::F32 => simple::f32(bytes, out),
            DecodeRoutine::F16 => simple::f16(bytes, out),
            DecodeRoutine::Bf16 => simple::bf16(bytes, out),
            DecodeRoutine::Q8_0 => simple::q8_0(bytes, out),
            DecodeRoutine::Call(decode) => decode(bytes, row, out),
        }
    }
}
