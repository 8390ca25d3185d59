//! Weights in F8_E4M3 as the source of each command. `architectures.rs` compares their imatrix with llama.cpp's.

use lim_imatrix::gguf::{Gguf, TensorData};
use lim_imatrix::quant::GgmlType;

use crate::harness::{Folder, JOB, check_each};
use crate::support::entries::{errors, floats};
use crate::support::tiny::{self, Tiny};

const WITH_ROW_SCALES: [&str; 2] = ["llama-f8-rows", "qwen3moe-f8-rows"];

fn divergence(folder: &Folder, file: &str) -> f64 {
    let run = folder
        .run(&format!("evaluate {JOB} {file} --json"))
        .succeeded();
    let figures: serde_json::Value = serde_json::from_str(&run.stdout).unwrap();
    figures["files"][1]["weights_only"]["kl_divergence"]["mean"]
        .as_f64()
        .unwrap()
}

#[test]
fn scales_act_as_if_they_were_multiplied_into_the_weights() {
    check_each(WITH_ROW_SCALES, |case| {
        let model = Tiny::new(case).build();
        let mut folded = model.clone().decoded();
        folded
            .tensors
            .retain(|tensor| !tensor.name.ends_with("scale"));
        for tensor in &model.tensors {
            let Some(stem) = tensor.name.strip_suffix(".scale") else {
                continue;
            };
            let scales = floats(&tensor.bytes);
            folded.edit(&format!("{stem}.weight"), |values| {
                for (group, &scale) in values.chunks_mut(values.len() / scales.len()).zip(&scales) {
                    group.iter_mut().for_each(|value| *value *= scale as f32);
                }
            });
        }
        let [found, expected] = [model, folded].map(|model| {
            Folder::with(&model).imatrix(&format!("{JOB} --process-output --precision f32"))
        });
        let errors = errors(&found, &expected);
        assert!(errors.worst < 1e-5, "{errors:?}");
    });
}

#[test]
fn quantize_and_refine_keep_the_scales_and_beat_plain_rounding() {
    check_each(WITH_ROW_SCALES, |case| {
        let model = Tiny::new(case).build();
        let folder = Folder::with(&model);
        folder.write("text.txt", tiny::text_of_few_letters(1, 12 * 64 + 10));
        // `llama-quantize` rounds the bare codes, and copies the scales.
        folder.write(
            "plain.gguf",
            model.decoded().quantized(GgmlType::Q4_0).bytes(),
        );
        let size = folder.read("plain.gguf").len() + 2000;
        let run = folder
            .run(&format!(
                "quantize {JOB} --probe-effort 0.01 --size {size} -o ours.gguf"
            ))
            .succeeded();
        assert!(!run.stderr.contains("already quantized"), "{run}");
        folder
            .run(&format!("refine {JOB} plain.gguf -o refined.gguf"))
            .succeeded();
        let plain = divergence(&folder, "plain.gguf");
        for file in ["ours.gguf", "refined.gguf"] {
            assert!(divergence(&folder, file) < 0.7 * plain, "{file}");
            let written = Gguf::open(&folder.path(file)).unwrap();
            assert!(written.tensor("blk.1.attn_q.scale").is_some());
        }
    });
}

#[test]
fn a_type_43_of_another_size_is_refused_with_that_cause() {
    // A fork's MXFP8 has 33 bytes for 32 values, like a byte for each of these rows.
    let mut model = Tiny::new("llama-f8").build();
    let tensor = model.tensor_mut("blk.0.attn_q.weight");
    (tensor.shape, tensor.bytes) = (vec![66, 64], vec![0; 66 * 64].into());
    let mut bytes = model.bytes();
    let name = b"blk.0.attn_q.weight";
    let record = bytes.windows(name.len()).position(|it| it == name).unwrap();
    bytes[record + name.len() + size_of::<u32>()] = 64;
    let folder = Folder::new("llama");
    folder.write("model.gguf", bytes);
    folder.refuses(JOB, &["blk.0.attn_q.weight", "43", "fork"]);
}

#[test]
fn a_scale_of_another_shape_is_refused() {
    let mut model = Tiny::new("llama-f8").build();
    *model.tensor_mut("blk.0.attn_q.scale") =
        TensorData::from_f32("blk.0.attn_q.scale", &[2, 2], [1.0; 4]);
    Folder::with(&model).refuses(JOB, &["blk.0.attn_q.scale"]);
}
