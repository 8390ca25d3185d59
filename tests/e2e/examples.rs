//! The shell scripts in `examples/` and the commands of the README and the guide, with real quantizers.

use std::path::Path;
use std::process::Command;

use lim_imatrix::gguf::{Gguf, TensorData};
use lim_imatrix::quant::GgmlType;
use serde_json::json;

use crate::harness::{BINARY, Folder, Run};
use crate::llama_cpp::required_path;
use crate::support::random::Random;
use crate::support::tiny::{self, Model, Tiny};

fn run_script(folder: &Folder, peer: &str, line: &str, settings: &[(&str, &str)]) -> Run {
    let (script, args) = line.split_once(' ').unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("examples")
        .join(script);
    let mut command = folder.program(script, args);
    command.envs(settings.iter().copied());
    run_with_tools(command, peer)
}

/// Puts our binary and the tools of one peer on `PATH`.
fn run_with_tools(mut command: Command, peer: &str) -> Run {
    let mut folders = vec![
        Path::new(BINARY).parent().unwrap().to_owned(),
        required_path(peer),
    ];
    folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
    let output = command
        .env("PATH", std::env::join_paths(folders).unwrap())
        .output();
    Run::of(&format!("{:?}", command.get_args()), output.unwrap()).succeeded()
}

fn first_ranked(folder: &Folder, flags: &str) -> usize {
    let run = folder.run(&format!("rank imatrix.dat --top 1 --list {flags}"));
    run.succeeded().stdout.trim().parse().unwrap()
}

/// Gives the type of one kind of tensor in each of the first layers of `out.gguf`.
fn types(folder: &Folder, kind: &str, layers: usize) -> Vec<GgmlType> {
    let built = Gguf::from_bytes(folder.read("out.gguf")).unwrap();
    let type_in = |layer| {
        built
            .tensor(&format!("blk.{layer}.{kind}.weight"))
            .unwrap()
            .ty
    };
    (0..layers).map(type_in).collect()
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn experts_are_raised_beside_a_prediction_layer_that_has_no_entries() {
    let tiny = Tiny::new("qwen35moe").width(256).layers(2);
    let folder = Folder::with(&tiny.predictions(1, false).build());
    folder.job("--layer-similarity");
    let line = "raise-experts.sh model.gguf imatrix.dat imatrix.dat out.gguf";
    let settings = [("TOP", "1"), ("HIGH", "q5_K"), ("LOW", "iq2_xxs")];
    run_script(&folder, "LLAMA_CPP_BIN", line, &settings);

    let mut expected = [GgmlType::IQ2_XXS, GgmlType::IQ2_XXS, GgmlType::Q4_K];
    expected[first_ranked(&folder, "--by ffn --experts")] = GgmlType::Q5_K;
    assert_eq!(types(&folder, "ffn_gate_up_exps", 3), expected);
}

#[test]
#[ignore = "needs IK_LLAMA_CPP_BIN"]
fn ik_llama_cpp_builds_a_file_whose_important_blocks_are_raised() {
    let folder = Folder::with(&Tiny::new("llama").width(256).layers(3).build());
    folder.write("run.log", folder.job("--layer-similarity").stdout);
    let line = "custom-q.sh model.gguf imatrix.dat run.log out.gguf";
    run_script(&folder, "IK_LLAMA_CPP_BIN", line, &[("TOP", "1")]);

    for (half, kind) in [("attention", "attn_q"), ("ffn", "ffn_up")] {
        let mut expected = [GgmlType::IQ3_K; 3];
        expected[first_ranked(&folder, &format!("--by {half}"))] = GgmlType::IQ5_K;
        assert_eq!(types(&folder, kind, 3), expected);
    }
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn one_script_leads_from_a_data_set_to_a_refined_ladder_and_its_table() {
    let folder = Folder::with(&Tiny::new("llama").width(256).layers(1).build());
    let record = |seed| format!("{}\n", serde_json::json!({"text": tiny::text(seed, 60)}));
    folder.write("calib.jsonl", (0..16).map(record).collect::<String>());
    folder.write("held-out.jsonl", (16..20).map(record).collect::<String>());
    let line = "quantize.sh model.gguf calib.jsonl held-out.jsonl Q4_K_M out -c 64";
    run_script(&folder, "LLAMA_CPP_BIN", line, &[("BPW", "6")]);

    let card = String::from_utf8(folder.read("out/card.md")).unwrap();
    let (short_table, _) = card.split_once("<details>").unwrap();
    let mut names: Vec<_> = short_table
        .lines()
        .filter_map(|row| row.split(" | ").next()?.strip_prefix("| "))
        .collect();
    let refined = [
        "refined/6bpw.gguf",
        "refined/like-stock.gguf",
        "refined/stock.gguf",
    ];
    names.sort();
    assert_eq!(names[..2], ["File", "out/stock.gguf"]);
    assert_eq!(names[2..], refined);
}

/// Runs the shell blocks of a page in order, and each quantize command that `recipe` prints.
fn follow_page(page: &str, mut model: Model) -> Folder {
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}";
    model.metadata.set("tokenizer.chat_template", template);
    let folder = Folder::with(&model);
    folder.write("calib.txt", tiny::text(1, 1100));
    let chat = |seed| {
        let turn = |role, seed| json!({"role": role, "content": tiny::text(seed, 8)});
        format!(
            "{}\n",
            json!({"messages": [turn("user", seed), turn("assistant", seed + 1000)]})
        )
    };
    folder.write("chats.jsonl", (0..40).map(chat).collect::<String>());
    folder.write("held-out.jsonl", (120..124).map(chat).collect::<String>());

    let mut script = String::from(
        r#"set -e
        lim-imatrix() {
            command lim-imatrix "$@" 2>messages || { cat messages >&2; return 1; }
            eval "$(grep '^llama-quantize' messages)"
        }
        "#,
    );
    for block in page.split("```sh\n").skip(1) {
        let (commands, _) = block.split_once("```").unwrap();
        for line in commands.lines() {
            // The other checks run cargo, and only ik_llama.cpp has the flag.
            if line.starts_with("cargo ") || line.contains("--custom-q") {
                println!("SKIPPED in the manual's commands: {line}");
            } else {
                script += &format!("{line}\n");
            }
        }
    }
    folder.write("page.sh", script);
    run_with_tools(folder.program("bash", "-x page.sh"), "LLAMA_CPP_BIN");
    folder
}

/// Like SmolLM2-135M, the model has rows that suit no type under 4.25 bits.
#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn the_commands_of_the_readme_run() {
    let folder = follow_page(include_str!("../../README.md"), Tiny::new("llama").build());
    assert_eq!(folder.path("refined").read_dir().unwrap().count(), 1);
    assert!(folder.path("out/model-Q4_K_M.gguf").exists());
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn the_commands_of_the_guide_run() {
    // As in real models, the experts have most of the weights, in rows that take K-quants.
    const FFN: usize = 1024;
    let mut model = Tiny::new("mixtral").width(256).layers(1).build();
    model.metadata.set("llama.feed_forward_length", FFN as u32);
    let mut random = Random::new(1, "experts");
    for (kind, width, rows) in [("gate", 256, FFN), ("up", 256, FFN), ("down", FFN, 256)] {
        let tensor = model.tensor_mut(&format!("blk.0.ffn_{kind}_exps.weight"));
        let shape = [width, rows, tensor.shape[2]];
        let values = (0..shape.iter().product()).map(|_| random.below(2001) as f32 * 1e-4 - 0.1);
        *tensor = TensorData::from_f32(&tensor.name, &shape, values);
    }
    let folder = follow_page(include_str!("../../docs/guide.md"), model);
    let card = String::from_utf8(folder.read("card.md")).unwrap();
    assert!(card.contains("model-Q4_K_M.gguf"), "{card}");
    assert!(folder.path("out/card.md").exists() && folder.path("mine.gguf").exists());
}
