//! llama.cpp's results on the tiny models, stored as text in `fixtures/`.
//!
//! After a change to a tiny model or the text, write them again with llama.cpp b9222, or with b10572 if their
//! `Reference` says so. Without `CASES`, all those of F32 models are written.
//!
//!     CASES="llama qwen3" LLAMA_CPP_BIN=DIR cargo test --test e2e -- --ignored fixtures::regenerate
//!
//! `llama-f16`, `llama-bf16` and `llama-q8_0` need a build with BLAS, such as conda-forge's. Others round the
//! activations to the weights' precision.

use std::fs;
use std::path::PathBuf;

use lim_imatrix::quant::GgmlType;

use crate::harness::{Folder, check_each};
use crate::llama_cpp::{self, Outcome};
use crate::support::entries::Entries;
use crate::support::tiny::{self, Reference, Tiny};

/// For `llama` only: in products with experts, llama.cpp rounds the activations to the weights' precision.
pub const WEIGHT_TYPES: [GgmlType; 3] = [GgmlType::F16, GgmlType::BF16, GgmlType::Q8_0];

fn path(name: &str) -> PathBuf {
    let file = format!("{name}.txt");
    [env!("CARGO_MANIFEST_DIR"), "tests/e2e/fixtures", &file]
        .iter()
        .collect()
}

fn name(case: &str, weights: GgmlType) -> String {
    if weights == GgmlType::F32 {
        return case.to_owned();
    }
    format!("{case}-{}", weights.name())
}

fn folder(case: &str, weights: GgmlType) -> Folder {
    let folder = Folder::with(&Tiny::new(case).weights(weights).build());
    if case == tiny::WIDE {
        folder.write("text.txt", tiny::text(1, 2 * tiny::WIDE_CHUNK + 10));
    }
    folder
}

fn digest(folder: &Folder) -> String {
    let inputs = [folder.read("model.gguf"), folder.read("text.txt")].concat();
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&inputs))
}

/// The inputs of a case, and what llama.cpp made of them.
pub fn load(case: &str, weights: GgmlType) -> (Folder, Outcome) {
    let folder = folder(case, weights);
    let outcome = read(&name(case, weights), &folder);
    (folder, outcome)
}

/// Reads a fixture, which must have been made from the inputs in `folder`.
pub fn read(name: &str, folder: &Folder) -> Outcome {
    let stored = fs::read_to_string(path(name)).unwrap();
    let mut fields = stored.lines().map(|line| line.split_once(": ").unwrap());
    assert_eq!(
        fields.next(),
        Some(("inputs", &*digest(folder))),
        "regenerate the fixture {name}"
    );
    let perplexity = fields.next().unwrap().1.parse().unwrap();
    let mut entries = Entries::new();
    for (names, values) in fields {
        let values: Vec<f64> = values
            .split(' ')
            .map(|value| value.parse().unwrap())
            .collect();
        entries.extend(
            names
                .split(' ')
                .map(|name| (name.to_owned(), values.clone())),
        );
    }
    Outcome {
        entries,
        perplexity,
    }
}

pub fn write(name: &str, folder: &Folder, outcome: &Outcome) {
    let mut lines = vec![("inputs".to_owned(), digest(folder))];
    lines.push(("perplexity".to_owned(), outcome.perplexity.to_string()));
    // Tensors with the same input share a line.
    for (tensor, values) in &outcome.entries {
        let values = values.iter().map(four_digits).collect::<Vec<_>>().join(" ");
        match lines.iter_mut().find(|(_, known)| *known == values) {
            Some((tensors, _)) => *tensors += &format!(" {tensor}"),
            None => lines.push((tensor.clone(), values)),
        }
    }
    let text: String = lines
        .iter()
        .map(|(tensors, values)| format!("{tensors}: {values}\n"))
        .collect();
    fs::write(path(name), text).unwrap();
    assert_eq!(read(name, folder).perplexity, outcome.perplexity);
}

fn four_digits(value: &f64) -> String {
    format!("{value:.3e}").parse::<f64>().unwrap().to_string()
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN, and rewrites the fixtures"]
fn regenerate() {
    let wanted = std::env::var("CASES").ok();
    let is_wanted = |&(case, weights): &(&str, GgmlType)| match &wanted {
        Some(names) => names.split(' ').any(|own| own == name(case, weights)),
        None => weights == GgmlType::F32,
    };
    let cases = tiny::checked_by(Reference::B9222)
        .chain(tiny::checked_by(Reference::B10572))
        .chain([tiny::WIDE])
        .map(|case| (case, GgmlType::F32));
    let cases = cases.chain(WEIGHT_TYPES.map(|weights| ("llama", weights)));
    check_each(cases.filter(is_wanted), |&(case, weights)| {
        let folder = folder(case, weights);
        let flags = if case == tiny::WIDE {
            format!("-c {0} -b {0}", tiny::WIDE_CHUNK)
        } else {
            String::new()
        };
        let outcome = llama_cpp::reference(&folder, &flags);
        write(&name(case, weights), &folder, &outcome);
    });
}
