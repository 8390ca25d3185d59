//! A damaged GGUF file is read or refused: no panic, no hang, and memory in proportion to its size.

#[path = "support/mod.rs"]
mod support;

use lim_imatrix::gguf::{Gguf, Metadata, TensorData, Value, header_len};
use lim_imatrix::quant::GgmlType;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use support::tiny::{Model, Tiny};

/// A record of about 40 bytes becomes a tensor, an index entry and two copies of its name.
const MEMORY_PER_BYTE: u64 = 16;
/// Room for an error and its backtrace.
const MEMORY_FOR_ANY_FILE: u64 = 32 << 10;

/// Lengths at which a careless reader overflows, loops or allocates.
const LENGTHS: [u64; 12] = [
    0,
    1,
    9,
    255,
    1 << 16,
    1 << 18,
    1 << 24,
    1 << 31,
    u32::MAX as u64,
    1 << 61,
    1 << 63,
    u64::MAX,
];

/// Every kind of value and record in under a kilobyte, so that most damage hits a length.
fn sample() -> Model {
    use Value::{Bool, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let mut metadata = Metadata::default();
    let scalars = [
        U8(1),
        I8(-2),
        U16(3),
        I16(-4),
        U32(5),
        I32(-6),
        U64(7),
        I64(-8),
        F32(0.5),
        F64(0.25),
    ];
    for (index, value) in scalars
        .into_iter()
        .chain([Bool(true), "text".into()])
        .enumerate()
    {
        metadata.set(
            format!("a{index}"),
            Value::from_iter([value.clone(), value.clone()]),
        );
        metadata.set(format!("s{index}"), value);
    }
    metadata.set("general.alignment", 32u32);
    let blocks = TensorData {
        name: "q".into(),
        shape: vec![32, 2],
        ty: GgmlType::Q8_0,
        bytes: vec![7; 68].into(),
    };
    let tensors = vec![
        TensorData::from_f32("v", &[3], [1.0; 3]),
        blocks,
        TensorData::from_f32("t", &[2; 4], [2.0; 16]),
    ];
    Model { metadata, tensors }
}

/// Reads `bytes`, and checks what every result must satisfy.
fn read(bytes: &[u8]) -> Option<Gguf> {
    let (copy, mut result) = (bytes.to_vec(), None);
    let memory = allocation_counter::measure(|| result = Some(Gguf::from_bytes(copy))).bytes_max;
    let limit = MEMORY_FOR_ANY_FILE + MEMORY_PER_BYTE * bytes.len() as u64;
    assert!(
        memory <= limit,
        "{memory} bytes of memory for a file of {}",
        bytes.len()
    );
    let file = match result.unwrap() {
        Ok(file) => file,
        Err(error) => {
            assert!(
                !format!("{error:#}").contains(char::is_control),
                "not one line: {error:#}"
            );
            return None;
        }
    };
    for tensor in file.tensors() {
        let rows: usize = tensor.shape[1..].iter().product();
        assert_eq!(
            tensor.data.bytes().len(),
            tensor.ty.row_bytes(tensor.shape[0]).unwrap() * rows
        );
    }
    assert!(
        file.tensors()
            .iter()
            .map(|tensor| tensor.data.bytes().len())
            .sum::<usize>()
            <= bytes.len()
    );
    for array in file
        .metadata
        .iter()
        .filter_map(|(_, value)| value.as_array())
    {
        assert!(array.len() <= bytes.len());
        assert_eq!(array.values().count(), array.len());
    }
    Some(file)
}

fn overwrite(bytes: &mut [u8], at: usize, with: &[u8]) {
    bytes[at..]
        .iter_mut()
        .zip(with)
        .for_each(|(byte, new)| *byte = *new);
}

#[test]
fn an_intact_file_reads_back_as_written() {
    for model in [
        sample(),
        Tiny::new("gemma4-moe").weights(GgmlType::Q8_0).build(),
    ] {
        let file = read(&model.bytes()).unwrap();
        assert_eq!(file.metadata, model.metadata);
        let found = file
            .tensors()
            .iter()
            .map(|t| (&t.name, &t.shape, t.ty, t.data.bytes()));
        assert!(
            found.eq(model
                .tensors
                .iter()
                .map(|t| (&t.name, &t.shape, t.ty, &t.bytes[..])))
        );
    }
}

#[test]
fn every_truncation_is_refused() {
    // The last tensor fills its alignment, so even the last byte matters.
    let bytes = sample().bytes();
    for len in 0..bytes.len() {
        assert!(
            read(&bytes[..len]).is_none(),
            "{len} of {} bytes",
            bytes.len()
        );
    }
}

#[test]
fn any_length_at_any_place_is_survived() {
    let model = sample();
    let header = header_len(
        &model.metadata,
        model.tensors.iter().map(|t| (&*t.name, &*t.shape)),
    );
    let (intact, mut outcomes) = (model.bytes(), [0, 0]);
    for at in 0..header {
        for (length, width) in LENGTHS
            .into_iter()
            .flat_map(|length| [(length, 4), (length, 8)])
        {
            let mut bytes = intact.clone();
            overwrite(&mut bytes, at, &length.to_le_bytes()[..width]);
            outcomes[usize::from(read(&bytes).is_some())] += 1;
        }
    }
    assert!(
        outcomes[0] > 1000 && outcomes[1] > 100,
        "refused and read: {outcomes:?}"
    );
}

#[test]
fn a_file_of_nothing_but_records_stays_within_the_limit() {
    let mut model = Model {
        metadata: Metadata::default(),
        tensors: vec![],
    };
    model.metadata.set("general.alignment", 1u32);
    model
        .tensors
        .extend((0..4097).map(|index| TensorData::from_f32(format!("{index:x}"), &[1], [0.0])));
    assert_eq!(read(&model.bytes()).unwrap().tensors().len(), 4097);
    model.tensors.clear();
    (0..4097).for_each(|index| drop(model.metadata.set(format!("{index:x}"), true)));
    assert_eq!(read(&model.bytes()).unwrap().metadata.iter().len(), 4098);
}

#[derive(Clone, Debug)]
enum Damage {
    Overwrite(Vec<u8>),
    Insert(Vec<u8>),
    Remove(usize),
    FlipBit(u8),
}

fn damage() -> impl Strategy<Value = Damage> {
    prop_oneof![
        vec(any::<u8>(), 1..9).prop_map(Damage::Overwrite),
        select(&LENGTHS).prop_map(|length| Damage::Overwrite(length.to_le_bytes().to_vec())),
        (0..45u8).prop_map(|type_id| Damage::Overwrite(vec![type_id])),
        vec(any::<u8>(), 1..9).prop_map(Damage::Insert),
        (1..17usize).prop_map(Damage::Remove),
        (0..8u8).prop_map(Damage::FlipBit),
    ]
}

proptest! {
    // PROPTEST_CASES raises the number for a longer search.
    #![proptest_config(ProptestConfig {
        cases: ProptestConfig::default().cases.max(4000),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn random_damage_is_survived(damages in vec((any::<Index>(), damage()), 1..5)) {
        let mut bytes = sample().bytes();
        for (place, damage) in damages {
            let at = place.index(bytes.len());
            match damage {
                Damage::Overwrite(with) => overwrite(&mut bytes, at, &with),
                Damage::Insert(new) => drop(bytes.splice(at..at, new)),
                Damage::Remove(len) => drop(bytes.drain(at..bytes.len().min(at + len))),
                Damage::FlipBit(bit) => bytes[at] ^= 1 << bit,
            }
        }
        read(&bytes);
    }

    #[test]
    fn noise_after_a_valid_start_is_survived(
        counts in [0..4u64, 0..4u64],
        noise in vec(prop_oneof![4 => Just(0u8), 2 => 0..13u8, 1 => any::<u8>()], 0..200),
    ) {
        read(&[&b"GGUF\x03\0\0\0"[..], &counts.map(u64::to_le_bytes).concat(), &noise].concat());
    }
}
