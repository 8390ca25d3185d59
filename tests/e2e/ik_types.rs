//! Models in ik_llama.cpp's own weight types.

use lim_imatrix::gguf::{Gguf, TensorData};
use lim_imatrix::quant::{Decoder, Dialect, GgmlType, StoredRows, is_quantizable};

use crate::harness::{Folder, JOB, Run, assert_differs, check_each};
use crate::llama_cpp::required_path;
use crate::support::entries;
use crate::support::random::Random;
use crate::support::tiny::{self, Model, Tiny};

fn decode(ty: GgmlType, shape: &[usize], bytes: &[u8]) -> Vec<f32> {
    let width = shape[0];
    let mut values = vec![0.0; shape.iter().product()];
    let stored = StoredRows::new(Decoder::new(ty).unwrap(), bytes, width);
    stored.decode(0..values.len() / width, 0..width, &mut values);
    values
}

/// Random rows of a type that has its only factor in each row's header. That is about `unit`.
fn random_rows(tensor: &TensorData, ty: GgmlType, unit: f32) -> Vec<u8> {
    let mut random = Random::new(1, &tensor.name);
    let group_bytes = ty.group_rows() * ty.row_bytes(tensor.shape[0]).unwrap();
    let mut bytes = vec![];
    for _ in 0..tensor.shape[1..].iter().product::<usize>() / ty.group_rows() {
        let end = bytes.len() + group_bytes;
        for _ in 0..ty.group_rows() {
            let unit = unit * random.between(0.5, 1.5);
            match ty.row_bytes(0) {
                Some(2) => bytes.extend(half::f16::from_f32(unit).to_le_bytes()),
                _ => bytes.extend(unit.to_le_bytes()),
            }
        }
        bytes.resize_with(end, || random.bits() as u8);
    }
    bytes
}

/// Gives random rows of type `ty` to each matrix that fits it. Also returns a model with the same
/// values in F32, times what `factor` says for the tensor's name.
fn retyped(mut model: Model, ty: GgmlType, factor: impl Fn(&str) -> f32) -> (Model, Model) {
    let mut copy = model.clone();
    for (tensor, copy) in model.tensors.iter_mut().zip(&mut copy.tensors) {
        let shape = tensor.shape.clone();
        let fits = is_quantizable(&tensor.name, &shape)
            && ty.row_bytes(shape[0]).is_some()
            && shape[1].is_multiple_of(ty.group_rows());
        if !fits {
            continue;
        }
        let trial = decode(ty, &shape, &random_rows(tensor, ty, 1.0));
        let energy: f32 = trial.iter().map(|value| value * value).sum();
        let row_length = (energy / (trial.len() / shape[0]) as f32).sqrt();
        tensor.bytes = random_rows(tensor, ty, row_length.recip()).into();
        tensor.ty = ty;
        let values = decode(ty, &shape, &tensor.bytes);
        let scaled = values.iter().map(|value| value * factor(&tensor.name));
        *copy = TensorData::from_f32(&tensor.name, &shape, scaled);
    }
    assert!(model.tensors.iter().any(|tensor| tensor.ty == ty));
    (model, copy)
}

/// Between them, the cases have stacks of experts, heads that start inside a group of rows, and tables of which each
/// layer looks up a part.
#[test]
fn a_model_gives_the_results_and_scores_of_its_f32_copy() {
    let cases = [
        ("qwen3moe", 64, GgmlType::IQ1_S_R4),
        (tiny::IK_LAYOUT, 64, GgmlType::Q8_KV_R8),
        ("gemma4-per-layer", 64, GgmlType::IQ1_BN),
        ("mixtral", 96, GgmlType::IQ3_KS_R16),
        ("phi3-short", 256, GgmlType::IQ4_KS_R4),
    ];
    check_each(cases, |&(case, width, ty)| {
        let (model, copy) = retyped(Tiny::new(case).width(width).build(), ty, |_| 1.0);
        let [found, expected] = [model, copy].map(|model| {
            let folder = Folder::with(&model);
            folder.job("--chunks 1 -o out.gguf --sensitivity --weight-scores --report report.json");
            let mut report: serde_json::Value =
                serde_json::from_slice(&folder.read("report.json")).unwrap();
            for tensor in report["tensors"].as_array_mut().unwrap() {
                tensor.as_object_mut().unwrap().remove("type").unwrap();
            }
            let scores = [report["tensors"].take(), report["layers"].take()];
            (folder.entries("out.gguf"), scores)
        });
        assert_eq!(entries::errors(&found.0, &expected.0).worst, 0.0);
        assert_eq!(found.1, expected.1);
    });
}

#[test]
fn a_trellis_factor_applies_to_products_and_not_to_look_ups() {
    check_each(
        [(GgmlType::IQ2_KT, 1.05), (GgmlType::IQ3_KT, 1.01)],
        |&(ty, factor)| {
            let tiny = Tiny::new("llama").width(256).layers(1);
            let imatrix = |model: &Model| {
                Folder::with(model).imatrix(&format!(
                    "{JOB} --chunks 1 --process-output --precision f32"
                ))
            };
            let in_products = |name: &str| match name {
                "token_embd.weight" => 1.0,
                _ => factor,
            };
            let (model, copy) = retyped(tiny.build(), ty, in_products);
            let found = imatrix(&model);
            let errors = entries::errors(&found, &imatrix(&copy));
            assert!(errors.worst < 1e-4, "{errors:?}");
            assert_differs(&found, &imatrix(&retyped(tiny.build(), ty, |_| 1.0).1));
        },
    );
}

#[test]
fn a_tensor_that_ends_inside_a_group_of_rows_is_refused() {
    let mut model = Tiny::new("llama").build();
    let tensor = model.tensor_mut("output.weight");
    tensor.ty = GgmlType::Q8_0_R8;
    tensor.bytes = vec![0; tensor.ty.row_bytes(64).unwrap() * tiny::VOCABULARY_LEN].into();
    Folder::with(&model).refuses(JOB, &["output.weight", "261 rows", "groups of 8"]);
}

#[track_caller]
fn run_ik(folder: &Folder, tool: &str, args: &str) -> Run {
    let program = required_path("IK_LLAMA_CPP_BIN").join(tool);
    Run::of(args, folder.program(program, args).output().unwrap()).succeeded()
}

/// Has ik_llama.cpp store the layers' matrices in `ty`, guided by `imatrix.dat`.
fn quantize(folder: &Folder, ty: GgmlType, file: &str) {
    // It calls this one after a mix.
    let name = ty.name().replace("iq2_s_r4", "iq2_m_r4");
    let others = "--token-embedding-type f32 --output-tensor-type f32";
    let args = format!("--pure --imatrix imatrix.dat {others} model.gguf {file} {name} 1");
    run_ik(folder, "llama-quantize", &args);
}

#[test]
#[ignore = "needs IK_LLAMA_CPP_BIN"]
fn ik_llama_cpp_builds_files_that_decode_to_its_own_f32_copies() {
    let folder = Folder::with(&Tiny::new("llama").width(256).layers(1).build());
    folder.job("-o imatrix.dat");
    let is_tested = |&ty: &GgmlType| ty.dialect() == Dialect::Ik && Decoder::new(ty).is_ok();
    check_each(GgmlType::ALL.iter().copied().filter(is_tested), |&ty| {
        // ik_llama.cpp cannot convert four types back, so they are compared with one that has the same
        // values. The tolerance is a share of the largest weight.
        let (twin, tolerance) = match ty {
            GgmlType::MXFP4_R8 => (GgmlType::MXFP4, 0.0),
            GgmlType::BF16_R16 => (GgmlType::BF16, 0.0),
            GgmlType::IQ2_BN => (GgmlType::IQ2_BN_R4, 0.0),
            // Its factor is rounded to f16.
            GgmlType::IQ1_BN => (GgmlType::IQ2_BN_R4, 1.0 / 2048.0),
            // The copy is off by up to half a step, and the largest weight has 121 or more.
            GgmlType::IQ6_K => (ty, 0.5 / 121.0),
            _ => (ty, 0.0),
        };
        quantize(&folder, ty, "stored.gguf");
        let mut source = "stored.gguf";
        if twin != ty {
            source = "twin.gguf";
            quantize(&folder, twin, source);
        }
        let args = format!("--allow-requantize {source} copy.gguf F32 1");
        run_ik(&folder, "llama-quantize", &args);

        let [stored, copy] =
            ["stored.gguf", "copy.gguf"].map(|file| Gguf::from_bytes(folder.read(file)).unwrap());
        assert_eq!(stored.tensor("blk.0.ffn_up.weight").unwrap().ty, ty);
        for tensor in stored.tensors().iter().filter(|tensor| tensor.ty == ty) {
            let found = decode(ty, &tensor.shape, tensor.data.bytes());
            let expected = entries::floats(copy.tensor(&tensor.name).unwrap().data.bytes());
            assert_eq!(found.len(), expected.len());
            let largest = found.iter().map(|value| value.abs()).fold(0.0, f32::max);
            assert!(largest > 0.0);
            for (found, expected) in found.into_iter().zip(expected) {
                assert!(
                    (f64::from(found) - expected).abs() <= tolerance * f64::from(largest),
                    "{}: {found} against {expected}",
                    tensor.name
                );
            }
        }
    });
}

#[test]
#[ignore = "needs IK_LLAMA_CPP_BIN"]
fn ik_llama_cpp_builds_files_whose_perplexity_evaluate_repeats() {
    let folder = Folder::with(&Tiny::new("llama").width(256).build());
    folder.job("-o imatrix.dat --sensitivity --report report.json");
    let recipe = folder.run("recipe report.json --bpw 4 --format ik");
    let rules = recipe.succeeded().stdout;
    let args = format!("--imatrix imatrix.dat --custom-q {rules} model.gguf recipe.gguf Q4_K_M 1");
    run_ik(&folder, "llama-quantize", &args);
    quantize(&folder, GgmlType::IQ4_K, "plain.gguf");
    quantize(&folder, GgmlType::IQ4_K_R4, "interleaved.gguf");
    quantize(&folder, GgmlType::IQ2_KT, "trellis.gguf");

    let files = [
        "recipe.gguf",
        "plain.gguf",
        "interleaved.gguf",
        "trellis.gguf",
    ];
    check_each(files, |file| {
        let built = Gguf::from_bytes(folder.read(file)).unwrap();
        let mut types = built.tensors().iter().map(|tensor| tensor.ty);
        assert!(types.any(|ty| ty.dialect() == Dialect::Ik));
        let table = folder
            .run(&format!("evaluate {JOB} {file}"))
            .succeeded()
            .stdout;
        let mut last_row = table.lines().last().unwrap().split_whitespace();
        let found: f64 = last_row.nth(2).unwrap().parse().unwrap();

        let args = format!("-m {file} -f text.txt -c 64 -b 64 -t 1");
        let printed = run_ik(&folder, "llama-perplexity", &args).to_string();
        let (_, estimate) = printed.split_once("Final estimate").unwrap();
        let (before_error, _) = estimate.split_once(" +/-").unwrap();
        let expected: f64 = before_error.rsplit(' ').next().unwrap().parse().unwrap();
        println!("{expected} against\n{table}");
        // ik_llama.cpp rounds activations to 8 bits.
        assert!((found / expected - 1.0).abs() < 0.005);
    });
}
