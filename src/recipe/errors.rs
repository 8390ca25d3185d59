//! Each type's squared error relative to q3_K's, measured with the real quantizers. docs/recipes.md
//! has the method.

use crate::quant::GgmlType::{self, *};

struct MeasuredType {
    ty: GgmlType,
    /// The error of a tensor that has an imatrix entry.
    with_entry: f64,
    /// The error of a tensor that has none, if the quantizers allow that.
    without_entry: Option<f64>,
}

const fn measured(ty: GgmlType, with_entry: f64, without_entry: Option<f64>) -> MeasuredType {
    MeasuredType {
        ty,
        with_entry,
        without_entry,
    }
}

const RELATIVE_ERRORS: &[MeasuredType] = &[
    measured(IQ1_S, 9.35, None),
    measured(IQ1_M, 7.44, None),
    measured(IQ2_XXS, 4.75, None),
    measured(IQ2_XS, 3.57, None),
    measured(IQ2_S, 2.68, None),
    measured(Q2_K, 2.55, Some(3.82)),
    measured(IQ3_XXS, 1.26, None),
    measured(Q3_K, 1.0, Some(1.0)),
    measured(IQ3_S, 0.804, Some(1.22)),
    measured(MXFP4, 0.848, Some(0.573)),
    measured(IQ4_XS, 0.254, Some(0.259)),
    measured(Q4_0, 0.362, Some(0.332)),
    measured(IQ4_NL, 0.246, Some(0.255)),
    measured(Q4_K, 0.192, Some(0.224)),
    measured(Q4_1, 0.183, Some(0.269)),
    measured(Q5_0, 0.0903, Some(0.0825)),
    measured(Q5_K, 0.0519, Some(0.0574)),
    measured(Q5_1, 0.043, Some(0.0629)),
    measured(Q6_K, 0.0156, Some(0.0141)),
    measured(Q8_0, 0.00201, Some(0.0013)),
    // Only ik_llama.cpp has the following types.
    measured(IQ1_KT, 5.04, None),
    measured(IQ2_KT, 2.84, None),
    measured(IQ2_KS, 3.66, Some(4.82)),
    measured(IQ2_K, 2.85, Some(3.86)),
    measured(IQ2_KL, 1.95, Some(2.43)),
    measured(IQ3_KT, 0.77, Some(1.24)),
    measured(IQ3_KS, 0.891, Some(1.06)),
    measured(IQ3_K, 0.639, Some(0.788)),
    measured(IQ4_KT, 0.25, Some(0.414)),
    measured(IQ4_KSS, 0.303, Some(0.486)),
    measured(IQ4_KS, 0.199, Some(0.244)),
    measured(IQ4_K, 0.143, Some(0.182)),
    measured(IQ5_KS, 0.0505, Some(0.0589)),
    measured(IQ5_K, 0.0402, Some(0.0458)),
    measured(Q6_0, 0.0209, Some(0.0188)),
    measured(IQ6_K, 0.00988, Some(0.0107)),
    // Floats are taken as exact, because models are published in 16 bits.
    measured(F16, 0.0, Some(0.0)),
    measured(BF16, 0.0, Some(0.0)),
    measured(F32, 0.0, Some(0.0)),
];

pub fn measured_types() -> impl Iterator<Item = GgmlType> {
    RELATIVE_ERRORS.iter().map(|row| row.ty)
}

/// Returns `None` if the type was not measured, or needs the entry that the tensor lacks.
pub fn relative_error(ty: GgmlType, has_entry: bool) -> Option<f64> {
    let row = RELATIVE_ERRORS.iter().find(|row| row.ty == ty)?;
    if has_entry {
        Some(row.with_entry)
    } else {
        row.without_entry
    }
}
