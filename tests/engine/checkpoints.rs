//! Checkpoints that must be refused, each with its reason and without a panic.

use crate::harness::{JOB, check_each};
use crate::released::{CHECKPOINT, FLAGS, folder_with_checkpoint};
use crate::support::random::Random;
use crate::support::released::{join_checkpoint, sealed, split_checkpoint};
use crate::support::tiny::{self, Tiny};

#[test]
fn one_of_another_job_is_refused_and_kept() {
    let folder = folder_with_checkpoint("chunks");
    folder.write("other.gguf", Tiny::new("mixtral").seed(2).build().bytes());
    folder.write("other.txt", tiny::text(2, 4 * 64 + 10));
    let differences = [
        (format!("{JOB} {FLAGS} -m other.gguf"), "different model"),
        (
            format!("{JOB} {FLAGS} --override-kv llama.expert_used_count=int:1"),
            "different model",
        ),
        (
            format!("-m model.gguf -f other.txt -c 64 {FLAGS}"),
            "different text",
        ),
        (format!("{JOB} {FLAGS} --chunks 3"), "choice of chunks"),
        (format!("{JOB} {FLAGS} -c 32"), "chunk size"),
        (format!("{JOB} {FLAGS} --precision f32"), "precision"),
        (format!("{JOB} {FLAGS} --shard 1/2"), "shard"),
        (format!("{JOB} {FLAGS} --rope-freq-base 500"), "RoPE"),
        (format!("{JOB} {FLAGS} --no-ppl"), "perplexity"),
        (format!("{JOB} {FLAGS} --probe-effort 2"), "--sensitivity"),
    ];
    check_each(differences, |(args, cause)| {
        folder.refuses(
            &format!("{args} --resume"),
            &["cannot resume", cause, "stays whole"],
        )
    });
    folder.job("").says(&[CHECKPOINT, "is kept"]);
    folder.job(&format!("{FLAGS} --resume")).says(&["resuming"]);
}

#[test]
fn a_dry_run_shows_what_is_left_and_changes_nothing() {
    let folder = folder_with_checkpoint("probes");
    let before = (folder.files(), folder.read(CHECKPOINT));
    assert!(
        folder
            .job(&format!("{FLAGS} --dry-run"))
            .stdout
            .contains("waves: 1 ")
    );
    let plan = folder.job(&format!("{FLAGS} --dry-run --resume")).stdout;
    assert!(
        plan.contains("waves: 0 ") && plan.contains("2 chunks of 2 are done"),
        "{plan}"
    );
    let percent = plan
        .split("% of the probing")
        .next()
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap();
    assert!(
        (1..100).contains(&percent.parse::<u32>().unwrap()),
        "{plan}"
    );
    folder
        .job("--dry-run --resume")
        .says(&["warning", "would fail", "cannot resume"]);
    assert!((folder.files(), folder.read(CHECKPOINT)) == before);
}

#[test]
fn a_damaged_or_newer_one_is_refused() {
    let folder = folder_with_checkpoint("chunks");
    let good = folder.read(CHECKPOINT);
    let changed = |place: usize| {
        let mut bytes = good.clone();
        bytes[place] ^= 2;
        bytes
    };
    let cut =
        [0, 5, 30, good.len() / 2, good.len() - 1].map(|len| (good[..len].to_vec(), "damaged"));
    let flipped =
        [0, 13, 40, good.len() / 2, good.len() - 1].map(|place| (changed(place), "damaged"));
    for (bytes, cause) in cut
        .into_iter()
        .chain(flipped)
        .chain([(sealed(changed(9)), "version 515")])
    {
        folder.write(CHECKPOINT, bytes);
        folder.refuses(
            &format!("{JOB} {FLAGS} --resume"),
            &["cannot resume", cause],
        );
    }
}

#[test]
fn no_header_causes_a_panic() {
    const NUMBERS: [&str; 7] = [
        "0",
        "1",
        "3",
        "100",
        "-1",
        "4611686018427387904",
        "18446744073709551615",
    ];
    let rounds = crate::fuzz_rounds(40);
    let numbers =
        regex::Regex::new(r#""(chunks|count|layer|rows|samples|weight|mean|error)":([0-9.e-]+)"#)
            .unwrap();
    for stage in ["chunks", "probes"] {
        let folder = folder_with_checkpoint(stage);
        let good = folder.read(CHECKPOINT);
        let (header, arrays) = split_checkpoint(&good);
        let header = str::from_utf8(header).unwrap();
        // Sizes matter more than the many statistics, so each key is as likely as any other.
        let mut by_key = std::collections::BTreeMap::<_, Vec<_>>::new();
        numbers.captures_iter(header).for_each(|found| {
            by_key
                .entry(found[1].to_owned())
                .or_default()
                .push(found.get(2).unwrap().range())
        });
        let (places, mut random, mut refused) = (
            Vec::from_iter(by_key.into_values()),
            Random::new(1, stage),
            0,
        );
        for _ in 0..rounds {
            let (mut header, places) = (header.to_owned(), &places[random.below(places.len())]);
            header.replace_range(
                places[random.below(places.len())].clone(),
                NUMBERS[random.below(NUMBERS.len())],
            );
            folder.write(CHECKPOINT, join_checkpoint(header.as_bytes(), arrays));
            let run = folder.run(&format!("{JOB} {FLAGS} --resume"));
            assert!(matches!(run.code, Some(0 | 1)), "{header}\n{run}");
            refused += usize::from(run.code == Some(1));
        }
        assert!(refused > 0);
    }
}
