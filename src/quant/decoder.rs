//! Turns stored weights into `f32`.

use anyhow::{Result, bail};

use super::types::{Dialect, GgmlType};
use super::{i_quants, k_quants, simple};

/// Decodes one weight type.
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
    Call(fn(&[u8], &mut [f32])),
}

/// Applies a one-block decoder to every block. The sizes come from its signature.
macro_rules! each_block {
    ($decode:path) => {
        DecodeRoutine::Call(|bytes, out| {
            for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                $decode(block, out);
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
            _ if ty.dialect() == Dialect::Ik => {
                bail!("type {ty} exists only in ik_llama.cpp; {ADVICE}")
            }
            _ => bail!("type {ty} is not a type for weights; {ADVICE}"),
        };
        Ok(Self { ty, routine })
    }

    /// Decodes whole blocks at any alignment. Panics unless `out` holds exactly the values in
    /// `bytes`.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(
            self.ty.row_bytes(out.len()),
            Some(bytes.len()),
            "sizes do not fit {}",
            self.ty
        );
        match self.routine {
            DecodeRoutine::F32 => simple::f32(bytes, out),
            DecodeRoutine::F16 => simple::f16(bytes, out),
            DecodeRoutine::Bf16 => simple::bf16(bytes, out),
            DecodeRoutine::Q8_0 => simple::q8_0(bytes, out),
            DecodeRoutine::Call(decode) => decode(bytes, out),
        }
    }
}
