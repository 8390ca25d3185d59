//! Which files `refine` and `evaluate` take for quantized copies of the base.

use lim_imatrix::gguf::{Gguf, TensorData};
use lim_imatrix::quant::GgmlType::{Q4_0, Q8_0};

use super::{REFINE, changed_tensors, folder_for, refine};
use crate::harness::{Folder, JOB, check_each};
use crate::support::random::Random;
use crate::support::tiny::{Model, Tiny};

const FILES: [&str; 2] = ["quant.gguf", "out.gguf"];

fn llama() -> Model {
    Tiny::new("llama").build()
}

/// Adds a product of rank 4 to the queries' weights, of this `size` beside them.
fn with_adapter(mut model: Model, width: usize, size: f32) -> Model {
    for name in ["blk.0.attn_q.weight", "blk.1.attn_q.weight"] {
        let mut random = Random::new(1, name);
        model.edit(name, |weights| {
            let down: Vec<_> = (0..4 * width).map(|_| random.bell()).collect();
            for row in weights.chunks_mut(width) {
                for direction in down.chunks(width) {
                    let factor = size * random.bell() / (4.0 * width as f32).sqrt();
                    for (weight, value) in row.iter_mut().zip(direction) {
                        *weight += factor * value;
                    }
                }
            }
        });
    }
    model
}

/// Gives each layer one tensor for the gates and the up projections of its four experts.
fn with_fused_experts(mut model: Model) -> Model {
    for layer in 0..2 {
        let name = |kind: &str| format!("blk.{layer}.ffn_{kind}_exps.weight");
        let up = model.tensor_mut(&name("up")).clone();
        model.tensors.retain(|tensor| tensor.name != up.name);
        let gate = model.tensor_mut(&name("gate"));
        let expert_bytes = up.bytes.len() / up.shape[2];
        let experts = gate
            .bytes
            .chunks(expert_bytes)
            .zip(up.bytes.chunks(expert_bytes));
        gate.bytes = experts.flat_map(|(gate, up)| [gate, up].concat()).collect();
        gate.shape[1] *= 2;
        gate.name = name("gate_up");
    }
    model
}

#[track_caller]
fn assert_evaluates_without_a_warning(folder: &Folder, file: &str) {
    let run = folder.run(&format!("evaluate {JOB} --chunks 1 --weights-only {file}"));
    assert!(!run.stderr.contains("warning"), "{run}");
    run.succeeded();
}

#[test]
fn refine_refuses_a_file_of_another_model_and_evaluate_marks_it() {
    let mut tuned = llama();
    tuned.edit("blk.1.ffn_norm.weight", |weights| weights[3] *= 1.001);
    let mut shuffled = llama();
    shuffled.edit("blk.1.ffn_up.weight", <[f32]>::reverse);
    let others = [
        (tuned, "blk.1.ffn_norm.weight holds other values"),
        (shuffled, "blk.1.ffn_up.weight holds other values"),
        (
            with_adapter(llama(), 64, 0.25),
            "attn_q.weight holds other values",
        ),
        (Tiny::new("llama").width(96).build(), "shape"),
        (
            Tiny::new("llama").layers(1).build(),
            "it has no tensor blk.1.",
        ),
        (
            Tiny::new("llama").layers(3).build(),
            "the base has no tensor",
        ),
    ];
    let folder = folder_for(&llama(), 4);
    for (other, cause) in others {
        folder.write("quant.gguf", other.quantized(Q4_0).bytes());
        let words = ["quant.gguf was not made from model.gguf", cause];
        folder.refuses(&format!("{REFINE} quant.gguf -o out.gguf"), &words);
        let run = folder.run(&format!("evaluate {JOB} --chunks 1 quant.gguf --markdown"));
        run.says(&words);
        assert!(
            run.succeeded()
                .stdout
                .contains("quant.gguf was not made from")
        );
    }
}

#[test]
fn an_adapter_that_is_smaller_than_the_rounding_is_noticed() {
    let base = Tiny::new("llama").width(512).build();
    let folder = folder_for(&base, 4);
    // Q4_0 has an error of 0.086.
    folder.write(
        "quant.gguf",
        with_adapter(base, 512, 0.06).quantized(Q4_0).bytes(),
    );
    folder.refuses(
        &format!("{REFINE} quant.gguf -o out.gguf"),
        &["not made from", "attn_q", "adapter"],
    );
}

#[test]
fn a_base_that_is_swapped_with_its_copy_is_refused() {
    let folder = folder_for(&llama(), 4);
    folder.write("q8.gguf", llama().quantized(Q8_0).bytes());
    let swaps = [("quant", "model"), ("quant", "q8"), ("q8", "model")];
    check_each(swaps, |(base, file)| {
        for command in ["evaluate", "refine -o out.gguf"] {
            let args = format!("{command} -f text.txt -c 64 -m {base}.gguf {file}.gguf");
            folder.refuses(&args, &["swapped"]);
        }
    });
}

#[test]
fn a_copy_in_more_bits_of_a_model_that_was_trained_in_few_is_no_swap() {
    let folder = folder_for(&llama().quantized(Q4_0), 4);
    folder.write(
        "wide.gguf",
        llama().quantized(Q4_0).decoded().quantized(Q8_0).bytes(),
    );
    assert_evaluates_without_a_warning(&folder, "wide.gguf");
}

#[test]
fn either_file_may_have_gone_through_q8_0() {
    let folder = folder_for(&llama(), 8);
    let rounded = llama().quantized(Q8_0).decoded();
    folder.write("floats.gguf", rounded.bytes());
    assert_evaluates_without_a_warning(&folder, "floats.gguf");
    folder.write("model.gguf", llama().quantized(Q8_0).bytes());
    refine(&folder, "");
    assert_evaluates_without_a_warning(&folder, "out.gguf");
}

#[test]
fn experts_whose_scales_underflow_are_accepted() {
    let mut base = Tiny::new("mixtral").build();
    base.edit("blk.1.ffn_up_exps.weight", |weights| {
        weights.iter_mut().for_each(|weight| *weight *= 1e-6)
    });
    let folder = folder_for(&base, 8);
    refine(&folder, "");
    assert_evaluates_without_a_warning(&folder, "quant.gguf");
}

#[test]
fn prediction_layers_and_a_head_for_drafting_are_copied() {
    let with = Tiny::new("qwen35").predictions(1, false).build();
    let without = Tiny::new("qwen35").predictions(0, false).build();
    let mut drafting = with.clone();
    let head = drafting.tensor_mut("token_embd.weight").clone();
    drafting.tensors.push(TensorData {
        name: "output_extra.weight".into(),
        ..head
    });
    for (base, other) in [(&with, &without), (&without, &with), (&with, &drafting)] {
        let folder = folder_for(base, 8);
        folder.write("quant.gguf", other.quantized(Q4_0).bytes());
        refine(&folder, "");
        assert!(changed_tensors(&folder, FILES).len() > 3);
        assert_evaluates_without_a_warning(&folder, "out.gguf");
    }
}

#[test]
fn experts_are_refined_whichever_file_has_fused_them() {
    let apart = Tiny::new("qwen3moe").build();
    let fused = with_fused_experts(apart.clone());
    for (layout, other) in [(&apart, &fused), (&fused, &apart)] {
        let folder = folder_for(layout, 16);
        refine(&folder, "");
        let expected = folder.read("out.gguf");
        let changed = changed_tensors(&folder, FILES);
        assert!(changed.iter().any(|name| name.ends_with("up_exps.weight")));
        folder.write("model.gguf", other.bytes());
        refine(&folder, "");
        assert!(folder.read("out.gguf") == expected);
    }
}

#[test]
fn a_file_counts_once_however_it_is_named() {
    let base = llama();
    let folder = folder_for(&base, 4);
    base.write_split(&folder.path("base"), 20);
    base.quantized(Q4_0).write_split(&folder.path("q"), 20);
    let glob = |name: &str| {
        [1, 2, 3]
            .map(|shard| format!("{name}-0000{shard}-of-00003.gguf"))
            .join(" ")
    };
    let inputs = format!("-m {} -f text.txt -c 64", glob("base"));
    let files = format!("{} ./q-00002-of-00003.gguf", glob("q"));
    let table = folder
        .run(&format!("evaluate {inputs} {files}"))
        .succeeded()
        .stdout;
    assert_eq!(table.lines().count(), 3, "{table}");
    folder
        .run(&format!("refine {inputs} {files} -o new.gguf"))
        .succeeded();
    assert!(Gguf::open(&folder.path("new-00001-of-00003.gguf")).is_ok());
    folder
        .run(&format!("{inputs} --report report.json"))
        .succeeded();
    let recipe = format!("recipe report.json --by layer --size {}", glob("q"));
    folder.run(&recipe).succeeded();
}
