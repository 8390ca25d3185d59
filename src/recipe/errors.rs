//! Each type's squared error relative to q3_K's, measured with the real quantizers. docs/recipes.md
//! has the method.

use crate::quant::GgmlType::{self, *};

/// Rows of a type, its error with an imatrix entry, and its error without one if that is allowed.
const RELATIVE_ERRORS: &[(GgmlType, f64, Option<f64>)] = &[
    (IQ1_S, 9.35, None),
    (IQ1_M, 7.44, None),
    (IQ2_XXS, 4.75, None),
    (IQ2_XS, 3.57, None),
    (IQ2_S, 2.68, None),
    (Q2_K, 2.55, Some(3.82)),
    (IQ3_XXS, 1.26, None),
    (Q3_K, 1.0, Some(1.0)),
    (IQ3_S, 0.804, Some(1.22)),
    (MXFP4, 0.848, Some(0.573)),
    (IQ4_XS, 0.254, Some(0.259)),
    (Q4_0, 0.362, Some(0.332)),
    (IQ4_NL, 0.246, Some(0.255)),
    (Q4_K, 0.192, Some(0.224)),
    (Q4_1, 0.183, Some(0.269)),
    (Q5_0, 0.0903, Some(0.0825)),
    (Q5_K, 0.0519, Some(0.0574)),
    (Q5_1, 0.043, Some(0.0629)),
    (Q6_K, 0.0156, Some(0.0141)),
    (Q8_0, 0.00201, Some(0.0013)),
    // Only ik_llama.cpp has the following types.
    (IQ1_KT, 5.04, None),
    (IQ2_KT, 2.84, None),
    (IQ2_KS, 3.66, Some(4.82)),
    (IQ2_K, 2.85, Some(3.86)),
    (IQ2_KL, 1.95, Some(2.43)),
    (IQ3_KT, 0.77, Some(1.24)),
    (IQ3_KS, 0.891, Some(1.06)),
    (IQ3_K, 0.639, Some(0.788)),
    (IQ4_KT, 0.25, Some(0.414)),
    (IQ4_KSS, 0.303, Some(0.486)),
    (IQ4_KS, 0.199, Some(0.244)),
    (IQ4_K, 0.143, Some(0.182)),
    (IQ5_KS, 0.0505, Some(0.0589)),
    (IQ5_K, 0.0402, Some(0.0458)),
    (Q6_0, 0.0209, Some(0.0188)),
    (IQ6_K, 0.00988, Some(0.0107)),
    // Floats are taken as exact, because models are published in 16 bits.
    (F16, 0.0, Some(0.0)),
    (BF16, 0.0, Some(0.0)),
    (F32, 0.0, Some(0.0)),
];

pub fn measured_types() -> impl Iterator<Item = GgmlType> {
    RELATIVE_ERRORS.iter().map(|&(ty, ..)| ty)
}

/// Returns `None` if the type was not measured, or needs the entry that the tensor lacks.
pub fn relative_error(ty: GgmlType, has_entry: bool) -> Option<f64> {
    let &(_, with, without) = RELATIVE_ERRORS.iter().find(|row| row.0 == ty)?;
    if has_entry { Some(with) } else { without }
}
