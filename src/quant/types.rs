//! The table of ggml types.

use std::fmt;

/// Which of llama.cpp and ik_llama.cpp know a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Both,
    Mainline,
    Ik,
}

struct TypeLayout {
    id: u32,
    name: &'static str,
    block_len: usize,
    block_bytes: usize,
    /// Bytes before each row's blocks, where some of ik_llama.cpp's types store a scale.
    row_header_bytes: usize,
    group_rows: usize,
    dialect: Dialect,
}

macro_rules! ggml_types {
    ($($variant:ident = $id:literal, $name:literal, $len:literal, $bytes:literal, $header:literal, $group:literal, $dialect:ident;)*) => {
        /// How a tensor's values are stored.
        #[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "ggml's own spelling")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum GgmlType { $($variant),* }

        impl GgmlType {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            const fn layout(self) -> TypeLayout {
                match self {
                    $(Self::$variant => TypeLayout {
                        id: $id,
                        name: $name,
                        block_len: $len,
                        block_bytes: $bytes,
                        row_header_bytes: $header,
                        group_rows: $group,
                        dialect: Dialect::$dialect,
                    }),*
                }
            }
        }
    };
}

// The columns are the id, the name, values per block, bytes per block, bytes of a row's header, rows
// per group and the dialect.
ggml_types! {
    F32 = 0, "f32", 1, 4, 0, 1, Both;
    F16 = 1, "f16", 1, 2, 0, 1, Both;
    BF16 = 30, "bf16", 1, 2, 0, 1, Both;
    F8_E4M3 = 43, "f8_e4m3", 1, 1, 0, 1, Both;
    I8 = 24, "i8", 1, 1, 0, 1, Both;
    I16 = 25, "i16", 1, 2, 0, 1, Both;
    I32 = 26, "i32", 1, 4, 0, 1, Both;
    I64 = 27, "i64", 1, 8, 0, 1, Both;
    F64 = 28, "f64", 1, 8, 0, 1, Both;
    Q4_0 = 2, "q4_0", 32, 18, 0, 1, Both;
    Q4_1 = 3, "q4_1", 32, 20, 0, 1, Both;
    Q5_0 = 6, "q5_0", 32, 22, 0, 1, Both;
    Q5_1 = 7, "q5_1", 32, 24, 0, 1, Both;
    Q8_0 = 8, "q8_0", 32, 34, 0, 1, Both;
    Q8_1 = 9, "q8_1", 32, 36, 0, 1, Both;
    IQ4_NL = 20, "iq4_nl", 32, 18, 0, 1, Both;
    MXFP4 = 39, "mxfp4", 32, 17, 0, 1, Both;
    Q2_K = 10, "q2_K", 256, 84, 0, 1, Both;
    Q3_K = 11, "q3_K", 256, 110, 0, 1, Both;
    Q4_K = 12, "q4_K", 256, 144, 0, 1, Both;
    Q5_K = 13, "q5_K", 256, 176, 0, 1, Both;
    Q6_K = 14, "q6_K", 256, 210, 0, 1, Both;
    Q8_K = 15, "q8_K", 256, 292, 0, 1, Both;
    IQ2_XXS = 16, "iq2_xxs", 256, 66, 0, 1, Both;
    IQ2_XS = 17, "iq2_xs", 256, 74, 0, 1, Both;
    IQ3_XXS = 18, "iq3_xxs", 256, 98, 0, 1, Both;
    IQ1_S = 19, "iq1_s", 256, 50, 0, 1, Both;
    IQ3_S = 21, "iq3_s", 256, 110, 0, 1, Both;
    IQ2_S = 22, "iq2_s", 256, 82, 0, 1, Both;
    IQ4_XS = 23, "iq4_xs", 256, 136, 0, 1, Both;
    IQ1_M = 29, "iq1_m", 256, 56, 0, 1, Both;
    Q1_0 = 41, "q1_0", 128, 18, 0, 1, Both;
    TQ1_0 = 34, "tq1_0", 256, 54, 0, 1, Mainline;
    TQ2_0 = 35, "tq2_0", 256, 66, 0, 1, Mainline;
    NVFP4 = 40, "nvfp4", 64, 36, 0, 1, Mainline;
    Q2_0 = 42, "q2_0", 64, 18, 0, 1, Mainline;
    IQ2_K = 137, "iq2_k", 256, 76, 0, 1, Ik;
    IQ3_K = 138, "iq3_k", 256, 110, 0, 1, Ik;
    IQ4_K = 139, "iq4_k", 256, 144, 0, 1, Ik;
    IQ5_K = 140, "iq5_k", 256, 176, 0, 1, Ik;
    IQ6_K = 141, "iq6_k", 256, 212, 0, 1, Ik;
    Q8_K_R8 = 399, "q8_k_r8", 256, 258, 0, 8, Ik;
    IQ4_KS = 144, "iq4_ks", 256, 136, 4, 1, Ik;
    IQ2_KS = 145, "iq2_ks", 256, 70, 2, 1, Ik;
    IQ4_KSS = 146, "iq4_kss", 256, 128, 4, 1, Ik;
    IQ5_KS = 152, "iq5_ks", 256, 168, 4, 1, Ik;
    IQ3_KS = 156, "iq3_ks", 256, 102, 2, 1, Ik;
    IQ2_KL = 157, "iq2_kl", 256, 86, 2, 1, Ik;
    IQ1_KT = 158, "iq1_kt", 256, 56, 4, 1, Ik;
    IQ2_KT = 153, "iq2_kt", 256, 68, 4, 1, Ik;
    IQ3_KT = 154, "iq3_kt", 256, 100, 4, 1, Ik;
    IQ4_KT = 155, "iq4_kt", 256, 128, 4, 1, Ik;
    Q6_0 = 133, "q6_0", 32, 26, 0, 1, Ik;
    Q8_KV = 151, "q8_KV", 32, 32, 8, 1, Ik;
    Q8_KV_R8 = 398, "q8_KV_r8", 32, 32, 4, 8, Ik;
    IQ1_S_R4 = 219, "iq1_s_r4", 32, 6, 2, 4, Ik;
    IQ1_M_R4 = 229, "iq1_m_r4", 32, 7, 2, 4, Ik;
    IQ1_BN = 134, "iq1_bn", 64, 13, 2, 1, Ik;
    IQ2_BN = 135, "iq2_bn", 64, 16, 4, 1, Ik;
    Q4_0_R8 = 202, "q4_0_r8", 32, 18, 0, 8, Ik;
    Q5_0_R4 = 206, "q5_0_r4", 32, 22, 0, 4, Ik;
    Q8_0_R8 = 208, "q8_0_r8", 32, 34, 0, 8, Ik;
    Q2_K_R4 = 210, "q2_k_r4", 256, 84, 0, 4, Ik;
    Q3_K_R4 = 211, "q3_k_r4", 256, 110, 0, 4, Ik;
    Q4_K_R4 = 212, "q4_k_r4", 256, 144, 0, 4, Ik;
    Q5_K_R4 = 213, "q5_k_r4", 256, 176, 0, 4, Ik;
    Q6_K_R4 = 214, "q6_k_r4", 256, 210, 0, 4, Ik;
    IQ2_XXS_R4 = 216, "iq2_xxs_r4", 256, 66, 0, 4, Ik;
    IQ2_XS_R4 = 217, "iq2_xs_r4", 256, 74, 0, 4, Ik;
    IQ3_XXS_R4 = 218, "iq3_xxs_r4", 256, 98, 0, 4, Ik;
    IQ4_NL_R4 = 220, "iq4_nl_r4", 32, 18, 0, 4, Ik;
    IQ3_S_R4 = 221, "iq3_s_r4", 256, 110, 0, 4, Ik;
    IQ2_S_R4 = 222, "iq2_s_r4", 256, 82, 0, 4, Ik;
    IQ4_XS_R8 = 223, "iq4_xs_r8", 256, 136, 0, 8, Ik;
    BF16_R16 = 230, "bf16_r16", 2, 4, 0, 16, Ik;
    Q6_0_R4 = 233, "q6_0_r4", 32, 26, 0, 4, Ik;
    IQ2_BN_R4 = 335, "iq2_bn_r4", 64, 16, 4, 4, Ik;
    IQ2_K_R4 = 337, "iq2_k_r4", 256, 76, 0, 4, Ik;
    IQ3_K_R4 = 338, "iq3_k_r4", 256, 110, 0, 4, Ik;
    IQ4_K_R4 = 339, "iq4_k_r4", 256, 144, 0, 4, Ik;
    IQ5_K_R4 = 340, "iq5_k_r4", 256, 176, 0, 4, Ik;
    IQ4_KS_R4 = 344, "iq4_ks_r4", 256, 136, 4, 4, Ik;
    IQ5_KS_R4 = 352, "iq5_ks_r4", 256, 168, 4, 4, Ik;
    IQ3_KS_R16 = 346, "iq3_ks_r16", 32, 13, 4, 16, Ik;
    IQ4_KS_R16 = 345, "iq4_ks_r16", 32, 17, 4, 16, Ik;
    IQ5_KS_R16 = 347, "iq5_ks_r16", 32, 21, 4, 16, Ik;
    MXFP4_R8 = 353, "mxfp4_r8", 32, 17, 0, 8, Ik;
    Q4_0_4X4 = 31, "q4_0_4x4", 32, 18, 0, 4, Ik;
    Q4_0_4X8 = 32, "q4_0_4x8", 32, 18, 0, 4, Ik;
    Q4_0_8X8 = 33, "q4_0_8x8", 32, 18, 0, 8, Ik;
}

impl GgmlType {
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|ty| ty.id() == id)
    }

    /// Looks a type up by its name in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        let mut all = Self::ALL.iter().copied();
        all.find(|ty| ty.name().eq_ignore_ascii_case(name))
    }

    pub const fn id(self) -> u32 {
        self.layout().id
    }

    /// The spelling that both quantizers accept.
    pub const fn name(self) -> &'static str {
        self.layout().name
    }

    pub const fn block_len(self) -> usize {
        self.layout().block_len
    }

    /// `bf16_r16` has blocks only because it interleaves pairs of floats.
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1 && !matches!(self, Self::BF16_R16)
    }

    /// Values per block when llama.cpp, or ik_llama.cpp for its own types, rounds such a weight's
    /// input to 8 bits on a CPU.
    pub const fn input_block_len(self) -> Option<usize> {
        match self {
            _ if !self.is_quantized() => None,
            Self::IQ1_KT | Self::IQ2_KT | Self::IQ3_KT | Self::IQ4_KT => Some(32),
            _ if self.block_len() == 256 => Some(256),
            _ => Some(32),
        }
    }

    pub const fn block_bytes(self) -> usize {
        self.layout().block_bytes
    }

    /// Bytes of the blocks that all rows of a group have for the same columns.
    pub(super) const fn group_block_bytes(self) -> usize {
        match self {
            // A row's share is 12¾ bytes, and a group is padded so that its rows have whole ones.
            Self::IQ3_KS_R16 => 204,
            _ => self.block_bytes() * self.group_rows(),
        }
    }

    pub(super) const fn row_header_bytes(self) -> usize {
        self.layout().row_header_bytes
    }

    /// Rows that are stored together, with their bytes interleaved. For most types it is 1.
    pub const fn group_rows(self) -> usize {
        self.layout().group_rows
    }

    /// The factor that ik_llama.cpp puts on a product with such weights. It leaves it out when it
    /// looks up a row or converts a tensor, and so do the decoders here.
    pub const fn product_factor(self) -> f32 {
        match self {
            Self::IQ2_KT => 1.05,
            Self::IQ3_KT => 1.01,
            _ => 1.0,
        }
    }

    pub const fn dialect(self) -> Dialect {
        self.layout().dialect
    }

    /// Bytes in a row of `len` values, or `None` unless those are whole blocks.
    pub fn row_bytes(self, len: usize) -> Option<usize> {
        let layout = self.layout();
        if !len.is_multiple_of(layout.block_len) {
            return None;
        }
        (len / layout.block_len)
            .checked_mul(self.group_block_bytes())?
            .div_ceil(layout.group_rows)
            .checked_add(layout.row_header_bytes)
    }
}

impl fmt::Display for GgmlType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}
