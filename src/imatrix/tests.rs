use std::fs;

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::gguf::{Gguf, MAGIC};

const FORMATS: [Format; 2] = [Format::Dat, Format::Gguf];
const ROUTER: &str = "blk.0.ffn_gate_inp.weight";
const EXPERTS: &str = "blk.0.ffn_up_exps.weight";

fn entry(sums: &[f64], counts: &[u64]) -> Entry {
    Entry::new(sums.to_vec(), counts.to_vec())
}

fn imatrix<'a>(entries: impl IntoIterator<Item = (&'a str, Entry)>) -> Imatrix {
    let entries = entries
        .into_iter()
        .map(|(name, entry)| (name.to_owned(), entry))
        .collect();
    Imatrix {
        entries,
        datasets: vec!["a.txt".into()],
        chunk_size: 4,
        chunk_count: 2,
        ..Imatrix::default()
    }
}

fn model(name: &str) -> ModelId {
    ModelId {
        lineage: Some(name.into()),
        norms: Some(format!("norms of {name}")),
    }
}

/// Makes three experts of width two, the second unseen.
fn mixture() -> Imatrix {
    let experts = entry(&[12., 3., 0., 0., 5., 1.], &[6, 0, 2]);
    let digests = vec![Some(u64::MAX), None];
    let run = RunRecord {
        text: "t".into(),
        job: "j".into(),
        job_chunks: 0..9,
        share: 3..6,
        digests,
    };
    let provenance = Provenance {
        runs: vec![run],
        files: vec!["f".into()],
    };
    Imatrix {
        model: model("m1"),
        provenance,
        ..imatrix([(ROUTER, entry(&[16., 4.], &[8])), (EXPERTS, experts)])
    }
}

fn encoded(imatrix: &Imatrix, format: Format) -> Vec<u8> {
    let mut bytes = vec![];
    imatrix.encode(&mut bytes, format).unwrap();
    bytes
}

fn parsed(bytes: &[u8]) -> Result<Imatrix> {
    let imatrix = match bytes.starts_with(MAGIC) {
        true => gguf::read(&Gguf::from_bytes(bytes.to_vec())?, 4)?.imatrix,
        false => dat::read(bytes, 4)?,
    };
    imatrix.check_entries().map(|()| imatrix)
}

/// Makes a `.dat` file as the other programs write it, from names, calls and means.
fn peer_dat(entries: &[(&str, i32, &[f32])]) -> Vec<u8> {
    let mut bytes = (entries.len() as i32).to_le_bytes().to_vec();
    for &(name, calls, means) in entries {
        bytes.extend(
            (name.len() as i32)
                .to_le_bytes()
                .into_iter()
                .chain(name.bytes()),
        );
        bytes.extend(
            [calls, means.len() as i32]
                .into_iter()
                .flat_map(i32::to_le_bytes),
        );
        bytes.extend(
            means
                .iter()
                .flat_map(|mean| (mean * calls.max(1) as f32).to_le_bytes()),
        );
    }
    [&bytes[..], b"\x02\0\0\0\x05\0\0\0a.txt"].concat()
}

/// Returns the means that a quantizer takes from our file.
fn quantizer_means(imatrix: &Imatrix, format: Format, name: &str) -> Vec<f32> {
    let bytes = encoded(imatrix, format);
    let floats = |bytes: &[u8]| {
        bytes
            .as_chunks()
            .0
            .iter()
            .map(|&x| f32::from_le_bytes(x))
            .collect::<Vec<_>>()
    };
    let len = imatrix.entries[name].sums.len();
    let (values, divisors) = if format == Format::Gguf {
        let file = Gguf::from_bytes(bytes).unwrap();
        let tensor = |suffix| {
            floats(
                file.tensor(&format!("{name}.{suffix}"))
                    .unwrap()
                    .data
                    .bytes(),
            )
        };
        (tensor("in_sum2"), tensor("counts"))
    } else {
        let at = bytes
            .windows(name.len())
            .position(|window| window == name.as_bytes())
            .unwrap()
            + name.len();
        let calls = i32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
        (floats(&bytes[at + 8..][..4 * len]), vec![calls as f32])
    };
    let divisor = |index: usize| divisors[index * divisors.len() / len];
    (0..len)
        .map(|index| {
            if divisor(index) > 0. {
                values[index] / divisor(index)
            } else {
                1.
            }
        })
        .collect()
}

fn assert_close(found: &Imatrix, expected: &Imatrix) {
    assert!(found.entries.keys().eq(expected.entries.keys()));
    for (found, expected) in found.entries.values().zip(expected.entries.values()) {
        assert_eq!(
            (&found.counts, found.sums.len()),
            (&expected.counts, expected.sums.len())
        );
        for (found, expected) in found.sums.iter().zip(expected.sums.iter()) {
            assert!(
                (found - expected).abs() <= 2e-7 * expected,
                "{found} is not {expected}"
            );
        }
    }
}

#[test]
fn our_dat_file_starts_with_the_bytes_that_llama_cpp_writes() {
    let expected = peer_dat(&[
        (ROUTER, 2, &[2., 0.5]),
        (EXPERTS, 2, &[2., 0.5, 1., 1., 2.5, 0.5]),
    ]);
    let bytes = encoded(&mixture(), Format::Dat);
    assert_eq!(bytes[..expected.len()], expected);
    assert!(bytes[expected.len()..].starts_with(b"LIMIMATX\x02\0\0\0"));
}

#[test]
fn files_keep_everything_but_folders_and_are_read_by_content() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("misnamed.gguf");
    let datasets = ["/home/me/a.txt", r"C:\texts\b.txt", "a.txt"]
        .map(String::from)
        .to_vec();
    for format in FORMATS {
        let warnings = Imatrix {
            datasets: datasets.clone(),
            ..mixture()
        }
        .write(&path, format)
        .unwrap();
        assert!(
            matches!(&warnings[..], [only] if only.starts_with("1 of the 3 expert matrices in blk.0."))
        );
        let expected = Imatrix {
            datasets: vec!["a.txt".into(), "b.txt".into()],
            ..mixture()
        };
        assert_eq!(Imatrix::read(&path, 512).unwrap(), expected);
        assert_eq!(
            quantizer_means(&expected, format, EXPERTS),
            [2., 0.5, 1., 1., 2.5, 0.5]
        );
        let before = fs::read(&path).unwrap();
        assert!(
            imatrix([(ROUTER, entry(&[f64::NAN], &[1]))])
                .write(&path, format)
                .is_err()
        );
        assert_eq!(fs::read(&path).unwrap(), before);
    }
}

#[test]
fn a_dead_block_gets_a_floor_that_is_not_read_back() {
    let sums = |dead: usize| {
        (0..64)
            .map(|column| if column < dead { 0. } else { 3. })
            .collect::<Vec<_>>()
    };
    let original = imatrix([
        ("dead", entry(&sums(20), &[7])),
        ("sparse", entry(&sums(3), &[7])),
    ]);
    assert!(matches!(&stored::warnings(&original)[..], [only] if only.contains(" in dead; ")));
    for format in FORMATS {
        assert!(
            quantizer_means(&original, format, "dead")[..20]
                .iter()
                .all(|&mean| mean > 0. && mean < 1e-11)
        );
        assert_eq!(quantizer_means(&original, format, "sparse")[0], 0.);
        assert_close(&parsed(&encoded(&original, format)).unwrap(), &original);
    }
}

#[test]
fn huge_sums_and_counts_keep_their_means() {
    let original = imatrix([
        ("huge", entry(&[1e42, 3e6, 0., 0.], &[1_000_000, 0])),
        ("long", entry(&[1e9], &[(1 << 40) + 1])),
    ]);
    let beyond = imatrix([("beyond", entry(&[1e60, 16.], &[8]))]);
    assert!(stored::warnings(&beyond)[0].contains("beyond exceeds the range of f32"));
    for format in FORMATS {
        let means = quantizer_means(&original, format, "huge");
        assert!(
            (means[0] / 1e36 - 1.).abs() < 1e-6 && means[1..] == [3., 1., 1.],
            "{means:?}"
        );
        assert_close(&parsed(&encoded(&original, format)).unwrap(), &original);
        assert_eq!(quantizer_means(&beyond, format, "beyond"), [f32::MAX, 2.]);
    }
}

#[test]
fn a_peers_dat_file_merges_without_its_neutral_values() {
    let peer =
        |means: &[f32]| parsed(&peer_dat(&[(ROUTER, 3, &[1., 2.]), (EXPERTS, 1, means)])).unwrap();
    let (first, second) = (
        peer(&[1., 1., 3., 4., 1., 2.]),
        peer(&[5., 6., 1., 1., 1., 4.]),
    );
    for (one, another, expected) in [
        (
            &first,
            &mixture(),
            entry(&[12., 3., 12., 16., 9., 9.], &[6, 4, 6]),
        ),
        (
            &first,
            &second,
            entry(&[20., 24., 12., 16., 8., 24.], &[4, 4, 8]),
        ),
    ] {
        for (one, another) in [(one, another), (another, one)] {
            let mut merged = one.clone();
            merged.merge(another).unwrap();
            assert_eq!(merged.entries[EXPERTS], expected);
            assert_eq!((merged.chunk_count, merged.datasets.len()), (4, 1));
        }
    }
}

#[test]
fn different_models_are_refused_and_nothing_changes() {
    let changed = |name: &str, entry: Entry| {
        let mut other = Imatrix {
            model: ModelId::default(),
            ..mixture()
        };
        other.entries.insert(name.into(), entry);
        other
    };
    for (other, cause) in [
        (
            Imatrix {
                model: model("m2"),
                ..mixture()
            },
            "fingerprints",
        ),
        (
            changed(EXPERTS, entry(&[1.; 9], &[1; 3])),
            "6 values in one and 9",
        ),
        (
            changed(EXPERTS, entry(&[1.; 6], &[1; 2])),
            "3 experts in one and 2",
        ),
        (
            changed("blk.1.ffn_up_exps.weight", entry(&[1.], &[1])),
            "only one has blk.1.",
        ),
        (
            changed("blk.0.attn_qkv.weight", entry(&[1.], &[1])),
            "only one has blk.0.attn_qkv",
        ),
    ] {
        let mut merged = mixture();
        let message = merged.merge(&other).unwrap_err().to_string();
        assert!(
            message.contains("different models") && message.contains(cause),
            "{message}"
        );
        assert_eq!(merged, mixture());
    }
    for optional in [
        "output.weight",
        "blk.0.ffn_gate_exps.weight",
        "blk.0.ffn_gate.weight",
    ] {
        let mut merged = mixture();
        merged
            .merge(&changed(optional, entry(&[2.], &[1])))
            .unwrap();
        assert_eq!((merged.entries.len(), merged.model), (3, model("m1")));
    }
}

#[test]
fn layouts_of_a_peers_model_merge_and_each_entry_gets_all_the_tokens() {
    let (gate, fused) = (
        "blk.0.ffn_gate_exps.weight",
        "blk.0.ffn_gate_up_exps.weight",
    );
    let of =
        |names: &[&str], sum: f64| imatrix(names.iter().map(|&name| (name, entry(&[sum], &[4]))));
    let mut merged = of(&[ROUTER, EXPERTS, gate], 1.0);
    let other = [
        ROUTER,
        fused,
        "blk.0.attn_k_b.weight (reshaped)",
        "blk.1.nextn.eh_proj.weight",
        "blk.1.attn_q.weight",
    ];
    merged.merge(&of(&other, 2.0)).unwrap();
    for name in [ROUTER, EXPERTS, gate, fused] {
        assert_eq!(merged.entries[name], entry(&[3.0], &[8]), "{name}");
    }
}

#[test]
fn pooled_heads_weigh_by_their_tokens_however_a_program_counts_them() {
    let (latent, pooled) = ("blk.0.attn_kv_a_mqa.weight", "blk.0.attn_v_b.weight");
    let ours = imatrix([
        (latent, entry(&[8.], &[8])),
        (pooled, entry(&[32.], &[4 * 8])),
    ]);
    let ik = parsed(&peer_dat(&[(latent, 2, &[1.]), (pooled, 2, &[3.])])).unwrap();
    for (one, another) in [(&ours, &ik), (&ik, &ours)] {
        let mut merged = one.clone();
        merged.merge(another).unwrap();
        assert_eq!(quantizer_means(&merged, Format::Dat, pooled), [2.]);
    }
}

#[test]
fn a_cut_file_is_refused_unless_it_ends_where_a_peers_may() {
    let bytes = encoded(&mixture(), Format::Dat);
    let trailer_end = bytes
        .windows(8)
        .position(|window| window == b"LIMIMATX")
        .unwrap();
    let readable: Vec<_> = (0..bytes.len())
        .filter(|&len| parsed(&bytes[..len]).is_ok())
        .collect();
    assert_eq!(readable, [trailer_end - 13, trailer_end]);
}

#[test]
fn bad_files_get_their_cause() {
    let mut newer = encoded(&mixture(), Format::Dat);
    let at = newer
        .windows(8)
        .position(|window| window == b"LIMIMATX")
        .unwrap();
    newer[at + 8] = 4;
    let mut model = vec![];
    crate::gguf::write(&mut model, &Default::default(), &[]).unwrap();
    for (bytes, cause) in [
        (newer, "upgrade"),
        (model, "without an importance matrix"),
        (b"Once upon a time".to_vec(), "not an importance matrix"),
        (
            b"version https://git-lfs.github.com/spec/v1".to_vec(),
            "Git LFS pointer",
        ),
        (
            peer_dat(&[("a", 1, &[f32::INFINITY])]),
            "a holds NaN or infinity",
        ),
        (peer_dat(&[("a", 1, &[-1.])]), "a holds a negative value"),
        (peer_dat(&[("a", 1, &[])]), "a has 0 values"),
        (
            peer_dat(&[("a", 1, &[1.]), ("a", 1, &[1.])]),
            "a appears twice",
        ),
        (
            peer_dat(&[("a", 1, &[1.]), ("\x1b[2J", 1, &[1.])]),
            "not printable",
        ),
        // Another program's format, with counts and lengths of 64 bits.
        (
            [&1u64.to_le_bytes()[..], &8u64.to_le_bytes(), b"layers.0"].concat(),
            "not an importance matrix in",
        ),
    ] {
        let message = format!("{:#}", parsed(&bytes).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn shards_in_any_formats_merge_to_the_single_run(
        shards in prop::collection::vec(
            (0..2usize, prop::collection::vec((prop_oneof![Just(0), 0..50_000_000u64], 1e-6..1e6), 4)),
            1..5,
        ),
    ) {
        let (mut merged, mut whole) = (Imatrix::default(), entry(&[0.; 4], &[0; 4]));
        for (format, experts) in &shards {
            let (counts, sums): (Vec<_>, Vec<_>) = experts.iter().map(|&(n, mean)| (n, n as f64 * mean)).unzip();
            for expert in 0..4 {
                whole.sums_mut()[expert] += sums[expert];
                whole.counts[expert] += counts[expert];
            }
            let shard = imatrix([(EXPERTS, Entry::new(sums, counts))]);
            merged.merge(&parsed(&encoded(&shard, FORMATS[*format])).unwrap()).unwrap();
        }
        assert_close(&merged, &imatrix([(EXPERTS, whole)]));
        assert_eq!(merged.chunk_count as usize, 2 * shards.len());
    }

    #[test]
    fn a_damaged_file_is_refused_or_usable_and_small(
        format in 0..2usize,
        edits in prop::collection::vec(
            (any::<prop::sample::Index>(), prop_oneof![any::<u8>(), Just(0), Just(0x7f), Just(0xff)], 1..5usize),
            1..4,
        ),
    ) {
        let mut bytes = encoded(&mixture(), FORMATS[format]);
        for (at, byte, run) in edits {
            let at = at.index(bytes.len());
            bytes.iter_mut().skip(at).take(run).for_each(|old| *old = byte);
        }
        let mut read = None;
        let peak = allocation_counter::measure(|| read = parsed(&bytes).ok()).bytes_max;
        // Values double in size. The rest is the maps' first nodes, or an error with its backtrace.
        assert!(peak < 4 * bytes.len() as u64 + (16 << 10), "{peak}");
        if let Some(mut found) = read {
            found.merge(&found.clone()).unwrap();
            let _ = mixture().merge(&found);
            stored::warnings(&found);
            found.provenance.flaws();
            for format in FORMATS {
                assert!(found.statistics(format).iter().all(|row| row.total.is_finite() && row.len > 0));
                assert_eq!(parsed(&encoded(&found, format)).unwrap().entries.len(), found.entries.len());
            }
        }
    }
}
