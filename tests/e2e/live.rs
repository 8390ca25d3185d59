//! Checks against a running llama.cpp b9222: `LLAMA_CPP_BIN=DIR cargo test --test e2e -- --ignored live::`

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::GgmlType;

use crate::architectures::assert_agrees;
use crate::harness::{Folder, JOB, assert_differs, assert_same, check_each};
use crate::llama_cpp::{self, COMPARED};
use crate::support::entries::{self, errors};
use crate::support::tiny::{self, Tiny};

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn each_architecture_agrees_with_other_seeds_and_depths() {
    let runs = tiny::checked_by(tiny::Reference::B9222)
        .filter(|case| has_any_depth(case))
        .flat_map(|case| [(case, 2, 3), (case, 3, 4)]);
    check_each(runs, |&(case, seed, layers)| {
        let (seed, layers) = match (case, seed) {
            // llama.cpp rounds GELU to F16, which with this seed is enough to send a token to another expert.
            ("gemma4-moe", 2) => (4, layers),
            // llama.cpp aborts without the fourth layer, which is the first to scale its queries by position.
            ("llama4", 2) => (seed, 5),
            _ => (seed, layers),
        };
        let model = Tiny::new(case).seed(seed).layers(layers).build();
        let folder = Folder::with(&llama_cpp::suited_to_older_builds(model));
        folder.write("text.txt", tiny::text(seed, 200));
        assert_agrees(&folder, "", &llama_cpp::reference(&folder, ""));
    });
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn each_architecture_of_a_fixed_depth_agrees_with_another_seed() {
    let cases = tiny::checked_by(tiny::Reference::B9222).filter(|case| !has_any_depth(case));
    check_each(cases, |case| {
        let folder = Folder::with(&Tiny::new(case).seed(2).build());
        folder.write("text.txt", tiny::text(2, 200));
        assert_agrees(&folder, "", &llama_cpp::reference(&folder, ""));
    });
}

fn has_any_depth(case: &str) -> bool {
    tiny::cases().any(|swept| swept == case)
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn flags_that_change_the_result_change_it_alike() {
    let runs = [
        ("llama", "--rope-freq-base 200"),
        ("llama", "--rope-scale 5"),
        ("llama", "--rope-freq-scale 0.125"),
        ("llama", "--rope-scaling none"),
        (
            "llama",
            "--override-kv tokenizer.ggml.add_bos_token=bool:false",
        ),
        (
            "llama",
            "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.1",
        ),
        ("llama", "--chunk 1"),
        ("llama", "--override-kv llama.attention.causal=bool:false"),
        ("gemma3", "--override-kv gemma3.attention.causal=bool:false"),
        (
            "deepseek2",
            "--override-kv deepseek2.attention.causal=bool:false",
        ),
        ("qwen35", "--override-kv qwen35.attention.causal=bool:false"),
        ("qwen2", "--rope-scaling linear"),
        ("qwen2", "--yarn-orig-ctx 16"),
        ("qwen2", "--yarn-beta-fast 4 --yarn-beta-slow 0.1"),
        ("qwen2", "--yarn-ext-factor 0.5"),
        ("qwen3", "--yarn-attn-factor 1.3"),
        (
            "qwen3",
            "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32",
        ),
        ("mistral3", "--rope-scale 3"),
        ("deepseek2", "--rope-scale 40"),
        ("deepseek2-old", "--rope-freq-base 200 --yarn-orig-ctx 32"),
        (
            "deepseek2-old",
            "--override-kv deepseek2.expert_used_count=int:3",
        ),
        ("gemma2", "--rope-freq-base 200 --rope-scale 4"),
        ("gemma3", "--rope-freq-base 200 --rope-scale 2"),
        ("gemma4-per-layer", "--rope-freq-base 20 --rope-scale 4"),
        ("gpt-oss", "--rope-freq-base 200 --rope-scale 2"),
        (
            "gpt-oss",
            "--override-kv gpt-oss.attention.sliding_window=int:20",
        ),
        (
            "granite",
            "--override-kv granite.rope.scaling.finetuned=bool:false",
        ),
        ("phi3-short", "--rope-freq-base 200"),
        ("qwen35", "--rope-scaling yarn --rope-scale 4"),
    ];
    check_each(runs, |(case, flags)| {
        let folder = Folder::new(case);
        let reference = llama_cpp::reference(&folder, flags);
        assert_differs(
            &folder.imatrix(&format!("{JOB} {COMPARED}")),
            &reference.entries,
        );
        assert_agrees(&folder, flags, &reference);
    });
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn each_quantized_type_agrees() {
    let types = "q1_0 q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs \
                 iq3_s iq4_nl iq4_xs tq1_0 tq2_0 mxfp4 nvfp4";
    let folder = Folder::with(&Tiny::new("llama").width(256).layers(1).build());
    folder.job("-o for-quantizing.gguf");
    folder.write("source.gguf", folder.read("model.gguf"));
    check_each(types.split_whitespace(), |ty| {
        let args = format!(
            "--imatrix for-quantizing.gguf --tensor-type attn_={ty} source.gguf model.gguf q8_0"
        );
        llama_cpp::run(&folder, "llama-quantize", &args);
        assert_eq!(query_matrix(&folder, "model.gguf").0.name(), *ty);
        assert_agrees(&folder, "", &llama_cpp::reference(&folder, ""));
    });
}

fn query_matrix(folder: &Folder, model: &str) -> (GgmlType, Vec<u8>) {
    let model = Gguf::open(&folder.path(model)).unwrap();
    let tensor = model.tensor("blk.0.attn_q.weight").unwrap();
    (tensor.ty, tensor.data.bytes().to_vec())
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn llama_quantize_accepts_both_formats() {
    let runs =
        ["llama", "qwen3moe", "deepseek2"].map(|case| [(case, "out.dat"), (case, "out.gguf")]);
    check_each(runs.concat(), |&(case, imatrix)| {
        let folder = Folder::with(&Tiny::new(case).width(256).build());
        folder.job(&format!("--process-output -o {imatrix}"));
        // This mix refuses to run without an entry of the right length for each of its Q2_K tensors.
        llama_cpp::run(
            &folder,
            "llama-quantize",
            &format!("--imatrix {imatrix} model.gguf out.q q2_k_s"),
        );
        let keys = Gguf::open(&folder.path("out.q")).unwrap().metadata;
        assert_eq!(
            keys.usize("quantize.imatrix.entries_count").unwrap(),
            Some(folder.entries(imatrix).len())
        );
        assert_eq!(
            keys.usize("quantize.imatrix.chunks_count").unwrap(),
            Some(4)
        );
        assert_eq!(
            keys.str("quantize.imatrix.dataset").unwrap(),
            Some("text.txt")
        );
    });
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn llama_quantize_takes_an_imatrix_that_was_fitted_to_its_layout() {
    let folder = Folder::with(&Tiny::new(tiny::IK_LAYOUT).width(256).build());
    folder.write(
        "heads.gguf",
        Tiny::new(tiny::PER_HEAD_LAYOUT).width(256).build().bytes(),
    );
    folder.job("-o pooled.dat");
    let quantize = |imatrix: &str| {
        format!("--imatrix {imatrix} --tensor-type q_b|k_b|attn_output=f16 heads.gguf out.q q4_0")
    };
    let tool = llama_cpp::required_path("LLAMA_CPP_BIN").join("llama-quantize");
    let refusal = folder
        .program(tool, &quantize("pooled.dat"))
        .output()
        .unwrap()
        .stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("is different from tensor size"));
    folder
        .run("-m heads.gguf --in-file pooled.dat -o fitted.dat")
        .succeeded();
    llama_cpp::run(&folder, "llama-quantize", &quantize("fitted.dat"));
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn imatrix_files_pass_between_the_two_programs() {
    let folder = Folder::new("qwen3moe");
    let theirs = llama_cpp::reference(&folder, "").entries;
    folder
        .run("--in-file reference.gguf -o ours.dat")
        .succeeded();
    assert_same(&folder.entries("ours.dat"), &theirs);

    folder.job(&format!("{COMPARED} --precision f32 -o ours.gguf"));
    let counts = |name| entries::counts(&folder.path(name));
    assert_eq!(counts("ours.gguf"), counts("reference.gguf"));
    for ours in ["ours.dat", "ours.gguf"] {
        llama_cpp::run(
            &folder,
            "llama-imatrix",
            &format!("-m model.gguf --in-file {ours} -o back.gguf"),
        );
        assert!(
            errors(&folder.entries("back.gguf"), &folder.entries(ours)).worst < 1e-6,
            "{ours}"
        );
    }
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn shards_from_llama_gguf_split_are_read() {
    let folder = Folder::new("mixtral");
    llama_cpp::run(
        &folder,
        "llama-gguf-split",
        "--split-max-tensors 8 model.gguf part",
    );
    let split = folder.imatrix("-m part-00002-of-00003.gguf -f text.txt -c 64");
    assert_eq!(split, folder.imatrix(JOB));
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn every_flag_in_llama_cpps_help_is_known() {
    let folder = Folder::new("llama");
    let help = llama_cpp::run(&folder, "llama-imatrix", "--help").stdout;
    let is_flag = |word: &&str| word.starts_with('-') && !word.starts_with("---");
    let definitions = help.lines().filter(|line| line.starts_with('-'));
    let flags: Vec<_> = definitions
        .flat_map(|line| line.split_whitespace().take_while(is_flag))
        .collect();
    assert!(flags.len() > 200, "{help}");
    // An unknown flag is the first error, and the one added here ends the run before any flag is acted on.
    check_each(flags, |flag| {
        let run = folder.run(&format!("{} 1 --end-of-test", flag.trim_end_matches(',')));
        assert_eq!(run.code, Some(2), "{run}");
        assert!(
            run.stderr.contains("--end-of-test") || run.stderr.contains("is not supported"),
            "{run}"
        );
    });
}
