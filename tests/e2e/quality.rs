//! A recipe, `refine` and `quantize` against a stock mix of a real model, judged by llama.cpp.
//!
//! - `SMOL135_GGUF` is SmolLM2-135M-Instruct in BF16, as the `quickstart` example writes it.
//! - `CALIBRATION_TEXT` has at least 16 chunks, and `HELD_OUT_TEXT` at least two. They must be of one kind, since
//!   `refine` on so little text can lose on text of another.
//! - `RELEASE_BINARY` is an optimised build.

use std::fs;

use crate::harness::{Folder, Run};
use crate::llama_cpp::{self, required_path};

const CALIBRATION: &str = "-m model.gguf -f calibration.txt --chunks 16";
const JUDGED: &str = "-f held-out.txt -c 512 -b 512 --chunks 2";
const MIX: &str = "Q3_K_M";

#[test]
#[ignore = "needs LLAMA_CPP_BIN, RELEASE_BINARY, SMOL135_GGUF, HELD_OUT_TEXT and CALIBRATION_TEXT"]
fn the_stock_mix_is_beaten_by_a_recipe_and_that_by_refine_and_by_quantize() {
    let folder = Folder::new("llama");
    for (variable, name) in [
        ("SMOL135_GGUF", "model.gguf"),
        ("CALIBRATION_TEXT", "calibration.txt"),
        ("HELD_OUT_TEXT", "held-out.txt"),
    ] {
        fs::copy(required_path(variable), folder.path(name)).unwrap();
    }
    let run = |args: &str| {
        let mut command = folder.program(required_path("RELEASE_BINARY"), args);
        Run::of(args, command.output().unwrap()).succeeded()
    };
    let quantize = |flags: &str, file: &str| {
        let args = format!("--imatrix imatrix.gguf {flags} model.gguf {file} {MIX}");
        llama_cpp::run(&folder, "llama-quantize", &args);
    };

    run(&format!(
        "{CALIBRATION} -o imatrix.gguf --no-ppl --sensitivity --probe-effort 0.25 --report report.json"
    ));
    quantize("", "stock.gguf");
    let rules = run("recipe report.json --size stock.gguf").stdout;
    folder.write("recipe.txt", rules);
    quantize("--tensor-type-file recipe.txt", "recipe.gguf");
    run(&format!("refine {CALIBRATION} recipe.gguf -o refined/"));
    run(&format!(
        "quantize {CALIBRATION} --report report.json --size {MIX} -o quantized.gguf"
    ));

    llama_cpp::save_logits(&folder, JUDGED);
    let [stock, recipe, refined, quantized] = [
        "stock.gguf",
        "recipe.gguf",
        "refined/recipe.gguf",
        "quantized.gguf",
    ]
    .map(|file| {
        let bytes = fs::metadata(folder.path(file)).unwrap().len();
        let divergence = llama_cpp::divergence(&folder, file, JUDGED);
        println!("{file}: {bytes} bytes, KL divergence {divergence}");
        Judged { bytes, divergence }
    });
    assert!(recipe.bytes <= stock.bytes && quantized.bytes <= stock.bytes);
    // `refine` adds only a few keys.
    assert!(refined.bytes <= recipe.bytes + 4096);
    assert!(recipe.divergence < 0.95 * stock.divergence);
    assert!(refined.divergence < 0.95 * recipe.divergence);
    assert!(quantized.divergence < 0.95 * recipe.divergence);
}

struct Judged {
    bytes: u64,
    divergence: f64,
}
