//! The stock mix whose name suits a recipe. `llama-quantize` stores that name, and model hubs show
//! it.

use super::subject::TypeChoice;

/// The mixes that both quantizers know, with the bits per weight that llama.cpp's manual gives for
/// Llama-3.1-8B. Q2_K_S is left out, because it makes the quantizers demand an entry for each q2_K
/// tensor.
const MIXES: [(&str, f64); 21] = [
    ("IQ1_S", 2.00),
    ("IQ1_M", 2.15),
    ("IQ2_XXS", 2.38),
    ("IQ2_XS", 2.59),
    ("IQ2_S", 2.74),
    ("IQ2_M", 2.93),
    ("Q2_K", 3.16),
    ("IQ3_XXS", 3.25),
    ("IQ3_XS", 3.50),
    ("Q3_K_S", 3.64),
    ("IQ3_S", 3.66),
    ("IQ3_M", 3.76),
    ("Q3_K_M", 4.00),
    ("Q3_K_L", 4.30),
    ("IQ4_XS", 4.46),
    ("Q4_K_S", 4.67),
    ("Q4_K_M", 4.89),
    ("Q5_K_S", 5.57),
    ("Q5_K_M", 5.70),
    ("Q6_K", 6.56),
    ("Q8_0", 8.50),
];

/// Returns the mix that is nearest in size. A name with `IQ` is given only to a file that has such
/// types.
pub fn nearest_label(choices: &[TypeChoice], bits_per_weight: f64) -> &'static str {
    let has_i_quants = choices
        .iter()
        .any(|choice| choice.ty.name().starts_with("iq"));
    let mixes = MIXES
        .into_iter()
        .filter(|(name, _)| has_i_quants || !name.starts_with("IQ"));
    let distance = |bits: f64| (bits - bits_per_weight).abs();
    let nearest = mixes.min_by(|a, b| distance(a.1).total_cmp(&distance(b.1)));
    let (name, _) = nearest.expect("there are mixes");
    name
}
