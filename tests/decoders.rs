//! Every decoder against the `gguf` package, llama.cpp and ik_llama.cpp. The scripts in `data/decoders`
//! record their output.

use lim_imatrix::quant::{Decoder, Dialect, GgmlType, StoredRows};
use sha2::{Digest, Sha256};

/// Per type: its name, the hash of all values, and the first values.
const EXPECTED: &str = concat!(
    include_str!("data/decoders/expected.txt"),
    include_str!("data/decoders/expected_ik.txt")
);
/// Enough to draw each of the 2,048 points of the largest grid 16 times on average.
const VALUES: usize = 1 << 18;
const WIDTH: usize = 1024;
/// No build of ik_llama.cpp at hand has these, so they are compared with its formulas, written out value by value.
const SIXTEEN_ROWS: [GgmlType; 3] = [
    GgmlType::IQ3_KS_R16,
    GgmlType::IQ4_KS_R16,
    GgmlType::IQ5_KS_R16,
];

fn random_bytes(len: usize) -> Vec<u8> {
    (0u32..)
        .flat_map(|counter| Sha256::digest(counter.to_le_bytes()))
        .take(len)
        .collect()
}

/// Decodes all rows at once.
fn decode(ty: GgmlType, bytes: &[u8]) -> Vec<f32> {
    let rows = bytes.len() / ty.row_bytes(WIDTH).unwrap();
    let mut values = vec![7.0; rows * WIDTH];
    StoredRows::new(Decoder::new(ty).unwrap(), bytes, WIDTH).decode(0..rows, 0..WIDTH, &mut values);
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
    assert_eq!(
        decodable_types().count(),
        EXPECTED.lines().count() + SIXTEEN_ROWS.len()
    );
    for line in EXPECTED.lines() {
        let fields: Vec<_> = line.split(' ').collect();
        let ty = GgmlType::from_name(fields[0]).unwrap();
        let values = decode(ty, &stream[..VALUES / WIDTH * ty.row_bytes(WIDTH).unwrap()]);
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

/// The scale times the level of a block's row `r` and column `j`.
fn in_sixteen_rows(ty: GgmlType, block: &[u8], r: usize, j: usize) -> [f32; 2] {
    const IQ3: [i8; 8] = [-63, -40, -23, -10, 1, 13, 28, 47];
    const IQ4: [i8; 16] = [
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    ];
    const IQ5: [i8; 32] = [
        -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6, -1, 5,
        11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
    ];
    let bits =
        |byte: usize, from: usize, len: usize| usize::from(block[byte]) >> from & ((1 << len) - 1);
    let lane = 4 * r + j % 4;
    if ty == GgmlType::IQ3_KS_R16 {
        let scale = bits(4 + r % 8, r / 8 * 4, 4) + 16 * bits(r / 8, r % 8, 1);
        let code =
            bits(12 + 64 * (j / 16) + lane, j / 4 % 4 * 2, 2) + 4 * bits(140 + lane, j / 4, 1);
        let shift = 4 * bits(2 + r / 8, r % 8, 1) as i8;
        return [scale as f32 - 16.0, (IQ3[code] + shift).into()];
    }
    let nibble = bits(16 + 64 * (j % 16 / 4) + lane, j / 16 * 4, 4);
    let level = match ty {
        GgmlType::IQ4_KS_R16 => IQ4[nibble] + 4 * bits(r, 0, 1) as i8,
        _ => IQ5[nibble + 16 * bits(272 + lane, j / 4, 1)] + 2 * bits(r, 0, 1) as i8,
    };
    [f32::from(block[r] & 254) - 127.0, level.into()]
}

#[test]
fn groups_of_sixteen_rows_follow_their_formulas() {
    // Three blocks of IQ3_KS_R16 leave 12 bytes of padding.
    for (ty, (block_bytes, group_bytes)) in
        SIXTEEN_ROWS
            .into_iter()
            .zip([(204, 688), (272, 880), (336, 1072)])
    {
        assert_eq!(16 * ty.row_bytes(96).unwrap(), group_bytes);
        let bytes = random_bytes(4 * group_bytes);
        let mut found = vec![7.0; 64 * 96];
        StoredRows::new(Decoder::new(ty).unwrap(), &bytes, 96).decode(0..64, 0..96, &mut found);
        let value = |index: usize| {
            let (row, column) = (index / 96, index % 96);
            let group = &bytes[row / 16 * group_bytes..];
            let unit = f32::from_le_bytes(group.as_chunks().0[row % 16]);
            let [scale, level] = in_sixteen_rows(
                ty,
                &group[64 + column / 32 * block_bytes..],
                row % 16,
                column % 32,
            );
            unit * scale * level
        };
        let expected = Vec::from_iter((0..found.len()).map(value));
        assert!(
            canonical_bytes(&found) == canonical_bytes(&expected),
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
fn any_rows_and_blocks_at_any_alignment_have_the_values_of_the_whole() {
    for ty in decodable_types() {
        let bytes = random_bytes(32 * ty.row_bytes(WIDTH).unwrap());
        let all = decode(ty, &bytes);
        let block = ty.block_len();
        for (offset, rows, columns) in [
            (1, 0..0, 0..WIDTH),
            (1, 3..4, 0..block),
            (2, 5..19, block..WIDTH - block),
            (3, 31..32, 256..WIDTH),
        ] {
            let shifted = [&vec![0; offset][..], &bytes].concat();
            let stored = StoredRows::new(Decoder::new(ty).unwrap(), &shifted[offset..], WIDTH);
            let mut found = vec![7.0; rows.len() * columns.len()];
            stored.decode(rows.clone(), columns.clone(), &mut found);
            let expected: Vec<f32> = rows
                .flat_map(|row| all[row * WIDTH..][columns.clone()].to_vec())
                .collect();
            assert_eq!(canonical_bytes(&found), canonical_bytes(&expected), "{ty}");
        }
    }
}

#[test]
fn the_bytes_of_rows_are_their_whole_groups() {
    // A row of IQ4_KS has 4 + 136 bytes.
    for (ty, expected) in [(GgmlType::IQ4_KS, 5..9), (GgmlType::IQ4_KS_R4, 4..12)] {
        let stored = StoredRows::new(Decoder::new(ty).unwrap(), &[0; 16 * 140], 256);
        assert_eq!(
            stored.byte_range(5..9),
            expected.start * 140..expected.end * 140
        );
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
    assert!(Decoder::new(GgmlType::Q4_0_4X4).is_err() && Decoder::new(GgmlType::I32).is_err());
}
