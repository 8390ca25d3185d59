//! What holds for any text and any vocabulary. The seeds are fixed.

use lim_imatrix::gguf::{self, Gguf};
use lim_imatrix::text::Tokenizer;

use crate::samples::{PROSE, atoms, dice, jumble};
use crate::vocabularies::{
    LATEST_PRE_TOKENIZERS, NEWER_PRE_TOKENIZERS, PRE_TOKENIZERS, bpe, bpe_with, byte_id,
    every_kind, gemma4, load, spm,
};

/// A jumble with some bytes overwritten.
fn damaged_text(seed: u64) -> Vec<u8> {
    let (mut text, mut roll) = (jumble(seed, 60).into_bytes(), dice(seed));
    for _ in 0..seed % 3 * 10 {
        let at = roll(text.len());
        text[at] = roll(256) as u8;
    }
    text
}

#[test]
fn the_start_of_a_text_gives_the_first_ids_of_the_whole() {
    for (seed, (name, metadata)) in (0..).zip(every_kind()) {
        let tokenizer = load(&metadata);
        for case in 0..6 {
            let (text, parse_special) = (damaged_text(seed * 6 + case), case % 2 == 0);
            let whole = tokenizer.encode(&text, parse_special);
            assert!(
                whole
                    .iter()
                    .all(|&id| (id as usize) < tokenizer.vocab_len())
            );
            for len in 0..=text.len() {
                let start = tokenizer.encode_start(&text[..len], parse_special);
                assert!(
                    whole.starts_with(&start),
                    "{name}: {len} bytes of {}",
                    text.escape_ascii()
                );
            }
        }
        let text = PROSE.repeat(50);
        let settled = tokenizer.encode_start(text.as_bytes(), false).len();
        assert!(
            settled * 10 > tokenizer.encode(text.as_bytes(), false).len() * 9,
            "{name}"
        );
    }
}

#[test]
fn a_run_that_is_cut_by_its_length_waits_for_its_end() {
    for (name, run) in [
        ("tiny_aya", "1234٣".repeat(20)),
        ("superbpe", "12345".repeat(20)),
        ("jais-2", " ".repeat(12_000) + "\n"),
    ] {
        let tokenizer = load(&bpe(name));
        let text = format!("{PROSE}a{run}b");
        let whole = tokenizer.encode(text.as_bytes(), false);
        let before = tokenizer.encode(PROSE.as_bytes(), false).len();
        for len in text.len() - 12..text.len() {
            let start = tokenizer.encode_start(&text.as_bytes()[..len], false);
            assert!(whole.starts_with(&start), "{name}: {len} bytes");
            assert!((1..=before).contains(&start.len()), "{name}: {len} bytes");
        }
    }
}

#[test]
fn no_pre_tokenizer_loses_a_byte() {
    let text = jumble(5, 2000).replace("k>", "");
    let expected: Vec<_> = text.bytes().map(byte_id).collect();
    for name in PRE_TOKENIZERS
        .iter()
        .filter_map(|names| names.split(' ').next())
        .chain(NEWER_PRE_TOKENIZERS.split(' '))
        .chain(LATEST_PRE_TOKENIZERS.split(' '))
        .filter(|&name| !matches!(name, "sarvam-moe" | "domyn-small"))
    {
        assert!(
            load(&bpe_with(name, &[], &[])).encode(text.as_bytes(), false) == expected,
            "{name}"
        );
    }
}

/// With a quadratic step or recursion anywhere, this would not end.
#[test]
fn long_runs_of_one_character_are_tokenized() {
    let atoms = atoms();
    for (index, (name, metadata)) in every_kind().into_iter().enumerate() {
        let tokenizer = load(&metadata);
        for run in ["a", " ", atoms[index * 5 % atoms.len()]] {
            let text = run.repeat(100_000 / run.len());
            let count = tokenizer.encode(text.as_bytes(), true).len();
            assert!(
                (text.len() / 16..=text.len() + 3).contains(&count),
                "{name}: {count} of {run:?}"
            );
        }
    }
}

#[test]
fn a_damaged_vocabulary_is_refused_or_gives_ids_in_range() {
    let (mut roll, mut refused, mut used) = (dice(11), 0, 0);
    let small_bpe = bpe_with("viking", &["t h", "th e", "Ġ the"].map(String::from), &[]);
    for metadata in [small_bpe, spm(), gemma4()] {
        let mut intact = vec![];
        gguf::write(&mut intact, &metadata, &[]).unwrap();
        let values: Vec<_> = metadata.iter().collect();
        for seed in 0..150 {
            let mut bytes = intact.clone();
            bytes[roll(intact.len())] = roll(256) as u8;
            let mut damaged =
                Gguf::from_bytes(bytes).map_or_else(|_| metadata.clone(), |file| file.metadata);
            let (key, other) = (values[roll(values.len())].0, values[roll(values.len())].1);
            match roll(4) {
                0 => damaged.remove(key),
                1 => damaged.set(key, other.clone()),
                2 => damaged.set(key, u64::MAX >> roll(64)),
                _ => None,
            };
            let Ok(tokenizer) = Tokenizer::from_metadata(&damaged) else {
                refused += 1;
                continue;
            };
            let mut ids = tokenizer
                .encode(&damaged_text(seed), seed % 2 == 0)
                .into_iter()
                .chain(tokenizer.bos());
            assert!(ids.all(|id| (id as usize) < tokenizer.vocab_len()));
            used += 1;
        }
    }
    assert!(refused > 50 && used > 50, "{refused} refused, {used} used");
}
