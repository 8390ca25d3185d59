//! `quantize` through the real binary, on tiny models.

use std::fs;

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::GgmlType;

use crate::bad_chunks::{spoilt, text_of};
use crate::harness::{Folder, JOB, Run, check_each, native};
use crate::smallest_limit_of;
use crate::support::tiny::{self, Tiny};

const ONE_FILE: &str = "--size Q4_1 -o out.gguf";

fn command(flags: &str) -> String {
    format!("quantize {JOB} --probe-effort 0.01 {flags}")
}

fn folder_for(model: Tiny, chunks: usize) -> Folder {
    let folder = Folder::with(&model.build());
    folder.write("text.txt", tiny::text_of_few_letters(1, chunks * 64 + 10));
    folder
}

#[track_caller]
fn quantize(folder: &Folder, flags: &str) -> Run {
    folder.run(&command(flags)).succeeded()
}

fn open(folder: &Folder, name: &str) -> Gguf {
    Gguf::open(&folder.path(name)).unwrap()
}

fn weights(folder: &Folder, name: &str) -> Vec<Vec<u8>> {
    let file = open(folder, name);
    file.tensors()
        .iter()
        .map(|tensor| tensor.data.bytes().to_vec())
        .collect()
}

/// The number after the first `words` in a text.
fn number_after(text: &str, words: &str) -> f64 {
    let (_, rest) = text.split_once(words).unwrap_or_else(|| panic!("{text}"));
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn every_kind_of_model_gets_its_size_and_is_no_worse_than_plain_rounding() {
    let shares = std::cell::RefCell::new(vec![]);
    check_each(tiny::cases(), |case| {
        let folder = folder_for(Tiny::new(case), 8);
        let run = quantize(&folder, &format!("{ONE_FILE} -t 1"));
        assert!(
            folder.read("out.gguf").len() as f64 <= number_after(&run.stderr, "iB ("),
            "{run}"
        );
        assert_eq!(folder.files(), ["model.gguf", "out.gguf", "text.txt"]);
        shares
            .borrow_mut()
            .push(number_after(&run.stdout, "out.gguf: "));
    });
    let mut shares = shares.into_inner();
    shares.sort_by(f64::total_cmp);
    assert!(
        shares[shares.len() / 2] < 0.6 && shares[shares.len() - 1] <= 1.0,
        "{shares:?}"
    );
}

/// The embedding's error is the only one that matters here, and only later weights can make up for it.
#[test]
fn later_layers_make_up_for_earlier_errors_and_the_file_still_counts_as_the_bases() {
    let folder = folder_for(Tiny::new("llama"), 24);
    let flags = "--types q8_0 --pin token_embd=q4_0 -o out.gguf";
    let refusal = folder.run(&command(&format!("{flags} --bpw 1"))).stderr;
    let size = number_after(&refusal, "feasible range is ");
    let run = quantize(&folder, &format!("{flags} --size {size}"));
    assert!(number_after(&run.stdout, "out.gguf: ") < 0.8, "{run}");
    let judged = folder
        .run(&format!("evaluate {JOB} --chunks 1 out.gguf"))
        .succeeded();
    assert!(!judged.stderr.contains("not made from"), "{judged}");
}

#[test]
fn a_file_that_does_not_gain_keeps_plain_rounding() {
    let mut base = Tiny::new("llama").build();
    // Nothing reads this attention, so its new codes change no logit.
    base.edit("blk.0.attn_output.weight", |weights| weights.fill(0.0));
    let folder = Folder::with(&base);
    let flags = "--types f32 --pin blk.0.attn_v=q4_0 -o out.gguf";
    let refusal = folder.run(&command(&format!("{flags} --bpw 1"))).stderr;
    let size = number_after(&refusal, "feasible range is ");
    let run = quantize(&folder, &format!("{flags} --size {size}"));
    run.says(&["warning", "keeps plain rounding"]);
    // Only plain rounding gives every weight its nearest level.
    let name = "blk.0.attn_v.weight";
    let [old, new] = [base, tiny::Model::read(&folder.path("out.gguf"))].map(|model| {
        let mut values = vec![];
        model
            .decoded()
            .edit(name, |weights| values = weights.to_vec());
        values
    });
    for (old, new) in old.chunks(32).zip(new.chunks(32)) {
        let distance = |weight: &f32, level: &f32| (weight - level).abs();
        let is_nearest = |(weight, own)| {
            new.iter()
                .all(|level| distance(weight, own) <= distance(weight, level) + 1e-6)
        };
        assert!(old.iter().zip(new).all(is_nearest));
    }
}

#[test]
fn a_folder_gets_each_size_the_imatrix_the_report_and_a_card() {
    let folder = folder_for(Tiny::new("mixtral"), 12);
    fs::rename(folder.path("model.gguf"), folder.path("Tiny-F32.gguf")).unwrap();
    let [model, text] =
        ["Tiny-F32.gguf", "text.txt"].map(|name| folder.path(name).display().to_string());
    let job = format!("quantize -m {model} -f {text} -c 64 --probe-effort 0.01 -o out");
    folder.run(&format!("{job} --size Q4_1,Q5_1")).succeeded();
    let names = || {
        let files = folder.path("out").read_dir().unwrap();
        let mut names =
            Vec::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    };
    assert_eq!(
        names(),
        [
            "Tiny-Q4_1.gguf",
            "Tiny-Q5_1.gguf",
            "card.md",
            "card.svg",
            "imatrix.gguf",
            "report.json"
        ]
    );
    let private = folder.path("").display().to_string();
    for name in names() {
        assert!(
            !String::from_utf8_lossy(&folder.read(&format!("out/{name}"))).contains(&private),
            "{name}"
        );
    }
    let keys = open(&folder, "out/Tiny-Q5_1.gguf").metadata;
    assert_eq!(keys.usize("general.file_type").unwrap(), Some(9));
    assert_eq!(
        keys.usize("quantize.imatrix.chunks_count").unwrap(),
        Some(10)
    );
    let card = String::from_utf8(folder.read("out/card.md")).unwrap();
    assert!(
        card.contains("| Tiny-Q4_1.gguf |") && card.contains("on 62 tokens of text.txt"),
        "{card}"
    );

    assert!(
        card.contains("| Mean KLD, 8-bit activations |") && card.contains("2 held-out chunks"),
        "{card}"
    );

    // The folder's own report spares the probes, and a size alone gives what it gave beside another.
    let first = folder.read("out/Tiny-Q5_1.gguf");
    let again = folder
        .run(&format!("{job} --size Q5_1 --report out/report.json"))
        .succeeded();
    assert!(!again.stderr.contains("probing") && folder.read("out/Tiny-Q5_1.gguf") == first);
    for name in ["card.md", "Tiny-Q5_1.gguf"] {
        folder.write(&format!("out/{name}"), "mine");
        folder.refuses(&format!("{job} --size Q5_1"), &[name, "--force"]);
    }
}

#[test]
fn the_tenth_that_judges_shapes_no_weight() {
    let folder = folder_for(Tiny::new("llama"), 20);
    let weights_with_other = |changed: &[usize]| {
        let chunk = |index| {
            tiny::text_of_few_letters(index as u64 + 100 * u64::from(changed.contains(&index)), 64)
        };
        folder.write("text.txt", (0..20).map(chunk).collect::<String>());
        quantize(&folder, ONE_FILE);
        weights(&folder, "out.gguf")
    };
    let usual = weights_with_other(&[]);
    assert!(weights_with_other(&[5, 15]) == usual && weights_with_other(&[6]) != usual);
}

#[test]
fn pins_hold_and_shards_stay_within_the_size() {
    let folder = folder_for(Tiny::new("llama"), 6);
    let run = quantize(
        &folder,
        "--size Q5_1 --pin attn_v=bf16 --split-max-size 20KiB -o out.gguf",
    );
    let shards = Vec::from_iter(
        folder
            .files()
            .into_iter()
            .filter(|name| name.starts_with("out-")),
    );
    let file = open(&folder, &shards[0]);
    assert!(shards.len() > 2 && file.file_bytes() as f64 <= number_after(&run.stderr, "iB ("));
    assert_eq!(
        file.tensor("blk.1.attn_v.weight").unwrap().ty,
        GgmlType::BF16
    );
}

#[test]
fn mistakes_are_refused_before_any_work_and_a_dry_run_writes_nothing() {
    let folder = folder_for(Tiny::new("llama"), 6);
    folder.job("--report plain.json");
    for (flags, cause) in [
        ("--bpw 1 -o out", "feasible range"),
        ("--size Q4_1,q4_1 -o out", "two sizes"),
        ("--size Q4_1 --types iq1_s -o out", "cannot use type"),
        ("--size Q4_1 --pin nothing=q8_0 -o out", "matches no tensor"),
        ("--size Q4_1 -o model.gguf", "also the model"),
        ("--size Q4_1 -o text.txt", "not a folder"),
        ("--size Q4_1 -o absent/out.gguf", "cannot write"),
        ("--size Q4_1 --chunks 2 -o out", "three chunks"),
        ("--size Q4_1 --report plain.json -o out", "no sensitivities"),
        ("--size Q4_1 --memory-limit 1MiB -o out", "smallest limit"),
    ] {
        folder.refuses(&command(flags), &[cause]);
    }
    folder
        .run(&command("--size Q4_1,Q5_1 -o out.gguf"))
        .failed(2, &["several sizes"]);
    let before = folder.files();
    let plan = quantize(&folder, "--bpw 6 -o out --dry-run").stdout;
    for item in ["output: out/model-6bpw-Q", "disk: ", "time: roughly"] {
        assert!(plan.contains(&native(item)), "{plan}");
    }
    assert_eq!(folder.files(), before);
}

#[test]
fn bad_chunks_end_the_run_or_are_skipped() {
    let folder = Folder::with(&spoilt(Tiny::new("llama"), 1e30));
    folder.write("text.txt", text_of(1..=12, &[2]));
    let flags = "--size Q8_0 --pin token_embd=bf16 -o out.gguf";
    folder
        .run(&command(flags))
        .says(&["error", "NaN", "--skip-bad-chunks"]);
    quantize(&folder, &format!("{flags} --resume --skip-bad-chunks"));
    assert_eq!(folder.files(), ["model.gguf", "out.gguf", "text.txt"]);
}

#[test]
fn threads_and_limits_change_no_byte() {
    check_each(["llama-tied", "deepseek2", "mixtral"], |case| {
        let folder = folder_for(Tiny::new(case), 16);
        let results = |flags: &str| {
            (
                quantize(&folder, &format!("{ONE_FILE} {flags}")).stdout,
                folder.read("out.gguf"),
            )
        };
        let expected = results("-t 1");
        let least = smallest_limit_of(&folder, &command(&format!("{ONE_FILE} -t 2")));
        for flags in ["-t 7", &format!("-t 2 --memory-limit {least}MiB")] {
            assert!(results(flags) == expected, "{flags}");
        }
    });
}

#[test]
fn stops_and_kills_change_no_byte() {
    let folder = folder_for(Tiny::new("mixtral").layers(4), 16);
    let flags = "--size Q4_1,Q5_1 -o out";
    let files = || {
        [
            "model-Q4_1.gguf",
            "model-Q5_1.gguf",
            "card.md",
            "card.svg",
            "imatrix.gguf",
        ]
        .map(|name| folder.read(&format!("out/{name}")))
    };
    let expected = (quantize(&folder, flags).stdout, files());
    fs::remove_dir_all(folder.path("out")).unwrap();
    let (stdout, resumed) = crate::pipeline::run_with_stops(&folder, &command(flags));
    assert!((stdout, files()) == expected && resumed >= 4, "{resumed}");
}

/// The stored files are from after the first layer.
#[test]
fn a_stored_checkpoint_goes_on_with_its_work_folder_and_its_draft() {
    let folder = folder_for(Tiny::new("llama"), 3);
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/version-3/quantize");
    for entry in walkdir::WalkDir::new(stored)
        .min_depth(1)
        .into_iter()
        .flatten()
    {
        let copy = folder
            .path("")
            .join(entry.path().strip_prefix(stored).unwrap());
        match entry.file_type().is_dir() {
            true => fs::create_dir(copy).unwrap(),
            false => drop(fs::copy(entry.path(), copy).unwrap()),
        }
    }
    let run = quantize(&folder, &format!("{ONE_FILE} --resume"));
    run.says(&["resuming", "1 of 2 layers"]);
    assert_eq!(folder.files(), ["model.gguf", "out.gguf", "text.txt"]);
}
