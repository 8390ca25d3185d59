//! A chunk that gives NaN or infinity costs no other chunk.

use lim_imatrix::imatrix::Imatrix;

use crate::harness::{Folder, JOB, assert_same, check_each};
use crate::report;
use crate::support::tiny::{self, Model, Tiny};

const SCORES: &str = "-lsim --lim-scores --report report.json";

/// The embedding of `~` holds this value. In a model with an embedding for each layer, the first layer's does.
pub fn spoilt(case: Tiny, bad: f32) -> Model {
    let mut model = case.build();
    let is_table = |name: &&str| model.tensors.iter().any(|tensor| tensor.name == *name);
    let name = ["per_layer_token_embd.weight", "token_embd.weight"]
        .into_iter()
        .find(is_table)
        .unwrap();
    let width = model.tensor_mut(name).shape[0];
    model.edit(name, |table| {
        table[(3 + usize::from(b'~')) * width + 5] = bad
    });
    model
}

/// A text whose chunks of 64 tokens are the numbered ones. Those in `bad` hold a `~`.
pub fn text_of(chunks: impl IntoIterator<Item = u64>, bad: &[u64]) -> String {
    let chunk = |number| {
        let mut text = tiny::text(number, 64);
        text.replace_range(9..10, if bad.contains(&number) { "~" } else { "a" });
        text
    };
    chunks.into_iter().map(chunk).collect()
}

fn folder_with_bad(model: &Model, chunks: u64, bad: &[u64]) -> Folder {
    let folder = Folder::with(model);
    folder.write("text.txt", text_of(1..=chunks, bad));
    folder.write(
        "good.txt",
        text_of((1..=chunks).filter(|number| !bad.contains(number)), &[]),
    );
    folder
}

/// Runs the job on the good chunks alone, which must give the very same sums and scores.
fn assert_equals_good_chunks(folder: &Folder, flags: &str) {
    folder
        .run(&format!(
            "-m model.gguf -f good.txt -c 64 -o good.dat --report good.json {flags}"
        ))
        .succeeded();
    let [found, good] =
        ["imatrix.dat", "good.dat"].map(|name| Imatrix::read(&folder.path(name), 64).unwrap());
    assert!(found.entries == good.entries && found.chunk_count == good.chunk_count);
    let [found, good] = ["report.json", "good.json"].map(|name| report(folder, name));
    assert!(found.layers == good.layers && found.loss == good.loss);
    assert_eq!(
        (found.calibration.chunks, found.calibration.tokens),
        (good.calibration.chunks, good.calibration.tokens)
    );
}

#[test]
fn the_chunks_before_it_are_kept_with_their_report_and_a_way_to_go_on() {
    let cases = [
        (f32::NAN, ""),
        (f32::INFINITY, "--output-frequency 2"),
        (1e30, "--precision f32"),
    ];
    check_each(cases, |&(bad, flags)| {
        let folder = folder_with_bad(&spoilt(Tiny::new("mixtral"), bad), 6, &[4]);
        let run = folder.run(&format!("{JOB} {SCORES} {flags}"));
        assert!(
            run.code == Some(1) && run.stdout.contains("sorted layer importances"),
            "{run}"
        );
        run.says(&[
            "error: NaN",
            "input of blk.0.attn_q.weight",
            "chunk 4",
            "3 good chunks",
            "--resume --skip-bad-chunks",
        ]);
        assert_equals_good_chunks(&folder, &format!("{flags} --chunks 3"));
        folder
            .run("rank report.json")
            .succeeded()
            .says(&["warning", "lacks 3 of 6 chunks"]);
        folder
            .run("--in-file imatrix.dat -o copy.dat")
            .succeeded()
            .says(&["warning", "chunks 4 to 6", "unfinished"]);

        folder
            .job(&format!("{SCORES} {flags} --resume --skip-bad-chunks"))
            .says(&["resuming", "3 chunks"]);
        assert_equals_good_chunks(&folder, flags);
        assert!(!folder.path("imatrix.dat.checkpoint").exists());
    });
}

#[test]
fn they_are_kept_too_when_the_model_is_larger_than_memory() {
    let folder = folder_with_bad(&spoilt(Tiny::new("llama"), f32::NAN), 20, &[18]);
    // A hole at the end makes the file huge, and takes no room on the disk.
    std::fs::File::options()
        .write(true)
        .open(folder.path("model.gguf"))
        .unwrap()
        .set_len(4 << 30)
        .unwrap();
    let run = |flags: &str| {
        let args = format!("{JOB} {SCORES} -t 2 {flags}");
        crate::harness::Run::of(
            &args,
            folder
                .command(&args)
                .env("SLURM_MEM_PER_NODE", "1000")
                .output()
                .unwrap(),
        )
    };
    let plan = run("--dry-run").stdout;
    assert!(
        plan.contains("once per wave") && plan.contains("waves: 1 ") && plan.contains("limit 750"),
        "{plan}"
    );
    run("").says(&["error: NaN", "chunk 18", "17 good chunks"]);
    assert_equals_good_chunks(&folder, "--chunks 17");
}

#[test]
fn skipping_gives_the_result_of_the_good_chunks_in_any_waves() {
    let bad = [1, 2, 5, 6, 7, 9, 10, 12];
    let runs = ["mixtral", "gemma4-per-layer", "qwen3next"]
        .map(|case| ["0", "1", "3"].map(|wave| (case, wave)));
    check_each(runs.concat(), |&(case, wave)| {
        let folder = folder_with_bad(&spoilt(Tiny::new(case), f32::NAN), 12, &bad);
        let run = folder.job(&format!(
            "{SCORES} --skip-bad-chunks --output-frequency {wave}"
        ));
        bad.iter().for_each(|chunk| {
            run.says(&[
                "warning",
                &format!("in chunk {chunk}; that chunk is skipped"),
            ])
        });
        let numbers: Vec<_> = run
            .stdout
            .split('[')
            .skip(1)
            .map(|rest| rest.split(']').next().unwrap())
            .collect();
        assert_eq!(numbers, ["3", "4", "8", "11"]);
        assert_equals_good_chunks(&folder, "");
    });
}

#[test]
fn chunks_that_overflow_in_a_late_layer_are_skipped_too() {
    let mut model = Tiny::new("llama").layers(3).build();
    // Only `~` has anything in channel 5, and the last layer's FFN makes infinity of it.
    model.edit("token_embd.weight", |table| {
        table
            .chunks_mut(64)
            .enumerate()
            .for_each(|(token, row)| row[5] = f32::from(token == 3 + usize::from(b'~')));
    });
    for name in (0..3).flat_map(|layer| {
        ["attn_output", "ffn_down"].map(|kind| format!("blk.{layer}.{kind}.weight"))
    }) {
        let width = model.tensor_mut(&name).shape[0];
        model.edit(&name, |weights| weights[5 * width..6 * width].fill(0.0));
    }
    model.edit("blk.2.ffn_norm.weight", |weights| weights[5] = 1e30);
    let folder = folder_with_bad(&model, 9, &[2, 3, 5, 8]);
    folder
        .job(&format!("{SCORES} --skip-bad-chunks"))
        .says(&["blk.2.ffn_gate.weight", "chunk 8"]);
    assert_equals_good_chunks(&folder, "");
}

#[test]
fn probes_leave_out_their_bad_sequences() {
    let folder = folder_with_bad(&spoilt(Tiny::new("llama"), f32::NAN), 6, &[2, 5]);
    let run = folder.job(&format!("{SCORES} --sensitivity --skip-bad-chunks"));
    assert_eq!(
        run.stderr.matches("the probes go on without it").count(),
        2,
        "{run}"
    );
    folder
        .run("-m model.gguf -f good.txt -c 64 -o good.dat --report good.json --sensitivity")
        .succeeded();
    assert_eq!(
        report(&folder, "report.json").probes,
        report(&folder, "good.json").probes
    );
}

#[test]
fn a_text_of_only_bad_chunks_is_an_error() {
    let folder = folder_with_bad(&spoilt(Tiny::new("llama"), f32::NAN), 3, &[1, 2, 3]);
    let run = folder.run(&format!(
        "{JOB} --skip-bad-chunks --sensitivity --save-frequency 1 --checkpoint-interval 99"
    ));
    assert_eq!(run.code, Some(1), "{run}");
    run.says(&["error", "every chunk"]);
    assert_eq!(folder.files(), ["good.txt", "model.gguf", "text.txt"]);
}

#[test]
fn an_output_that_is_added_to_stays_as_it_was_until_the_run_is_finished() {
    let folder = folder_with_bad(&spoilt(Tiny::new("llama"), f32::NAN), 6, &[4]);
    folder.write("first.txt", text_of(7..=9, &[]));
    folder.run("-m model.gguf -f first.txt -c 64").succeeded();
    let before = folder.read("imatrix.dat");
    let expected = folder.imatrix("-m model.gguf -f good.txt -c 64 --in-file imatrix.dat");
    folder
        .run(&format!("{JOB} --in-file imatrix.dat"))
        .says(&["error", "imatrix.dat.at_3 holds the 3 good"]);
    assert!(folder.read("imatrix.dat") == before);
    folder
        .job("--in-file imatrix.dat --resume --skip-bad-chunks")
        .says(&["resuming"]);
    assert_same(&folder.entries("imatrix.dat"), &expected);
}
