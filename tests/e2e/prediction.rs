//! Layers for next-token prediction, against llama.cpp b10572 as `prediction_reference.cpp` drives it.
//!
//! To write the fixtures again, build that program into the folder of llama.cpp's tools, and run
//!
//!     LLAMA_CPP_BIN=DIR cargo test --test e2e -- --ignored prediction::regenerate

use lim_imatrix::gguf::layer_of;

use crate::fixtures;
use crate::harness::{Folder, JOB, assert_same, check_each};
use crate::llama_cpp::{self, COMPARED, Outcome};
use crate::support::entries::{self, Entries, errors};
use crate::support::tiny::{Model, Tiny};

const LAYERS: usize = 3;

/// Each case has a number of prediction layers, and says whether they have their own embedding, norm and head.
const CASES: [(&str, usize, bool); 12] = [
    ("qwen3next", 1, false),
    ("qwen35", 1, true),
    ("qwen35moe", 1, false),
    ("deepseek2", 1, true),
    ("glm-dsa", 1, true),
    ("deepseek4", 1, true),
    ("hy_v3", 1, true),
    ("cohere2moe", 1, true),
    ("bailingmoe3", 1, false),
    ("nemotron_h_moe", 1, false),
    ("step35", 3, true),
    ("mimo2", 2, false),
];

fn model(case: &str, predictions: usize, own_ends: bool) -> Model {
    let tiny = Tiny::new(case).layers(LAYERS);
    llama_cpp::suited_to_older_builds(tiny.predictions(predictions, own_ends).build())
}

fn predicts(name: &str) -> bool {
    layer_of(name).is_some_and(|layer| layer >= LAYERS)
}

/// llama.cpp has no product with a table, and runs no indexer in these layers.
fn comparable(mut entries: Entries) -> Entries {
    entries.retain(|name, _| {
        predicts(name) && !name.contains("embed_tokens") && !name.contains("indexer")
    });
    entries
}

#[track_caller]
fn assert_agrees(folder: &Folder, reference: &Outcome) {
    let run = folder.job(&format!("{COMPARED} --nextn --precision f32"));
    assert!(!run.stderr.contains("--nextn"), "{run}");
    let ours = comparable(folder.entries("imatrix.dat"));
    assert!(
        ours.keys().eq(reference.entries.keys()),
        "{:?}",
        ours.keys()
    );
    let errors = errors(&ours, &reference.entries);
    println!("{errors:?}");
    assert!(errors.worst < 1e-3);
    assert!((run.perplexity() / reference.perplexity - 1.0).abs() < 1e-3);
}

#[test]
fn each_architecture_agrees_with_llama_cpp() {
    check_each(CASES, |&(case, predictions, own_ends)| {
        let folder = Folder::with(&model(case, predictions, own_ends));
        assert_agrees(&folder, &fixtures::read(&format!("{case}-nextn"), &folder));
    });
}

/// llama.cpp cannot run these layers in glm4moe, which computes what hy_v3 does under other names.
#[test]
fn glm4moe_agrees_with_its_twin() {
    let twin = model("hy_v3", 1, true);
    let reference = fixtures::read("hy_v3-nextn", &Folder::with(&twin));
    let mut glm = twin.renamed("glm4moe");
    for tensor in &mut glm.tensors {
        let name = tensor.name.replace("ffn_norm", "post_attention_norm");
        tensor.name = name.replace("exp_probs_b", "exp_probs_b.bias");
    }
    assert_agrees(&Folder::with(&glm), &reference);
}

#[test]
fn the_other_entries_stay_as_they_are_and_every_weight_has_one() {
    check_each(CASES, |&(case, predictions, own_ends)| {
        let folder = Folder::with(&model(case, predictions, own_ends));
        folder.job("").says(&["get no entry", "--nextn"]);
        let without = folder.entries("imatrix.dat");
        let run = folder.job("--nextn");
        assert!(!run.stderr.contains("prediction"), "{run}");
        let mut with = folder.entries("imatrix.dat");
        if own_ends {
            assert_eq!(with["blk.3.nextn.embed_tokens.weight"], [1.0; 64]);
        }
        with.retain(|name, _| !predicts(name));
        assert_eq!(with, without);
    });
}

#[test]
fn each_further_layer_sees_one_token_fewer_in_each_chunk() {
    let folder = Folder::with(&model("step35", 3, false));
    let tokens = |flags: &str| {
        folder.job(&format!("--nextn --no-ppl -o out.gguf {flags}"));
        let counts = entries::counts(&folder.path("out.gguf"));
        [3, 4, 5].map(|layer| counts[&format!("blk.{layer}.nextn.eh_proj.weight")][0])
    };
    assert_eq!(tokens("--chunks 2"), [126.0, 124.0, 122.0]);
    assert_eq!(tokens("--chunks 2 -c 4"), [6.0, 4.0, 2.0]);
}

/// Writes the model's own layers to `model.gguf`, and the others to `draft.gguf`, as the converter does.
fn in_two_files(whole: &Model) -> Folder {
    let mut trunk = whole.clone();
    trunk.tensors.retain(|tensor| !predicts(&tensor.name));
    let mut draft = whole.clone();
    draft
        .tensors
        .retain(|tensor| predicts(&tensor.name) || layer_of(&tensor.name).is_none());
    let folder = Folder::with(&trunk);
    folder.write("draft.gguf", draft.bytes());
    folder
}

#[test]
fn a_file_of_their_own_gives_the_same_entries() {
    check_each(["qwen35", "step35", "deepseek4"], |case| {
        let whole = model(case, 1, true);
        assert_same(
            &in_two_files(&whole).imatrix(&format!("{JOB} -md draft.gguf")),
            &Folder::with(&whole).imatrix(&format!("{JOB} --mtp")),
        );
    });
}

#[test]
fn a_wrong_use_of_the_two_files_is_explained() {
    let folder = in_two_files(&model("qwen35", 1, false));
    folder.write("other.gguf", model("step35", 1, false).bytes());
    folder.write("whole.gguf", model("qwen35", 1, false).bytes());
    folder.job("--nextn").says(&["no effect", "-md"]);
    let text = "-f text.txt -c 64";
    folder.refuses(&format!("-m draft.gguf {text}"), &["draft.gguf", "-md"]);
    folder.refuses(&format!("{JOB} -md other.gguf"), &["other.gguf", "step35"]);
    folder.refuses(&format!("{JOB} -md model.gguf"), &["no layers"]);
    folder.refuses(
        &format!("-m whole.gguf {text} -md draft.gguf"),
        &["of its own"],
    );
    folder.refuses(
        &format!("{JOB} -md draft.gguf -o draft.gguf"),
        &["draft.gguf"],
    );
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn the_lowest_stock_types_need_the_flag() {
    let tiny = Tiny::new("qwen35").width(256).predictions(1, true);
    let folder = Folder::with(&tiny.build());
    let quantizes = |flags: &str| {
        folder.job(flags);
        let tool = llama_cpp::required_path("LLAMA_CPP_BIN").join("llama-quantize");
        let args = "--imatrix imatrix.dat model.gguf out.gguf IQ2_XXS 1";
        folder
            .program(tool, args)
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(!quantizes("") && quantizes("--nextn"));
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN with prediction_reference in it, and rewrites the fixtures"]
fn regenerate() {
    check_each(CASES, |&(case, predictions, own_ends)| {
        let folder = Folder::with(&model(case, predictions, own_ends));
        let run = folder.run("tokenize -m model.gguf -f text.txt").succeeded();
        let ids = run.stdout.split(|c: char| !c.is_ascii_digit());
        let mut tokens: Vec<_> = ids.filter(|id| !id.is_empty()).take(128).collect();
        // Each chunk starts with `<s>`.
        tokens[64] = tokens[0];
        let args = format!("model.gguf 64 {}", tokens.join(" "));
        let printed = llama_cpp::run(&folder, "prediction_reference", &args).stdout;
        let entry = |line: &str| {
            let (name, values) = line.split_once(": ").unwrap();
            let values = values.split(' ').map(|value| value.parse().unwrap());
            (name.to_owned(), values.collect())
        };
        let outcome = Outcome {
            entries: printed.lines().map(entry).collect(),
            perplexity: llama_cpp::reference(&folder, "").perplexity,
        };
        fixtures::write(&format!("{case}-nextn"), &folder, &outcome);
    });
}
