//! Checks on files from elsewhere.
//!
//! - `SMOL135_GGUF` is SmolLM2-135M-Instruct in BF16, as the `quickstart` example writes it.
//! - `SMOL135_TEXT` is any prose of at least two chunks.
//! - `REFERENCE_DATA` is a folder with `calibration.txt`, the peers' results on it in `expected/`, and in
//!   `tiny/` random models from another writer, each with llama.cpp's imatrix.

use std::fs;

use crate::harness::{BINARY, Folder, Run, check_each};
use crate::llama_cpp::{self, required_path};
use crate::scores::similarity_tables;
use crate::support::entries::{self, Entries, errors};
use crate::support::routing::Rerouting;

fn smol135_folder(text: &[u8]) -> Folder {
    let folder = Folder::new("llama");
    fs::copy(required_path("SMOL135_GGUF"), folder.path("model.gguf")).unwrap();
    folder.write("text.txt", text);
    folder
}

fn assert_smol135_agrees(
    folder: &Folder,
    flags: &str,
    reference: &Entries,
    perplexity: f64,
) -> Run {
    // Without the harness's time limit, which is meant for tiny models.
    let args = format!("-m model.gguf -f text.txt {flags}");
    let run = Run::of(&args, folder.program(BINARY, &args).output().unwrap()).succeeded();
    let errors = errors(&folder.entries("imatrix.dat"), reference);
    println!(
        "{errors:?}, perplexity {} against {perplexity}",
        run.perplexity()
    );
    assert!(errors.median < 1e-3 && errors.worst < 1e-2);
    assert!((run.perplexity() / perplexity - 1.0).abs() < 1e-3);
    run
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN, SMOL135_GGUF and SMOL135_TEXT"]
fn smol135_agrees_with_a_running_llama_cpp() {
    let folder = smol135_folder(&fs::read(required_path("SMOL135_TEXT")).unwrap());
    let reference = llama_cpp::outcome(
        &folder,
        "-m model.gguf -f text.txt -c 512 -b 512 --chunks 4",
    );
    assert_smol135_agrees(
        &folder,
        "--chunks 4",
        &reference.entries,
        reference.perplexity,
    );
    llama_cpp::run(
        &folder,
        "llama-quantize",
        "--imatrix imatrix.dat model.gguf quantized.gguf q4_0",
    );
}

#[test]
#[ignore = "needs SMOL135_GGUF and REFERENCE_DATA"]
fn smol135_agrees_with_the_reference_data() {
    let data = required_path("REFERENCE_DATA");
    let folder = smol135_folder(&fs::read(data.join("calibration.txt")).unwrap());
    let reference = entries::read(&data.join("expected/smol135-bf16.imatrix.gguf"));
    let run = assert_smol135_agrees(
        &folder,
        "--chunks 8 --layer-similarity",
        &reference,
        12.0035,
    );
    let expected = fs::read_to_string(data.join("expected/smol135-bf16.similarity.txt")).unwrap();
    for (ours, theirs) in similarity_tables(&run.stdout)
        .iter()
        .zip(similarity_tables(&expected))
    {
        assert!(theirs.len() >= 29);
        for (layer, cosine) in theirs {
            assert!(
                (ours[&layer] - cosine).abs() < 1e-3,
                "layer {layer}: {} against {cosine}",
                ours[&layer]
            );
        }
    }
}

#[test]
#[ignore = "needs REFERENCE_DATA"]
fn another_writers_tiny_models_agree_with_the_reference_data() {
    let tiny = required_path("REFERENCE_DATA").join("tiny");
    let names = fs::read_dir(&tiny)
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap());
    check_each(
        names.filter_map(|name| Some(name.strip_suffix(".imatrix.gguf")?.to_owned())),
        |case| {
            let folder = Folder::new("llama");
            folder.write(
                "model.gguf",
                fs::read(tiny.join(format!("{case}.gguf"))).unwrap(),
            );
            folder.write("text.txt", fs::read(tiny.join("text.txt")).unwrap());
            let reference = entries::read(&tiny.join(format!("{case}.imatrix.gguf")));
            let [exact, fast] = ["f32", "i16"].map(|precision| {
                folder.job(&format!(
                "--chunks 1 --process-output --no-ppl --precision {precision} -o {precision}.gguf"
            ));
                folder.entries(&format!("{precision}.gguf"))
            });
            assert!(errors(&exact, &reference).worst < 2e-3);

            // One token on a near tie may change its expert, and all that follows then differs a little.
            let [ours, theirs] =
                ["i16.gguf", "f32.gguf"].map(|name| entries::counts(&folder.path(name)));
            let Some(rerouting) = Rerouting::between(&ours, &theirs) else {
                return assert!(errors(&fast, &reference).worst < 2e-3);
            };
            assert_eq!(rerouting.tokens, 1.0, "{rerouting:?}");
            // Later layers see that token's new values and may meet ties of their own, but only a few.
            let routed = ours
                .iter()
                .filter(|(name, _)| name.contains("ffn_down_exps"));
            let choices: f64 = routed.flat_map(|(_, counts)| counts).sum();
            assert!(
                rerouting.tokens_in_all_layers <= 0.02 * choices,
                "{rerouting:?} of {choices}"
            );
            assert!(errors(&fast, &rerouting.unaffected(&reference)).worst < 2e-3);
        },
    );
}
