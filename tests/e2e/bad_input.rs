//! Bad input gets one line that names the cause, and leaves an earlier output alone.

use lim_imatrix::gguf::{TensorData, Value};
use lim_imatrix::quant::GgmlType;

use crate::harness::{Folder, JOB, check_each, native};
use crate::support::tiny::{self, Model, Tiny};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
const FOREIGN: [(&str, &[u8]); 4] = [
    ("Git LFS", LFS_POINTER),
    ("safetensors", b"\x02\0\0\0\0\0\0\0{}"),
    ("Parquet", b"PAR1\x15\x04\x15\0"),
    ("gzip", b"\x1f\x8b\x08\0\0\0\0\0"),
];

#[track_caller]
fn refuses_damaged(case: &str, damage: impl FnOnce(&mut Model), causes: &[&str]) {
    let mut model = Tiny::new(case).build();
    damage(&mut model);
    Folder::with(&model).refuses(JOB, causes);
}

#[test]
fn missing_files_are_named() {
    let folder = Folder::new("llama");
    folder.refuses("-m absent.gguf -f text.txt", &["absent.gguf"]);
    folder.refuses("-m model.gguf -f absent.txt", &["absent.txt"]);
    folder.refuses(&format!("{JOB} --in-file absent.dat"), &["absent.dat"]);
    folder.refuses("-m . -f text.txt", &["directory"]);
    folder.refuses("-m model.gguf -f .", &["directory"]);
}

#[test]
fn what_is_named_in_place_of_a_model_gets_its_way_out() {
    let model = Tiny::new("llama").build();
    let folder = Folder::with(&model);
    std::fs::create_dir(folder.path("hub")).unwrap();
    folder.write("hub/model.safetensors", "");
    let whole = folder.read("model.gguf");
    let (first, second) = whole.split_at(whole.len() / 2);
    folder.write("m.gguf.part1of2", first);
    folder.write("m.gguf-split-b", second);
    let shards = model.write_split(&folder.path("s"), 8);
    let joined: Vec<_> = shards
        .iter()
        .flat_map(|path| std::fs::read(path).unwrap())
        .collect();
    folder.write("joined.gguf", joined);
    let cases = [
        ("hub", "convert_hf_to_gguf.py"),
        (".", &native("such as ./joined.gguf")),
        ("owner/Model-7B-GGUF:Q8_0", "-hf owner/Model-7B-GGUF:Q8_0"),
        ("https://huggingface.co/owner/model", "-hf owner/model"),
        ("m.gguf.part1of2", "join all pieces"),
        ("m.gguf-split-b", "join all pieces"),
        ("joined.gguf", "llama-gguf-split --merge"),
    ];
    check_each(cases, |(name, way)| {
        folder.refuses(&format!("-m {name} -f text.txt"), &[way])
    });
    assert!(
        !folder
            .run("-m models/absent.gguf -f text.txt")
            .stderr
            .contains("-hf")
    );
}

#[test]
fn a_truncated_model_is_called_truncated() {
    let folder = Folder::new("llama");
    let whole = folder.read("model.gguf");
    for len in [10, 1000, whole.len() / 2, whole.len() - 40] {
        folder.write("model.gguf", &whole[..len]);
        folder.refuses(JOB, &["model.gguf", "truncated"]);
    }
    folder.write("model.gguf", "");
    folder.refuses(JOB, &["model.gguf", "empty"]);
}

#[test]
fn foreign_files_are_recognised() {
    check_each(FOREIGN, |(kind, bytes)| {
        let folder = Folder::new("llama");
        folder.write("foreign", bytes);
        folder.refuses("-m foreign -f text.txt -c 64", &["foreign", kind]);
        folder.refuses("-m model.gguf -f foreign -c 64", &["foreign", kind]);
        folder.refuses("--in-file foreign", &["foreign", kind]);
    });
}

#[test]
fn swapped_files_are_explained() {
    let folder = Folder::new("llama");
    folder.refuses("-m text.txt -f model.gguf -c 64", &["-m", "-f"]);
    folder.refuses("--in-file model.gguf", &["model.gguf", "-m"]);
    folder.job("-o out.gguf");
    folder.refuses("-m out.gguf -f text.txt -c 64", &["out.gguf", "--in-file"]);
}

#[test]
fn an_unsupported_architecture_or_tokenizer_is_named() {
    for (key, value) in [
        ("general.architecture", "rwkv7"),
        ("tokenizer.ggml.model", "plamo2"),
    ] {
        refuses_damaged(
            "llama",
            |model| drop(model.metadata.set(key, value)),
            &[value],
        );
    }
}

#[test]
fn a_type_without_a_decoder_is_refused_with_advice() {
    let retype = |model: &mut Model| {
        let tensor = model.tensor_mut("blk.1.attn_q.weight");
        tensor.ty = GgmlType::from_name("q4_0_4x4").unwrap();
        tensor.bytes = vec![0; tensor.ty.row_bytes(64).unwrap() * 64].into();
    };
    refuses_damaged(
        "llama",
        retype,
        &["blk.1.attn_q.weight", "q4_0_4x4", "ik_llama.cpp", "Q8_0"],
    );
}

#[test]
fn a_missing_tensor_is_named() {
    let missing = [
        ("llama", "token_embd.weight"),
        ("llama", "output_norm.weight"),
        ("llama", "blk.1.ffn_down.weight"),
        ("llama", "blk.1.attn_v.weight"),
        ("qwen3", "blk.0.attn_k_norm.weight"),
        ("mixtral", "blk.1.ffn_gate_inp.weight"),
        ("qwen2moe", "blk.1.ffn_gate_inp_shexp.weight"),
        ("deepseek2", "blk.1.attn_v_b.weight"),
        ("gemma2", "blk.1.post_ffw_norm.weight"),
        ("gpt-oss", "blk.1.attn_sinks.weight"),
        ("gpt2", "position_embd.weight"),
        ("qwen35", "blk.0.ssm_a"),
    ];
    check_each(missing, |&(case, name)| {
        refuses_damaged(
            case,
            |model| model.tensors.retain(|tensor| tensor.name != name),
            &[name],
        );
    });
}

#[test]
fn the_old_layout_with_a_tensor_per_expert_is_named() {
    let rename = |model: &mut Model| {
        model
            .tensors
            .iter_mut()
            .for_each(|tensor| tensor.name = tensor.name.replace("_exps.", ".0."));
    };
    refuses_damaged(
        "mixtral",
        rename,
        &["old layout", "tensor per expert", "convert the model again"],
    );
}

#[test]
fn a_key_that_llama_cpp_would_follow_and_we_do_not_is_refused() {
    for key in [
        "gemma3.rope.dimension_count_swa",
        "gemma3.attention.key_length_swa",
    ] {
        refuses_damaged(
            "gemma3",
            |model| drop(model.metadata.set(key, 8u32)),
            &[key],
        );
    }
}

#[test]
fn an_unexplained_tensor_is_never_skipped() {
    check_each(tiny::cases(), |case| {
        let name = "blk.1.attn_novelty.weight";
        let add = |model: &mut Model| {
            model
                .tensors
                .push(TensorData::from_f32(name, &[64, 2], [1.0; 128]))
        };
        refuses_damaged(case, add, &[name]);
    });
}

#[test]
fn a_tensor_of_the_wrong_shape_is_named() {
    for name in [
        "blk.0.attn_k.weight",
        "blk.1.ffn_norm.weight",
        "blk.1.ffn_down_exps.weight",
        "output.weight",
    ] {
        let narrow = |model: &mut Model| {
            let mut shape = model.tensor_mut(name).shape.clone();
            shape[0] -= 1;
            *model.tensor_mut(name) =
                TensorData::from_f32(name, &shape, vec![0.5; shape.iter().product()]);
        };
        refuses_damaged("qwen3moe", narrow, &[name]);
    }
}

#[test]
fn a_missing_or_mistyped_key_is_named() {
    for key in [
        "llama.block_count",
        "llama.embedding_length",
        "llama.attention.head_count",
    ] {
        refuses_damaged("llama", |model| drop(model.metadata.remove(key)), &[key]);
        refuses_damaged(
            "llama",
            |model| drop(model.metadata.set(key, "many")),
            &[key],
        );
    }
}

/// Some of these values are harmless, so a run may succeed; it must not crash or go silent.
#[test]
fn no_value_of_a_size_key_causes_a_crash() {
    let cases = [
        "deepseek2",
        "gemma3",
        "gemma4-per-layer",
        "glm4moe",
        "gpt2",
        "phi3-long",
        "qwen35moe",
    ];
    check_each(cases, |case| {
        let model = Tiny::new(case).build();
        let folder = Folder::with(&model);
        let sizes = model
            .metadata
            .iter()
            .filter(|(_, value)| matches!(value, Value::U32(_)));
        check_each(
            sizes.flat_map(|(key, _)| [0, 1, 7, u32::MAX].map(|size| (key, size))),
            |(key, size)| {
                let run = folder.run(&format!(
                    "{JOB} --chunks 1 -t 1 --override-kv {key}=int:{size}"
                ));
                let explains = run
                    .stderr
                    .lines()
                    .last()
                    .is_some_and(|line| line.starts_with("error: "));
                assert!(
                    run.code == Some(0) || (run.code == Some(1) && explains),
                    "{run}"
                );
            },
        );
    });
}

#[test]
fn too_little_text_says_how_much_is_needed() {
    let folder = Folder::new("llama");
    folder.refuses("-m model.gguf -f text.txt", &["267 tokens", "1024"]);
    folder.refuses(&format!("{JOB} --chunk 3"), &["267 tokens", "--chunk"]);
    folder.write("text.txt", "");
    folder.refuses(JOB, &["128"]);
}

#[test]
fn chunks_beyond_the_learned_positions_are_refused() {
    let folder = Folder::new("gpt2");
    folder.write("text.txt", tiny::text(1, 1100));
    folder.refuses("-m model.gguf -f text.txt -c 513", &["512"]);
}

#[test]
fn an_unwritable_output_is_found_before_the_work() {
    let folder = Folder::new("llama");
    for flag in ["-o", "--report", "--html"] {
        folder.refuses(&format!("{JOB} {flag} absent/out"), &["absent"]);
        folder.refuses(&format!("{JOB} {flag} ."), &["directory"]);
    }
}

#[test]
fn an_output_never_replaces_an_input_or_another_output() {
    let folder = Folder::new("llama");
    let inputs = || [folder.read("model.gguf"), folder.read("text.txt")];
    let before = inputs();
    folder.refuses(&format!("{JOB} -o model.gguf"), &["model.gguf"]);
    folder.refuses(&format!("{JOB} -o ./text.txt"), &["text.txt"]);
    folder.refuses(&format!("{JOB} --report model.gguf"), &["model.gguf"]);
    folder.refuses(&format!("{JOB} --html imatrix.dat"), &["imatrix.dat"]);
    folder.job("-o a.dat --report a.json --save-frequency 2");
    folder.refuses(
        "-m model.gguf --in-file a.dat -o model.gguf",
        &["model.gguf", "the model"],
    );
    folder.refuses(
        &format!("{JOB} --in-file a.dat.at_2 -o a.dat --save-frequency 2"),
        &["at_2", "--in-file"],
    );
    folder.refuses(
        &format!("{JOB} --report imatrix.dat.checkpoint"),
        &["checkpoint", "another output"],
    );
    folder.refuses(
        "merge-reports a.json --html a.json",
        &["a.json", "a report to read"],
    );
    folder.refuses(
        "merge-reports a.json -o out --html ./out",
        &["out", "another output"],
    );
    assert!(inputs() == before);
}

#[test]
#[cfg_attr(windows, ignore = "Windows allows no control character in a name")]
fn control_characters_in_a_warning_are_shown_as_escapes() {
    let folder = Folder::new("llama");
    folder.write(
        "red\x1b[31m.txt",
        [Folder::text().as_bytes(), b"\xff!"].concat(),
    );
    for command in ["", "tokenize"] {
        let flags = if command.is_empty() { "-c 64" } else { "" };
        let run = folder
            .run(&format!(
                "{command} -m model.gguf -f red\x1b[31m.txt {flags}"
            ))
            .succeeded();
        run.says(&["warning", "[31m.txt"]);
        assert!(!run.stderr.contains('\x1b'), "{run}");
    }
}

#[test]
fn an_unknown_architecture_gets_the_nearest_names() {
    let rename = |model: &mut Model| drop(model.metadata.set("general.architecture", "gemma9"));
    refuses_damaged("llama", rename, &["gemma9", "gemma2", "docs/models.md"]);
}

#[test]
fn weights_with_a_hadamard_transform_folded_in_are_refused() {
    let mut model = Tiny::new("qwen3").build();
    model.metadata.set("prism.hadamard.version", 1u32);
    Folder::with(&model).refuses(JOB, &["prism.hadamard"]);
}
