//! The shell scripts in `examples/`, with real quantizers.

use std::path::Path;

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::GgmlType;

use crate::harness::{BINARY, Folder, Run};
use crate::llama_cpp::required_path;
use crate::support::tiny::{self, Tiny};

/// Runs a script with our binary and the tools of one peer on `PATH`.
fn run_script(folder: &Folder, peer: &str, line: &str, settings: &[(&str, &str)]) -> Run {
    let (script, args) = line.split_once(' ').unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("examples")
        .join(script);
    let mut folders = vec![
        Path::new(BINARY).parent().unwrap().to_owned(),
        required_path(peer),
    ];
    folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
    let mut command = folder.program(script, args);
    command.env("PATH", std::env::join_paths(folders).unwrap());
    command.envs(settings.iter().copied());
    Run::of(line, command.output().unwrap()).succeeded()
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
    let names: Vec<_> = card
        .lines()
        .filter_map(|row| row.split(" | ").next()?.strip_prefix("| "))
        .collect();
    let refined = [
        "refined/6bpw.gguf",
        "refined/like-stock.gguf",
        "refined/stock.gguf",
    ];
    assert_eq!(names[1..3], ["model.gguf", "out/stock.gguf"]);
    assert_eq!(names[3..], refined);
}
