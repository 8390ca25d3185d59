//! Each tensor's sensitivity against the divergence of a file in which only that tensor is quantized.

use std::collections::BTreeMap;

use lim_imatrix::quant::GgmlType;

use crate::harness::Folder;
use crate::llama_cpp;
use crate::support::tiny::{self, Model, Tiny};

/// The squared error of `q4_0` over that of `q3_K`, from docs/recipes.md.
const Q4_0_OVER_Q3_K: f64 = 0.362;

/// Its tensors differ widely in what they cost, and every row fits `q3_K`.
fn model() -> Model {
    let mut model = Tiny::new("llama").width(256).ffn(256).build();
    for (name, gain) in [("blk.1.attn_output", 0.3), ("blk.1.ffn_down", 3.0)] {
        model.edit(&format!("{name}.weight"), |weights| {
            weights.iter_mut().for_each(|weight| *weight *= gain)
        });
    }
    model
}

/// Calibrates on `text.txt`, and leaves `imatrix.gguf`, and an `other.txt` to measure on.
fn sensitivities(folder: &Folder) -> BTreeMap<String, f64> {
    folder.write("text.txt", tiny::text(1, 16 * 64 + 10));
    folder.write("other.txt", tiny::text(2, 16 * 64 + 10));
    folder.job("-o imatrix.gguf --sensitivity --report report.json");
    let report: serde_json::Value = serde_json::from_slice(&folder.read("report.json")).unwrap();
    let tensors = report["tensors"].as_array().unwrap().iter();
    let found: BTreeMap<_, _> = tensors
        .filter_map(|tensor| {
            let name = tensor["name"].as_str()?.to_owned();
            Some((name, tensor["sensitivity"].as_f64()?))
        })
        .collect();
    // Seven matrices in each of two layers, the embeddings and the output.
    assert_eq!(found.len(), 16);
    found
}

/// The divergence of the model when it takes the one tensor `name` from `quantized`.
fn measure(folder: &Folder, quantized: &Model, name: &str) -> f64 {
    let mut copy = Model::read(&folder.path("model.gguf"));
    let tensor = quantized.tensors.iter().find(|tensor| tensor.name == name);
    *copy.tensor_mut(name) = tensor.unwrap().clone();
    folder.write("copy.gguf", copy.bytes());
    let args = "evaluate -m model.gguf -f other.txt -c 64 --weights-only copy.gguf";
    let table = folder.run(args).succeeded().stdout;
    let row = table.lines().last().unwrap().split_whitespace();
    let mut figures = row.filter_map(|word| word.parse().ok());
    // It follows the bytes, the bits per weight, and the perplexity with its error.
    figures.nth(4).unwrap()
}

/// Each tensor may be off by a factor of 1.5, and their geometric mean by one of 1.2.
#[track_caller]
fn assert_predicted(folder: &Folder, predicted: &BTreeMap<String, f64>, quantized: &Model) {
    let least = predicted.values().copied().fold(f64::MAX, f64::min);
    let most = predicted.values().copied().fold(0.0, f64::max);
    assert!(most > 20.0 * least, "one number would fit all tensors");

    let mut log_ratios = vec![];
    for (name, predicted) in predicted {
        let measured = measure(folder, quantized, name);
        println!("{name}: predicted {predicted:.2e}, measured {measured:.2e}");
        log_ratios.push((measured / predicted).ln());
    }
    assert!(log_ratios.iter().all(|log| log.abs() < 1.5_f64.ln()));
    let mean = log_ratios.iter().sum::<f64>() / log_ratios.len() as f64;
    assert!(mean.abs() < 1.2_f64.ln(), "the mean is {}", mean.exp());
}

#[test]
fn a_sensitivity_predicts_the_divergence_in_q4_0() {
    let model = model();
    let folder = Folder::with(&model);
    let mut predicted = sensitivities(&folder);
    for divergence in predicted.values_mut() {
        *divergence *= Q4_0_OVER_Q3_K;
    }
    assert_predicted(&folder, &predicted, &model.quantized(GgmlType::Q4_0));
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn a_sensitivity_is_the_divergence_in_llama_cpps_q3_k() {
    let folder = Folder::with(&model());
    let predicted = sensitivities(&folder);
    let args = "--imatrix imatrix.gguf --pure model.gguf q3_k.gguf q3_k_s 1";
    llama_cpp::run(&folder, "llama-quantize", args);
    let mut quantized = Model::read(&folder.path("q3_k.gguf"));
    for name in predicted.keys() {
        assert_eq!(quantized.tensor_mut(name).ty, GgmlType::Q3_K);
    }
    assert_predicted(&folder, &predicted, &quantized);
}
