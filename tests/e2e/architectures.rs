//! Every architecture against llama.cpp's stored results.

use std::collections::BTreeSet;

use lim_imatrix::gguf::{Gguf, TensorData};
use lim_imatrix::model::architectures;
use lim_imatrix::quant::GgmlType;

use crate::fixtures;
use crate::harness::{Folder, JOB, assert_differs, assert_same, check_each};
use crate::llama_cpp::{COMPARED, Outcome, is_compared};
use crate::support::entries::{self, Entries, errors};
use crate::support::routing::Rerouting;
use crate::support::tiny::{self, Reference, Tiny};

pub const TOLERANCE: f64 = 2e-3;
const BLOCK_INDEXER: [&str; 2] = ["indexer.q_proj.weight", "indexer.k_proj.weight"];
/// In two chunks of 64 tokens.
const SCORED_TOKENS: f64 = 62.0;

/// Names that neither reference knows, each with the case whose stored result it must give.
const SECOND_NAMES: [(&str, &str); 2] = [("cohere2_moe", "cohere2moe"), ("glm5next", "glm5-next")];

/// Older builds of llama.cpp give tied embeddings no entry, and without flash attention run no indexer of blocks.
fn is_missing_from_older_builds(name: &str) -> bool {
    name == "token_embd.weight" || BLOCK_INDEXER.iter().any(|kind| name.ends_with(kind))
}

/// Every entry and the perplexity must agree. But on the default path a near tie may send one token to another
/// expert. Then every entry before that choice must still agree, and so must the median one.
#[track_caller]
pub fn assert_agrees(folder: &Folder, flags: &str, reference: &Outcome) {
    let [exact, default] = ["f32", "i16"].map(|precision| {
        let output = format!("{precision}.gguf");
        let run = folder.job(&format!(
            "{COMPARED} --precision {precision} -o {output} {flags}"
        ));
        let mut ours = folder.entries(&output);
        ours.retain(|name, _| is_compared(name));
        ours.retain(|name, _| {
            reference.entries.contains_key(name) || !is_missing_from_older_builds(name)
        });
        assert!(
            ours.keys().eq(reference.entries.keys()),
            "the entries are {:?}",
            ours.keys()
        );
        let perplexity_error = (run.perplexity() / reference.perplexity - 1.0).abs();
        println!(
            "{precision}: {:?}, perplexity off by {perplexity_error:.1e}",
            errors(&ours, &reference.entries)
        );
        (
            ours,
            perplexity_error,
            entries::counts(&folder.path(&output)),
        )
    });
    let agrees_fully = |(ours, perplexity_error, _): &(Entries, f64, _)| {
        errors(ours, &reference.entries).worst < TOLERANCE && *perplexity_error < 1e-3
    };
    assert!(agrees_fully(&exact), "with --precision f32");
    let (ours, perplexity_error, counts) = &default;
    let Some(rerouting) = Rerouting::between(counts, &exact.2) else {
        return assert!(
            agrees_fully(&default),
            "although all tokens went to the same experts"
        );
    };
    println!("{rerouting:?}");
    assert!(rerouting.tokens == 1.0 && rerouting.tokens_in_all_layers <= 3.0);
    assert!(errors(ours, &rerouting.unaffected(&reference.entries)).worst < TOLERANCE);
    assert!(errors(ours, &reference.entries).median < TOLERANCE);
    // Each changed choice may move its token's loss by a nat.
    assert!(*perplexity_error < rerouting.tokens_in_all_layers / SCORED_TOKENS);
}

#[test]
fn each_architecture_agrees_with_llama_cpp() {
    check_each(tiny::with_stored_results(), |case| {
        let (folder, reference) = fixtures::load(case, GgmlType::F32);
        assert_agrees(&folder, "", &reference);
    });
}

#[test]
fn a_second_name_gives_the_stored_result_of_the_first() {
    check_each(SECOND_NAMES, |&(name, case)| {
        let (_, reference) = fixtures::load(case, GgmlType::F32);
        let folder = Folder::with(&Tiny::new(case).build().renamed(name));
        assert_agrees(&folder, "", &reference);
    });
}

#[test]
fn every_architecture_has_a_model_with_a_stored_result() {
    let cases = tiny::with_stored_results().chain(tiny::checked_by(Reference::Transformers));
    let tested: BTreeSet<_> = cases
        .map(|case| Tiny::new(case).build().architecture().to_owned())
        .chain(SECOND_NAMES.map(|(name, _)| name.to_owned()))
        .collect();
    let untested: Vec<_> = architectures()
        .map(|known| known.name)
        .filter(|&name| !tested.contains(name))
        .collect();
    assert!(
        untested.is_empty(),
        "add a row to tests/support/tiny/table.txt for {untested:?}"
    );
}

#[test]
fn each_weight_type_agrees_with_llama_cpp() {
    check_each(fixtures::WEIGHT_TYPES, |&weights| {
        let (folder, reference) = fixtures::load("llama", weights);
        assert_agrees(&folder, "", &reference);
    });
}

#[test]
fn each_architecture_runs_from_q8_0() {
    check_each(tiny::cases(), |case| {
        // In its five layers, other choices of keys would drown the effect of the rounding itself.
        let flags = if *case == "mistral-large4" {
            "-okv mistral-large4.attention.indexer.top_k=int:64"
        } else {
            ""
        };
        let from = |weights| {
            Folder::with(&Tiny::new(case).weights(weights).build())
                .imatrix(&format!("{JOB} {flags}"))
        };
        let errors = errors(&from(GgmlType::Q8_0), &from(GgmlType::F32));
        // Q8_0 moves a weight by about 0.4%, and a few tokens to other experts.
        assert!(
            errors.median < 2e-2 && errors.worst > 0.0 && errors.worst < 0.15,
            "{errors:?}"
        );
    });
}

#[test]
fn the_ik_layout_pools_the_heads_of_the_old_one() {
    let (_, old) = fixtures::load("deepseek2-old", GgmlType::F32);
    let ours = Folder::new(tiny::IK_LAYOUT).imatrix(&format!("{JOB} {COMPARED} --precision f32"));
    assert!(errors(&ours, &old.entries).worst < TOLERANCE);

    // The first layer's queries and latents are the same in the new layout, but for the scale of the scores.
    let same_scale = "--override-kv deepseek2.rope.scaling.yarn_log_multiplier=float:0.0707";
    let per_head =
        Folder::new("deepseek2").imatrix(&format!("{JOB} {COMPARED} --precision f32 {same_scale}"));
    let pooled = ["blk.0.attn_k_b.weight", "blk.0.attn_v_b.weight"].map(|name| {
        let width = per_head[name].len() / 4;
        let mean = |column| {
            per_head[name]
                .iter()
                .skip(column)
                .step_by(width)
                .sum::<f64>()
                / 4.0
        };
        (name.to_owned(), (0..width).map(mean).collect())
    });
    let errors = errors(&ours, &Entries::from(pooled));
    assert!(errors.worst < 1e-4, "{errors:?}");
}

#[test]
fn counts_are_the_rows_that_each_weight_saw() {
    check_each(tiny::cases(), |case| {
        let folder = Folder::new(case);
        folder.job("--no-ppl -o out.gguf");
        for (name, counts) in entries::counts(&folder.path("out.gguf")) {
            let pools_heads = *case == tiny::IK_LAYOUT
                && (name.contains(".attn_k_b") || name.contains(".attn_v_b"));
            let rows_per_token = if name.contains("_exps") {
                2.0
            } else if *case == "deepseek41" && name == "blk.1.indexer.attn_k.weight" {
                // It gets a row for each pool of two tokens.
                0.5
            } else if pools_heads {
                4.0
            } else {
                1.0
            };
            assert_eq!(counts.iter().sum::<f64>(), rows_per_token * 256.0, "{name}");
        }
        let keys = Gguf::open(&folder.path("out.gguf")).unwrap().metadata;
        assert_eq!(keys.usize("imatrix.chunk_count").unwrap(), Some(4));
    });
}

#[test]
fn large_activation_outliers_keep_the_default_path_accurate() {
    let mut model = Tiny::new("qwen3").build();
    for (norm, readers) in [
        ("attn_norm", &["attn_q", "attn_k", "attn_v"][..]),
        ("ffn_norm", &["ffn_gate", "ffn_up"]),
    ] {
        // The same function, with one input channel a hundred times the size of the others.
        model.edit(&format!("blk.0.{norm}.weight"), |weights| {
            weights[5] *= 100.0
        });
        for reader in readers {
            let shrink = |weights: &mut [f32]| {
                weights[5..]
                    .iter_mut()
                    .step_by(64)
                    .for_each(|w| *w /= 100.0)
            };
            model.edit(&format!("blk.0.{reader}.weight"), shrink);
        }
    }
    let folder = Folder::with(&model);
    let errors = errors(
        &folder.imatrix(JOB),
        &folder.imatrix(&format!("{JOB} --precision f32")),
    );
    assert!(errors.worst < TOLERANCE, "{errors:?}");
}

#[test]
fn outlier_columns_in_the_weights_keep_the_default_path_accurate() {
    let readers = |case: &str| {
        if case == "llama" {
            ["ffn_gate", "ffn_up"]
        } else {
            ["ffn_gate_exps", "ffn_up_exps"]
        }
    };
    let runs = ["llama", "mixtral"]
        .map(|case| [30.0, 50.0, 70.0, 100.0, 300.0, 1e4, 1e6].map(|factor| (case, factor)));
    check_each(runs.concat(), |&(case, factor): &(&str, f32)| {
        // The same function, with two columns `factor` times as large and their inputs as much smaller.
        let mut model = Tiny::new(case).width(256).build();
        for norm in ["attn_norm", "ffn_norm"] {
            model.edit(&format!("blk.0.{norm}.weight"), |weights| {
                weights[..2].iter_mut().for_each(|w| *w /= factor)
            });
        }
        for reader in ["attn_q", "attn_k", "attn_v"]
            .into_iter()
            .chain(readers(case))
        {
            model.edit(&format!("blk.0.{reader}.weight"), |weights| {
                weights
                    .chunks_mut(256)
                    .flat_map(|row| &mut row[..2])
                    .for_each(|w| *w *= factor);
            });
        }
        let folder = Folder::with(&model);
        // With every expert in use, no near tie can hide or fake an error.
        let job = format!("{JOB} --override-kv llama.expert_used_count=int:4");
        let errors = errors(
            &folder.imatrix(&job),
            &folder.imatrix(&format!("{job} --precision f32")),
        );
        assert!(errors.worst < TOLERANCE, "{errors:?}");
    });
}

#[test]
fn attention_that_is_not_causal_sees_later_tokens_and_is_warned_of() {
    check_each(
        [("llama", "llama"), ("deepseek2", "deepseek2")],
        |(case, architecture)| {
            let folder = Folder::new(case);
            let flags = format!("--override-kv {architecture}.attention.causal=bool:false");
            folder
                .job(&flags)
                .says(&["warning", "causal is false", "perplexity"]);
            assert_differs(&folder.entries("imatrix.dat"), &folder.imatrix(JOB));
        },
    );
}

#[test]
fn overrides_and_rope_flags_act_as_the_keys_would() {
    let mut changed = Tiny::new("qwen3").build();
    changed.metadata.set("qwen3.rope.freq_base", 300.0);
    changed.metadata.set("qwen3.rope.scaling.type", "yarn");
    changed.metadata.set("qwen3.rope.scaling.factor", 4.0);
    changed
        .metadata
        .set("qwen3.rope.scaling.original_context_length", 32u32);
    let expected = Folder::with(&changed).imatrix(JOB);
    let folder = Folder::new("qwen3");
    assert_differs(&folder.imatrix(JOB), &expected);
    let spellings = [
        "--rope-freq-base 300 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32",
        "--rope-freq-base 300 --rope-scaling yarn --rope-freq-scale 0.25 --yarn-orig-ctx 32",
        "--override-kv qwen3.rope.freq_base=float:300,qwen3.rope.scaling.type=str:yarn \
         -okv qwen3.rope.scaling.factor=float:4 -okv qwen3.rope.scaling.original_context_length=int:32",
    ];
    check_each(spellings, |flags| {
        assert_same(&folder.imatrix(&format!("{JOB} {flags}")), &expected)
    });
}

#[test]
fn an_override_reaches_the_tokenizer() {
    let mut changed = Tiny::new("llama").build();
    changed.metadata.set("tokenizer.ggml.add_bos_token", false);
    let (folder, expected) = (Folder::new("llama"), Folder::with(&changed).imatrix(JOB));
    assert_differs(&folder.imatrix(JOB), &expected);
    assert_same(
        &folder.imatrix(&format!(
            "{JOB} -okv tokenizer.ggml.add_bos_token=bool:false"
        )),
        &expected,
    );
}

#[test]
fn an_indexer_of_blocks_has_the_entries_of_the_queries() {
    let entries = Folder::new("minimax-m3").imatrix(JOB);
    for kind in BLOCK_INDEXER {
        assert_eq!(
            entries[&format!("blk.1.{kind}")],
            entries["blk.1.attn_q.weight"]
        );
    }
}

#[test]
fn a_reranker_has_the_entries_of_its_language_model() {
    let mut model = Tiny::new("qwen3").build();
    let head = TensorData::from_f32("cls.output.weight", &[64, 2], [1.0; 128]);
    model.tensors.push(head);
    let folder = Folder::with(&model);
    folder.job("").says(&["cls.output.weight", "no entry"]);
    assert_same(
        &folder.entries("imatrix.dat"),
        &Folder::new("qwen3").imatrix(JOB),
    );
}

#[test]
fn the_manual_lists_and_counts_every_architecture() {
    let manual = include_str!("../../docs/models.md");
    let (table, _) = manual.split_once("Not supported").unwrap();
    check_each(architectures().map(|known| known.name), |name| {
        assert!(table.contains(&format!("`{name}`")));
    });
    let count = format!("{} architectures", architectures().count());
    assert!(include_str!("../../README.md").contains(&count));
}
