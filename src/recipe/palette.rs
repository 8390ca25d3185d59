//! The types that a recipe may use, and which of them suit a tensor.

use anyhow::{Result, bail, ensure};

use super::errors::{measured_types, relative_error};
use crate::quant::GgmlType::{self, *};
use crate::quant::{Codebook, Dialect, is_quantizable_by_ik, is_quantizable_in};
use crate::stats::TensorSummary;

/// Who will apply the recipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantizer {
    /// llama.cpp reads the rules from a `--tensor-type-file`.
    Llama,
    /// ik_llama.cpp reads them from the value of `--custom-q`.
    Ik,
    /// `lim-imatrix quantize`, whose files are for llama.cpp.
    Own,
}

/// Floats gain next to nothing over q8_0, and trellis types are slow to make and to run on a CPU.
const ONLY_ON_REQUEST: &[GgmlType] = &[F32, F16, BF16, IQ1_KT, IQ2_KT, IQ3_KT, IQ4_KT];

/// A set of allowed types.
#[derive(Clone, Debug)]
pub struct Palette {
    pub(super) quantizer: Quantizer,
    /// The types that tensors may be converted to.
    types: Vec<GgmlType>,
    /// The types that a tensor may stay in, if it is stored so.
    keepable: Vec<GgmlType>,
}

impl Quantizer {
    fn writes(self, ty: GgmlType) -> bool {
        match self {
            Self::Own => Codebook::of(ty).is_some() || !ty.is_quantized(),
            _ => self.knows(ty),
        }
    }

    fn knows(self, ty: GgmlType) -> bool {
        matches!(
            (self, ty.dialect()),
            (_, Dialect::Both)
                | (Self::Llama | Self::Own, Dialect::Mainline)
                | (Self::Ik, Dialect::Ik)
        )
    }

    /// Whether a recipe chooses this tensor's type. Any other tensor is copied.
    pub(super) fn converts(self, architecture: &str, tensor: &TensorSummary) -> bool {
        let TensorSummary { name, shape, .. } = tensor;
        is_quantizable_in(architecture, name, shape)
            && (self != Self::Ik || is_quantizable_by_ik(name, shape))
    }

    /// The block length in which this project's CPU code rounds the input of such weights.
    pub(super) fn input_block_len(self, ty: GgmlType) -> Option<usize> {
        match (self, ty) {
            (Self::Ik, Q4_K | Q5_K | Q6_K) => Some(32),
            _ => ty.input_block_len(),
        }
    }

    fn type_named(self, name: &str) -> Result<GgmlType> {
        let mut types = measured_types().filter(|&ty| self != Self::Own || self.writes(ty));
        let Some(ty) = types.find(|ty| ty.name().eq_ignore_ascii_case(name)) else {
            let known = measured_types().filter(|&ty| self.writes(ty));
            let names: Vec<_> = known.map(GgmlType::name).collect();
            bail!(
                "a recipe cannot use type {name:?}; it can use {}",
                names.join(", ")
            );
        };
        ensure!(
            self.knows(ty),
            "only ik_llama.cpp has type {ty}: add --format ik"
        );
        Ok(ty)
    }

    /// Returns the type with blocks of 32 that this quantizer takes when rows do not fit `ty`.
    pub(super) fn fallback(self, ty: GgmlType) -> GgmlType {
        match (self, ty) {
            (Self::Llama | Self::Own, Q2_K | Q3_K) => Q4_0,
            (_, Q4_K | IQ4_K | IQ5_KS) => Q5_0,
            (Self::Llama | Self::Own, Q5_K) => Q5_1,
            (_, Q5_K | IQ5_K) => Q6_0,
            (_, Q6_K | IQ6_K) => Q8_0,
            _ => IQ4_NL,
        }
    }
}

impl Palette {
    pub fn standard(quantizer: Quantizer) -> Self {
        let types =
            measured_types().filter(|ty| quantizer.writes(*ty) && !ONLY_ON_REQUEST.contains(ty));
        let all = GgmlType::ALL.iter().copied();
        let keepable = all.filter(|&ty| quantizer.knows(ty) && ty.is_quantized());
        Self {
            quantizer,
            types: types.collect(),
            keepable: keepable.collect(),
        }
    }

    /// Makes a palette of the named types. The case of the names does not matter.
    pub fn of(quantizer: Quantizer, names: &[impl AsRef<str>]) -> Result<Self> {
        let mut types = vec![];
        for name in names {
            types.push(quantizer.type_named(name.as_ref().trim())?);
        }
        ensure!(!types.is_empty(), "a recipe needs at least one type");
        Ok(Self {
            quantizer,
            keepable: types.clone(),
            types,
        })
    }

    pub(super) fn contains(&self, ty: GgmlType) -> bool {
        self.types.contains(&ty) || self.keeps(ty)
    }

    pub(super) fn keeps(&self, stored: GgmlType) -> bool {
        self.keepable.contains(&stored)
    }

    /// Returns the types that suit one tensor, with their relative errors. If none of the palette's
    /// does, it returns the nearest that do, so the list is never empty.
    pub(super) fn for_tensor(&self, row_len: usize, has_entry: bool) -> Vec<(GgmlType, f64)> {
        let fits = |ty: &GgmlType| ty.row_bytes(row_len).is_some();
        let usable = |ty| Some((ty, relative_error(ty, has_entry).filter(|_| fits(&ty))?));
        let own: Vec<_> = self.types.iter().copied().filter_map(usable).collect();
        if !own.is_empty() {
            return own;
        }
        let substitute = |&ty: &GgmlType| {
            let without_entry = if ty == IQ3_XXS { IQ3_S } else { Q2_K };
            let nearest = if fits(&ty) {
                without_entry
            } else {
                self.quantizer.fallback(ty)
            };
            usable(nearest).or_else(|| usable(F16))
        };
        self.types.iter().filter_map(substitute).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn types(
        quantizer: Quantizer,
        names: &[&str],
        row_len: usize,
        has_entry: bool,
    ) -> Vec<GgmlType> {
        let palette = Palette::of(quantizer, names).unwrap();
        palette
            .for_tensor(row_len, has_entry)
            .into_iter()
            .map(|(ty, _)| ty)
            .collect()
    }

    #[test]
    fn narrow_rows_get_each_quantizers_own_fallback() {
        let k_quants = ["q3_K", "q4_K", "q5_K", "q6_K"];
        assert_eq!(
            types(Quantizer::Llama, &k_quants, 576, true),
            [Q4_0, Q5_0, Q5_1, Q8_0]
        );
        assert_eq!(
            types(Quantizer::Ik, &k_quants, 576, true),
            [IQ4_NL, Q5_0, Q6_0, Q8_0]
        );
        assert_eq!(types(Quantizer::Llama, &["q4_0"], 48, true), [F16]);
        assert_eq!(
            types(Quantizer::Llama, &["q3_K", "q8_0"], 576, true),
            [Q8_0]
        );
    }

    #[test]
    fn a_tensor_without_an_entry_gets_a_type_that_needs_none() {
        assert_eq!(
            types(Quantizer::Llama, &["iq2_xxs", "iq3_xxs"], 256, false),
            [Q2_K, IQ3_S]
        );
        assert_eq!(
            types(Quantizer::Ik, &["iq2_kt", "iq4_k"], 256, false),
            [IQ4_K]
        );
    }

    #[test]
    fn every_type_leaves_every_tensor_a_choice() {
        for ty in measured_types() {
            for (row_len, has_entry) in [7, 32, 256]
                .into_iter()
                .flat_map(|len| [(len, true), (len, false)])
            {
                assert!(
                    !types(Quantizer::Ik, &[ty.name()], row_len, has_entry).is_empty(),
                    "{ty}"
                );
            }
        }
    }
}
