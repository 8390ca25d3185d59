//! Gives our files to the `llama-quantize` in the folder `LLAMA_CPP_BIN`.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use lim_imatrix::gguf::{self, Gguf, Metadata, TensorData};
use lim_imatrix::imatrix::{Entry, Format};
use lim_imatrix::quant::{Decoder, StoredRows};
use tempfile::TempDir;

use crate::{FORMATS, entry, imatrix, noise};

const WEIGHT: &str = "blk.0.ffn_up_exps.weight";
const SHAPE: [usize; 3] = [256, 8, 3];

fn weights() -> Vec<f32> {
    noise(1)
        .map(|x| (0.1 * x - 0.05) as f32)
        .take(SHAPE.iter().product())
        .collect()
}

/// A folder with as much of a model as the quantizer needs.
fn folder_with_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5);
    for (key, value) in [
        ("block_count", 1u32),
        ("context_length", 512),
        ("embedding_length", 256),
        ("feed_forward_length", 8),
        ("attention.head_count", 4),
        ("expert_count", 3),
        ("expert_used_count", 1),
    ] {
        metadata.set(format!("llama.{key}"), value);
    }
    let mut file = File::create(folder.path().join("model.gguf")).unwrap();
    gguf::write(
        &mut file,
        &metadata,
        &[TensorData::from_f32(WEIGHT, &SHAPE, weights())],
    )
    .unwrap();
    folder
}

/// The weights after quantizing with the folder's file `imatrix`.
fn quantize(folder: &TempDir, ty: &str) -> Vec<f32> {
    let tools = std::env::var_os("LLAMA_CPP_BIN")
        .expect("LLAMA_CPP_BIN names the folder of llama-quantize");
    let output = Command::new(
        Path::new(&tools)
            .canonicalize()
            .unwrap()
            .join("llama-quantize"),
    )
    .args([
        "--pure",
        "--imatrix",
        "imatrix",
        "model.gguf",
        "out.gguf",
        ty,
        "1",
    ])
    .current_dir(folder)
    .output()
    .unwrap();
    assert!(
        output.status.success(),
        "{ty}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let file = Gguf::from_bytes(fs::read(folder.path().join("out.gguf")).unwrap()).unwrap();
    assert_eq!(
        file.metadata.str("quantize.imatrix.dataset").unwrap(),
        Some("text.txt")
    );
    let tensor = file.tensor(WEIGHT).unwrap();
    let mut values = weights();
    let [width, rows, matrices] = SHAPE;
    let stored = StoredRows::new(Decoder::new(tensor.ty).unwrap(), tensor.data.bytes(), width);
    stored.decode(0..rows * matrices, 0..width, &mut values);
    values
}

fn quantize_with(folder: &TempDir, entry: &Entry, format: Format, ty: &str) -> Vec<f32> {
    imatrix([(WEIGHT.into(), entry.clone())])
        .write(&folder.path().join("imatrix"), format)
        .unwrap();
    quantize(folder, ty)
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn both_formats_weigh_each_expert_by_its_own_means() {
    let folder = folder_with_model();
    let uneven = entry(2, SHAPE[0], &[1024, 0, 64]);
    let means = uneven.blocks().flat_map(|(sums, count)| {
        sums.iter()
            .map(move |sum| if count == 0 { 1.0 } else { sum / count as f64 })
    });
    let means = Entry::new(means.collect(), vec![1]);
    let expected = quantize_with(&folder, &means, Format::Dat, "q3_K");
    for (format, name) in FORMATS {
        assert!(
            quantize_with(&folder, &uneven, format, "q3_K") == expected,
            "{name}"
        );
    }
    assert!(
        quantize_with(
            &folder,
            &entry(3, SHAPE[0], &[1024, 0, 64]),
            Format::Dat,
            "q3_K"
        ) != expected
    );
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn weights_without_importance_survive() {
    let folder = folder_with_model();
    let mut dead = entry(2, SHAPE[0], &[1024, 1024, 1024]);
    dead.sums_mut()[..SHAPE[0]].fill(0.0);
    let first_expert = SHAPE[0] * SHAPE[1];
    for ty in [
        "q4_0", "q4_1", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "iq3_s", "iq4_nl", "iq4_xs",
    ] {
        for (format, name) in FORMATS {
            let pairs = quantize_with(&folder, &dead, format, ty)
                .into_iter()
                .zip(weights())
                .take(first_expert);
            let (error, energy) = pairs.fold((0.0, 0.0), |(error, energy), (found, weight)| {
                (error + (found - weight).powi(2), energy + weight.powi(2))
            });
            // Two bits leave about a tenth; a block that became zero leaves all, and NaN fails too.
            assert!(error < 0.2 * energy, "{ty} from {name}: {}", error / energy);
        }
    }
}
