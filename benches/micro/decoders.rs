//! Decoding rate of each weight type, in values per second, with the build's baseline instruction
//! set.

use divan::counter::ItemsCount;
use divan::{Bencher, black_box};
use lim_imatrix::quant::{Decoder, GgmlType, StoredRows};

/// A row of DeepSeek-V3.
const ROW_LEN: usize = 7168;

fn types() -> impl Iterator<Item = GgmlType> {
    GgmlType::ALL
        .iter()
        .copied()
        .filter(|&ty| Decoder::new(ty).is_ok())
}

#[divan::bench(args = types())]
fn row(bencher: Bencher, ty: GgmlType) {
    let rows = ty.group_rows();
    // Wherever a scale falls, these bytes make it a normal number, as in real weights.
    let bytes: Vec<u8> = (0..rows * ty.row_bytes(ROW_LEN).unwrap())
        .map(|at| 0x20 + (at * 37 % 61) as u8)
        .collect();
    let stored = StoredRows::new(Decoder::new(ty).unwrap(), &bytes, ROW_LEN);
    let mut out = vec![0.0; rows * ROW_LEN];
    bencher
        .counter(ItemsCount::new(out.len()))
        .bench_local(|| black_box(stored).decode(0..rows, 0..ROW_LEN, black_box(&mut out)));
}
