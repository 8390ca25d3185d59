//! Decoding rate of each weight type, in values per second, with the build's baseline instruction
//! set.

use divan::counter::ItemsCount;
use divan::{Bencher, black_box};
use lim_imatrix::quant::{Decoder, GgmlType};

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
    let decoder = Decoder::new(ty).unwrap();
    // Wherever a scale falls, these bytes make it a normal number, as in real weights.
    let bytes: Vec<u8> = (0..ty.row_bytes(ROW_LEN).unwrap())
        .map(|at| 0x20 + (at * 37 % 61) as u8)
        .collect();
    let mut out = vec![0.0; ROW_LEN];
    bencher
        .counter(ItemsCount::new(ROW_LEN))
        .bench_local(|| decoder.decode(black_box(&bytes), black_box(&mut out)));
}
