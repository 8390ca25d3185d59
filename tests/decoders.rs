//! Every decoder against the `gguf` package and llama.cpp; `data/decoders/generate.py` records their output.

use lim_imatrix::quant::{Decoder, Dialect, GgmlType};
use sha2::{Digest, Sha256};

/// Per type: its name, the hash of all values, and the first values.
const EXPECTED: &str = include_str!("data/decoders/expected.txt");
/// Enough to draw each of the 2,048 points of the largest grid 16 times on average.
const VALUES: usize = 1 << 18;

fn random_bytes(len: usize) -> Vec<u8> {
    (0u32..)
        .flat_map(|counter| Sha256::digest(counter.to_le_bytes()))
        .take(len)
        .collect()
}

fn decode(ty: GgmlType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![7.0; bytes.len() / ty.block_bytes() * ty.block_len()];
    Decoder::new(ty).unwrap().decode(bytes, &mut values);
    values
}

/// Every NaN compares alike, and so do both zeros.
fn canonical_bytes(values: &[f32]) -> Vec<u8> {
    let bits = values.iter().map(|value| {
        if value.is_nan() {
            0x7fc0_0000
        } else {
            (value + 0.0).to_bits()
        }
    });
    bits.flat_map(u32::to_le_bytes).collect()
}

fn decodable_types() -> impl Iterator<Item = GgmlType> {
    GgmlType::ALL
        .iter()
        .copied()
        .filter(|&ty| Decoder::new(ty).is_ok())
}

#[test]
fn random_blocks_decode_to_the_same_bits_as_in_the_references() {
    let stream = random_bytes(4 * VALUES);
    assert_eq!(decodable_types().count(), EXPECTED.lines().count());
    for line in EXPECTED.lines() {
        let fields: Vec<_> = line.split(' ').collect();
        let ty = GgmlType::from_name(fields[0]).unwrap();
        let values = decode(ty, &stream[..ty.row_bytes(VALUES).unwrap()]);
        let first: Vec<f32> = fields[2..]
            .iter()
            .map(|value| value.parse().unwrap())
            .collect();
        assert_eq!(values[..first.len()], first, "{ty}");
        let hash = Sha256::digest(canonical_bytes(&values));
        assert_eq!(
            hash.iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>(),
            fields[1],
            "{ty}"
        );
    }
}

#[test]
fn every_f16_value_is_exact() {
    let bytes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for (bits, found) in (0..=u16::MAX).zip(decode(GgmlType::F16, &bytes)) {
        let expected = half::f16::from_bits(bits).to_f32();
        assert!(
            found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
            "{bits:#x}"
        );
    }
}

#[test]
fn neither_alignment_nor_length_changes_a_value() {
    for ty in decodable_types() {
        let bytes = random_bytes(300 * ty.block_bytes());
        let all = decode(ty, &bytes);
        for (offset, blocks) in [(1, 0), (1, 1), (2, 7), (3, 259)] {
            let shifted = [&vec![0; offset], &bytes[..blocks * ty.block_bytes()]].concat();
            let values = decode(ty, &shifted[offset..]);
            assert_eq!(
                canonical_bytes(&values),
                canonical_bytes(&all[..values.len()]),
                "{ty}"
            );
        }
    }
}

#[test]
fn other_types_are_refused_by_name_with_advice() {
    for &ty in GgmlType::ALL {
        let Err(error) = Decoder::new(ty) else {
            continue;
        };
        let message = error.to_string();
        assert!(
            message.contains(ty.name()) && message.contains("use the model's BF16"),
            "{message}"
        );
        assert_eq!(
            message.contains("ik_llama.cpp"),
            ty.dialect() == Dialect::Ik,
            "{message}"
        );
    }
    assert!(Decoder::new(GgmlType::IQ4_K).is_err() && Decoder::new(GgmlType::I32).is_err());
}
