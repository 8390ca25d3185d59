//! Which weights get an entry, and that the user hears of the others up front.

use crate::harness::{Folder, JOB, check_each};
use crate::support::entries;
use crate::support::tiny::Tiny;

#[test]
fn weights_without_an_entry_are_listed_with_the_consequence() {
    let uncovered = [
        ("glm4moe", "blk.2."),
        ("qwen35", "blk.2."),
        ("gemma4-per-layer", "blk.3.attn_k"),
        ("deepseek4", "blk.1.attn_compressor_ape"),
        ("deepseek4", "output_hc_fn"),
    ];
    check_each(uncovered, |&(case, prefix)| {
        let folder = Folder::new(case);
        let (plan, run) = (folder.job("--dry-run"), folder.job(""));
        for said in [&(plan.stdout + &plan.stderr), &run.stderr] {
            assert!(
                said.contains(prefix) && said.to_lowercase().contains("iq2"),
                "{said}"
            );
        }
        assert!(
            folder
                .entries("imatrix.dat")
                .keys()
                .all(|name| !name.starts_with(prefix))
        );
    });
}

#[test]
fn a_dry_run_computes_and_writes_nothing() {
    let folder = Folder::new("llama");
    let plan = folder.job("--dry-run --report report.json");
    assert!(
        plan.stdout.contains("256") && !plan.stdout.contains("PPL"),
        "{plan}"
    );
    assert_eq!(folder.files(), ["model.gguf", "text.txt"]);
}

#[test]
fn the_output_tensor_gets_an_entry_only_on_request() {
    let outside_layers = |case, flags| {
        let entries = Folder::new(case).imatrix(&format!("{JOB} {flags}"));
        entries
            .into_keys()
            .filter(|name| !name.starts_with("blk."))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(outside_layers("llama", ""), "");
    assert_eq!(
        outside_layers("llama", "--process-output --no-ppl"),
        "output.weight"
    );
    assert_eq!(
        outside_layers("llama-tied", "--process-output"),
        "token_embd.weight"
    );
    let by_name = "--process-output --output-tensor-name token_embd.weight";
    assert_eq!(outside_layers("llama-tied", by_name), "token_embd.weight");
}

#[test]
fn an_unseen_expert_is_neutral_in_the_file_and_nowhere_else() {
    let mut model = Tiny::new("glm4moe").build();
    model.edit("blk.1.exp_probs_b.bias", |bias| bias[2] = -10.0);
    let (folder, name) = (Folder::with(&model), "blk.1.ffn_up_exps.weight");
    for output in ["out.dat", "out.gguf"] {
        folder
            .job(&format!("--output-frequency 1 -o {output}"))
            .says(&["warning", "saw no token"]);
        let experts = &folder.entries(output)[name];
        let neutral: Vec<_> = experts
            .chunks(64)
            .map(|expert| expert == [1.0; 64])
            .collect();
        assert_eq!(neutral, [false, false, true, false]);
        let statistics = folder
            .run(&format!("--in-file {output} --show-statistics"))
            .succeeded();
        assert!(statistics.stdout.contains("ffn_up_exps"), "{statistics}");
        assert!(
            !statistics.stdout.to_lowercase().contains("nan"),
            "{statistics}"
        );
    }
    assert_eq!(entries::counts(&folder.path("out.gguf"))[name][2], 0.0);
}

#[test]
fn zero_importance_gets_a_floor_and_the_tensor_is_named() {
    let mut model = Tiny::new("llama").build();
    model.edit("blk.1.ffn_norm.weight", |weights| weights[..32].fill(0.0));
    let folder = Folder::with(&model);
    for output in ["out.dat", "out.gguf"] {
        folder
            .job(&format!("-o {output}"))
            .says(&["blk.1.ffn_up.weight", "floor"]);
        let values = &folder.entries(output)["blk.1.ffn_up.weight"];
        assert!(
            values[..32]
                .iter()
                .all(|&value| value > 0.0 && value < 1e-6),
            "{values:?}"
        );
    }
}
