//! What the main job, `evaluate` and `refine` have in common: overrides, dry runs, bad chunks and stops.

use lim_imatrix::gguf::Value;
use lim_imatrix::quant::GgmlType;

use crate::bad_chunks::{spoilt, text_of};
use crate::harness::{Folder, JOB, check_each};
use crate::stops::{KILLED, TERMINATED, finish, send, start};
use crate::support::released::stored;
use crate::support::tiny::{self, Model, Tiny};

const EVALUATE: &str = "evaluate -m model.gguf -c 64 quant.gguf --json";
const REFINE: &str = "refine -m model.gguf -c 64 quant.gguf -o out.gguf";

fn folder_for(base: &Model, text: String) -> Folder {
    let folder = Folder::with(base);
    folder.write("quant.gguf", base.quantized(GgmlType::Q4_0).bytes());
    folder.write("text.txt", text);
    folder
}

fn json(text: &str) -> serde_json::Value {
    serde_json::from_str(text).unwrap()
}

/// The perplexity and the divergence of each file.
fn figures(folder: &Folder, flags: &str) -> Vec<[f64; 2]> {
    let report = json(
        &folder
            .run(&format!("{EVALUATE} {flags}"))
            .succeeded()
            .stdout,
    );
    let files = report["files"].as_array().unwrap().iter();
    files
        .map(|file| {
            ["perplexity", "kl_divergence"]
                .map(|name| file["weights_only"][name]["mean"].as_f64().unwrap())
        })
        .collect()
}

/// The weights of the refined file, which follow its keys.
fn refined_weights(folder: &Folder, flags: &str) -> Vec<Vec<u8>> {
    folder.run(&format!("{REFINE} {flags}")).succeeded();
    let file = lim_imatrix::gguf::Gguf::from_bytes(folder.read("out.gguf")).unwrap();
    let tensors = file.tensors().iter();
    tensors.map(|tensor| tensor.data.bytes().to_vec()).collect()
}

#[test]
fn an_override_gives_the_result_of_files_that_hold_it() {
    let text = || tiny::text_of_few_letters(1, 16 * 64 + 10);
    let mut edited = Tiny::new("llama").build();
    edited.metadata.set("llama.rope.freq_base", Value::F32(3.0));
    let edited = folder_for(&edited, text());
    let plain = folder_for(&Tiny::new("llama").build(), text());
    let results = |folder, flags: &str| {
        let flags = format!("-f text.txt {flags}");
        (figures(folder, &flags), refined_weights(folder, &flags))
    };
    let expected = results(&edited, "");
    let without = results(&plain, "");
    assert!(without.0 != expected.0 && without.1 != expected.1);
    for flags in [
        "--override-kv llama.rope.freq_base=float:3",
        "--rope-freq-base 3",
    ] {
        assert!(results(&plain, flags) == expected, "{flags}");
    }
}

#[test]
fn a_dry_run_prints_the_plan_and_writes_nothing() {
    let folder = folder_for(&Tiny::new("llama").build(), tiny::text(1, 8 * 64 + 10));
    let evaluate = format!("{EVALUATE} -f text.txt --html page.html");
    for command in [JOB, &evaluate, &format!("{REFINE} -f text.txt")] {
        let plan = folder.run(&format!("{command} --dry-run --resume --skip-bad-chunks"));
        let plan = plan.succeeded().stdout;
        for item in [
            "model: model.gguf",
            "tokens: 512",
            "chunks: 8",
            "peak memory",
            "disk",
        ] {
            assert!(plan.contains(item), "{plan}");
        }
        assert_eq!(folder.files(), ["model.gguf", "quant.gguf", "text.txt"]);
    }
}

#[test]
fn skipping_bad_chunks_gives_the_result_of_the_good_ones() {
    let bad = [2, 7, 8];
    let folder = folder_for(&spoilt(Tiny::new("llama"), f32::NAN), text_of(1..=20, &bad));
    folder.write(
        "good.txt",
        text_of((1..=20).filter(|chunk| !bad.contains(chunk)), &[]),
    );
    for command in [EVALUATE, REFINE] {
        let refused = folder.run(&format!("{command} -f text.txt"));
        assert_eq!(refused.code, Some(1), "{refused}");
        refused.says(&["error", "NaN", "chunk 2", "--skip-bad-chunks"]);
        let skipping = folder.run(&format!("{command} -f text.txt --resume --skip-bad-chunks"));
        skipping
            .succeeded()
            .says(&["in chunk 7; that chunk is skipped"]);
    }
    let skipping = "-f text.txt --skip-bad-chunks";
    assert_eq!(figures(&folder, skipping), figures(&folder, "-f good.txt"));
    assert!(refined_weights(&folder, skipping) == refined_weights(&folder, "-f good.txt"));
    assert_eq!(
        folder.files(),
        [
            "good.txt",
            "model.gguf",
            "out.gguf",
            "quant.gguf",
            "text.txt"
        ]
    );

    folder.write("text.txt", text_of(1..=3, &[1, 2, 3]));
    folder
        .run(&format!("{EVALUATE} {skipping}"))
        .says(&["error", "every chunk"]);
}

/// Stops the command whenever it has written a checkpoint, and resumes it until it is done. Gives its stdout, and
/// how many runs went on from a checkpoint.
pub fn run_with_stops(folder: &Folder, command: &str) -> (String, usize) {
    let checkpoints = || {
        let files = walkdir::WalkDir::new(folder.path(""))
            .sort_by_file_name()
            .into_iter()
            .flatten();
        let files = files.filter(|file| {
            file.path()
                .extension()
                .is_some_and(|end| end == "checkpoint")
        });
        Vec::from_iter(files.map(|file| std::fs::read(file.path()).ok()))
    };
    let mut resumed = 0;
    for round in 0..1000 {
        let (signal, code) = [("KILL", KILLED), ("TERM", TERMINATED)][round % 2];
        let threads = 1 + round % 3;
        let before = checkpoints();
        let args = format!("{command} --resume --checkpoint-interval 0 -t {threads}");
        let mut child = start(folder, &args, || checkpoints() != before);
        send(signal, &mut child);
        let run = finish(child);
        resumed += usize::from(run.stderr.contains("resuming"));
        if run.code == Some(0) {
            assert!(checkpoints().is_empty());
            return (run.stdout, resumed);
        }
        assert_eq!(run.code, code, "{run}");
    }
    panic!("the run does not get ahead");
}

#[test]
fn a_stopped_evaluation_resumes_to_the_same_figures() {
    check_each(
        [("mixtral", 2), ("gemma4-per-layer", 6)],
        |&(case, layers)| {
            // So many chunks take two groups.
            let base = spoilt(Tiny::new(case).layers(layers), f32::NAN);
            let folder = folder_for(&base, text_of(1..=140, &[3, 130]));
            let command = format!("{EVALUATE} -f text.txt --skip-bad-chunks");
            let expected = folder.run(&command).succeeded().stdout;
            let (found, resumed) = run_with_stops(&folder, &command);
            assert_eq!(found, expected);
            assert!(resumed >= 4, "{resumed}");
        },
    );
}

#[test]
fn refining_without_its_bad_chunks_resumes_to_the_same_bytes() {
    let base = spoilt(Tiny::new("llama").layers(4), f32::NAN);
    let folder = folder_for(&base, text_of(1..=40, &[3, 30]));
    let command = format!("{REFINE} -f text.txt --skip-bad-chunks");
    folder.run(&command).succeeded();
    let expected = folder.read("out.gguf");
    std::fs::remove_file(folder.path("out.gguf")).unwrap();
    let (_, resumed) = run_with_stops(&folder, &command);
    assert!(
        folder.read("out.gguf") == expected && resumed >= 2,
        "{resumed}"
    );
}

/// The stored checkpoint is from inside the wave of a quantized file, with the base's stream waiting.
#[test]
fn a_stored_checkpoint_of_evaluate_resumes_to_the_stored_figures() {
    let folder = folder_for(&Tiny::new("mixtral").build(), Folder::text());
    std::fs::create_dir(folder.path("kept")).unwrap();
    folder.write(
        "kept/evaluation-3f6d649d.checkpoint",
        stored(3, "evaluate.checkpoint"),
    );
    let command =
        "evaluate -m model.gguf -f text.txt -c 16 quant.gguf --json --checkpoint-dir kept --resume";
    folder.refuses(
        &format!("{command} --chunks 3"),
        &["cannot resume", "different text"],
    );

    let run = folder.run(&format!("{command} --chunks 2")).succeeded();
    run.says(&["resuming"]);
    let old = String::from_utf8(stored(3, "evaluate.json")).unwrap();
    let [found, old] = [&run.stdout, &old].map(|text| {
        json(text)["files"][1]["weights_only"]["kl_divergence"]["mean"]
            .as_f64()
            .unwrap()
    });
    assert!((found / old - 1.0).abs() < 1e-3, "{found} against {old}");
}
