//! What is newer than the builds of llama.cpp's programs at hand, against its library in llama-cpp-python.
//!
//! To write the fixtures again, name a Python that has what `tests/llama_library/main.py` needs:
//!
//!     LLAMA_CPP_PYTHON=FILE cargo test --test e2e -- --ignored library::regenerate

use lim_imatrix::recipe::Mix;
use lim_imatrix::stats::Report;

use crate::architectures::TOLERANCE;
use crate::fixtures;
use crate::harness::{Folder, JOB, Run, check_each};
use crate::llama_cpp::{COMPARED, Outcome, is_compared, required_path};
use crate::support::entries::errors;
use crate::support::tiny::{self, Model, Reference, Tiny};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/llama_library/main.py");

pub fn run(folder: &Folder, args: &str) -> Run {
    let mut command = folder.program(required_path("LLAMA_CPP_PYTHON"), "-B");
    Run::of(
        args,
        command.arg(SCRIPT).args(args.split(' ')).output().unwrap(),
    )
}

/// The run of [`crate::llama_cpp::COMPARED`].
pub fn reference(folder: &Folder) -> Outcome {
    let run = run(folder, "imatrix model.gguf text.txt").succeeded();
    let (perplexity, entries) = serde_json::from_str(&run.stdout).unwrap();
    let mut outcome = Outcome {
        entries,
        perplexity,
    };
    outcome.entries.retain(|name, _| is_compared(name));
    outcome
}

#[test]
#[ignore = "needs LLAMA_CPP_PYTHON, and rewrites the fixtures"]
fn regenerate() {
    check_each(tiny::checked_by(Reference::Library), |case| {
        let folder = Folder::new(case);
        fixtures::write(case, &folder, &reference(&folder));
    });
}

/// In 16 bits, a near tie would now and then give an indexer other tokens, so only `f32` is compared.
#[track_caller]
fn assert_agrees(model: &Model) {
    let folder = Folder::with(model);
    let theirs = reference(&folder);
    let run = folder.job(&format!("{COMPARED} --precision f32 -o ours.gguf"));
    let mut ours = folder.entries("ours.gguf");
    ours.retain(|name, _| is_compared(name));
    if model.architecture() == "minicpm3" {
        // llama.cpp puts the factor of the logits, here 4, on the input of the output matrix.
        let entry = ours.get_mut("token_embd.weight").unwrap();
        entry.iter_mut().for_each(|square| *square *= 16.0);
    }
    assert_eq!(
        Vec::from_iter(ours.keys()),
        Vec::from_iter(theirs.entries.keys())
    );
    let worst = errors(&ours, &theirs.entries).worst;
    let perplexity_error = (run.perplexity() / theirs.perplexity - 1.0).abs();
    println!("worst entry {worst:.1e}, perplexity {perplexity_error:.1e}");
    assert!(worst < TOLERANCE && perplexity_error < 1e-3);
}

#[test]
#[ignore = "needs LLAMA_CPP_PYTHON"]
fn every_architecture_agrees_with_the_library_on_other_weights() {
    check_each(tiny::with_stored_results(), |case| {
        assert_agrees(&Tiny::new(case).seed(2).build())
    });
}

#[test]
#[ignore = "needs LLAMA_CPP_PYTHON"]
fn the_library_runs_what_quantize_writes_and_its_stock_mixes_have_our_sizes() {
    check_each(tiny::checked_by(Reference::Library), |case| {
        let folder = Folder::with(&Tiny::new(case).width(256).build());
        folder.write("text.txt", tiny::text_of_few_letters(1, 6 * 64 + 10));
        folder.job("--sensitivity --probe-effort 0.01 --report report.json");
        let report = Report::read(&folder.path("report.json")).unwrap();
        for mix in ["Q8_0", "Q3_K_M", "Q4_K_M"].map(|name| Mix::named(name).unwrap()) {
            run(
                &folder,
                &format!("quantize model.gguf stock.gguf {}", mix.file_type),
            )
            .succeeded();
            let theirs = folder.read("stock.gguf").len() as u64;
            let ours = mix.file_bytes(&report);
            assert!(
                ours.abs_diff(theirs) < 512,
                "{}: {ours} against {theirs}",
                mix.name
            );
        }
        folder
            .run(&format!(
                "quantize {JOB} --report report.json --size Q4_K_M -o ours.gguf"
            ))
            .succeeded();
        run(&folder, "imatrix ours.gguf text.txt").succeeded();
        // It rounds the inputs of quantized weights, so their values are compared in F32.
        assert_agrees(&Model::read(&folder.path("ours.gguf")).decoded());
    });
}
