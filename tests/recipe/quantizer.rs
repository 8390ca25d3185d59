//! Recipes against the real `llama-quantize`, in the folders that these variables name.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use lim_imatrix::gguf::{self, Gguf, Metadata, TensorData};
use lim_imatrix::stats::Report;

use crate::fixtures::*;

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn llama_cpp_builds_the_recipe() {
    let cases = [
        "--types q2_K,q3_K,q4_K,q5_K,q6_K",
        "--types iq3_xxs,iq4_xs,q8_0",
        "--by ffn",
        "--types iq1_s,iq2_xxs,q2_K",
    ];
    check("LLAMA_CPP_BIN", "llama", cases);
}

#[test]
#[ignore = "needs IK_LLAMA_CPP_BIN"]
fn ik_llama_cpp_builds_the_recipe() {
    let cases = [
        "--types q2_K,q3_K,q4_K,q5_K,q6_K",
        "--types iq2_ks,iq3_kt,iq5_ks",
        "--by ffn",
        "--types iq1_s,iq2_xxs,q2_K",
    ];
    check("IK_LLAMA_CPP_BIN", "ik", cases);
}

fn check(variable: &str, format: &str, cases: [&str; 4]) {
    let tools = std::env::var_os(variable).unwrap_or_else(|| panic!("this test needs {variable}"));
    let program = std::path::absolute(tools).unwrap().join("llama-quantize");
    let folder = tempfile::tempdir().unwrap();
    let mut report = TINY.report_with_per_layer_projection();
    report.model.file = "it's a model.gguf".into();
    report
        .tensors
        .iter_mut()
        .find(|t| t.name == "blk.1.attn_k.weight")
        .unwrap()
        .has_entry = false;
    write_inputs(&mut report, folder.path());

    for (flags, size) in cases.iter().zip([480_000, 680_000, 930_000, 360_000]) {
        let (rules, notes) = run(
            &[&report],
            &format!("recipe --size {size} --format {format} {flags}"),
        )
        .unwrap();
        fs::write(folder.path().join("recipe.txt"), &rules).unwrap();
        let command = notes
            .lines()
            .last()
            .unwrap()
            .replacen("llama-quantize", "\"$0\"", 1);
        let output = Command::new("sh")
            .args(["-c", &command])
            .arg(&program)
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );

        let built = Gguf::open(&folder.path().join("it's a model-recipe.gguf")).unwrap();
        for (name, ty) in apply(&rules, &report) {
            assert_eq!(built.tensor(&name).unwrap().ty.name(), ty, "{name}");
        }
        assert!(
            (size - size / 100..=size).contains(&built.file_bytes()),
            "{} for {size}",
            built.file_bytes()
        );
    }
}

/// Writes the model and the imatrix that the report describes.
fn write_inputs(report: &mut Report, folder: &Path) {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    for (key, value) in [
        ("general.file_type", 0),
        ("general.quantization_version", 2),
        ("llama.block_count", TINY.layers),
        ("llama.context_length", 512),
        ("llama.embedding_length", TINY.width),
        ("llama.feed_forward_length", TINY.hidden),
        ("llama.attention.head_count", 4),
        ("llama.attention.head_count_kv", 1),
    ] {
        metadata.set(key, value as u32);
    }
    let weights =
        |shape: &[usize]| (0..shape.iter().product()).map(|seed| noise(seed) as f32 - 0.5);
    let tensors: Vec<_> = report
        .tensors
        .iter()
        .map(|t| TensorData::from_f32(&t.name, &t.shape, weights(&t.shape)))
        .collect();
    gguf::write(
        &mut File::create(folder.join(&report.model.file)).unwrap(),
        &metadata,
        &tensors,
    )
    .unwrap();
    let records = tensors
        .iter()
        .map(|tensor| (tensor.name.as_str(), &tensor.shape[..]));
    report.model.header_bytes = gguf::header_len(&metadata, records) as u64;

    // A .dat file: its entries, its count of chunks, and a text name long enough to fill the header's field.
    let count = |value: usize| (value as u32).to_le_bytes().to_vec();
    let entries: Vec<_> = report
        .tensors
        .iter()
        .filter(|tensor| tensor.has_entry)
        .collect();
    let mut parts = vec![count(entries.len())];
    for tensor in entries {
        let (name, len) = (tensor.name.clone().into_bytes(), tensor.shape[0]);
        parts.extend([
            count(name.len()),
            name,
            count(1),
            count(len),
            1f32.to_le_bytes().repeat(len),
        ]);
    }
    parts.extend([count(1), count(200), vec![b't'; 200]]);
    report.calibration.imatrix = "i".repeat(200);
    fs::write(folder.join(&report.calibration.imatrix), parts.concat()).unwrap();
}
