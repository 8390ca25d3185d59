//! Plans for the whole of DeepSeek-V3, from a sparse file that takes no disk.

use std::fs::File;

use lim_imatrix::gguf::{Metadata, TensorInfo, write_in_turn};
use lim_imatrix::quant::GgmlType;

use crate::harness::{Folder, Run};
use crate::support::tiny::{self, Tiny};

const WIDTH: usize = 7168;
const LAYERS: usize = 61;
const DENSE_LAYERS: usize = 3;
const EXPERTS: usize = 256;

fn keys() -> Metadata {
    let mut metadata = Tiny::new("deepseek2").build().metadata;
    for (key, size) in [
        ("block_count", LAYERS),
        ("embedding_length", WIDTH),
        ("leading_dense_block_count", DENSE_LAYERS),
        ("attention.head_count", 128),
        ("attention.q_lora_rank", 1536),
        ("attention.kv_lora_rank", 512),
        ("attention.key_length", 576),
        ("attention.value_length", 512),
        ("attention.key_length_mla", 192),
        ("attention.value_length_mla", 128),
        ("rope.dimension_count", 64),
        ("expert_count", EXPERTS),
        ("expert_used_count", 8),
    ] {
        metadata.set(format!("deepseek2.{key}"), size as u32);
    }
    metadata
}

fn shapes_in(layer: usize) -> Vec<(&'static str, Vec<usize>)> {
    let mut shapes = vec![
        ("attn_norm.weight", vec![WIDTH]),
        ("attn_q_a.weight", vec![WIDTH, 1536]),
        ("attn_q_a_norm.weight", vec![1536]),
        ("attn_q_b.weight", vec![1536, 128 * 192]),
        ("attn_kv_a_mqa.weight", vec![WIDTH, 576]),
        ("attn_kv_a_norm.weight", vec![512]),
        ("attn_k_b.weight", vec![128, 512, 128]),
        ("attn_v_b.weight", vec![512, 128, 128]),
        ("attn_output.weight", vec![128 * 128, WIDTH]),
        ("ffn_norm.weight", vec![WIDTH]),
    ];
    if layer < DENSE_LAYERS {
        shapes.extend([
            ("ffn_gate.weight", vec![WIDTH, 18_432]),
            ("ffn_up.weight", vec![WIDTH, 18_432]),
            ("ffn_down.weight", vec![18_432, WIDTH]),
        ]);
    } else {
        shapes.extend([
            ("ffn_gate_inp.weight", vec![WIDTH, EXPERTS]),
            ("exp_probs_b.bias", vec![EXPERTS]),
            ("ffn_gate_exps.weight", vec![WIDTH, 2048, EXPERTS]),
            ("ffn_up_exps.weight", vec![WIDTH, 2048, EXPERTS]),
            ("ffn_down_exps.weight", vec![2048, WIDTH, EXPERTS]),
            ("ffn_gate_shexp.weight", vec![WIDTH, 2048]),
            ("ffn_up_shexp.weight", vec![WIDTH, 2048]),
            ("ffn_down_shexp.weight", vec![2048, WIDTH]),
        ]);
    }
    shapes
}

fn folder_with_giant() -> Folder {
    let record = |name: String, shape: Vec<usize>| TensorInfo {
        ty: if shape.len() == 1 {
            GgmlType::F32
        } else {
            GgmlType::Q8_0
        },
        name,
        shape,
    };
    let mut records = vec![
        record("token_embd.weight".into(), vec![WIDTH, 129_280]),
        record("output.weight".into(), vec![WIDTH, 129_280]),
        record("output_norm.weight".into(), vec![WIDTH]),
    ];
    for layer in 0..LAYERS {
        for (kind, shape) in shapes_in(layer) {
            records.push(record(format!("blk.{layer}.{kind}"), shape));
        }
    }
    let folder = Folder::new("deepseek2");
    let mut file = File::create(folder.path("model.gguf")).unwrap();
    // The header is whole by the time that the first tensor is missed.
    write_in_turn(&mut file, &keys(), &records, std::iter::empty::<[u8; 0]>()).unwrap_err();
    file.set_len(665 << 30).unwrap();
    folder.write("text.txt", tiny::text(1, 214 * 512));
    folder
}

fn plan(folder: &Folder, flags: &str) -> Run {
    let job = "-m model.gguf -f text.txt -c 512 --chunks 213 --dry-run";
    folder.run(&format!("{job} {flags}")).succeeded()
}

/// Gives the reads of the model, or `None` on a machine that can cache it.
fn reads_in(run: &Run) -> Option<usize> {
    let (_, line) = run.stdout.split_once("bytes to read: ").unwrap();
    let (size, rest) = line.split_once(" (").unwrap();
    let bytes = parse_size::parse_size(size).unwrap() as f64;
    let reads = (bytes / (665_u64 << 30) as f64).round() as usize;
    rest.starts_with("the model once").then_some(reads)
}

#[test]
fn a_giant_is_read_only_a_few_times_in_little_memory() {
    let folder = folder_with_giant();
    for (threads, flags, most) in [
        (16, "8GiB --precision i16", 3),
        (16, "8GiB --precision i8", 3),
        (
            16,
            "24GiB --precision i16 --sensitivity --report report.json",
            4,
        ),
        (192, "12GiB --precision i16", 3),
    ] {
        let run = plan(&folder, &format!("-t {threads} --memory-limit {flags}"));
        let Some(reads) = reads_in(&run) else {
            return eprintln!("SKIPPED the plans for a giant: this machine can cache it");
        };
        assert!((2..=most).contains(&reads), "{}", run.stdout);
        assert!(run.stdout.contains(&format!("threads: {threads},")));
        assert!(run.stdout.contains("disk for checkpoints: up to"));
    }
    let ample = plan(&folder, "-t 16 --memory-limit 12GiB");
    assert!(!ample.stderr.contains("would cut that"), "{}", ample.stderr);
    let starved = plan(&folder, "-t 192 --memory-limit 4GiB");
    starved.says(&["of 192 threads, because"]);
    starved.says(&["GiB would cut that to"]);
}

#[test]
fn quantizing_a_giant_is_planned_in_12_gib_and_refused_on_too_small_a_disk() {
    let folder = folder_with_giant();
    let job = "quantize -m model.gguf -f text.txt --chunks 32 -t 2 --size Q4_K_M -o out --memory-limit 12GiB";
    let plan = folder.run(&format!("{job} --dry-run")).succeeded();
    if !plan.stderr.contains("a run would fail") {
        return eprintln!("SKIPPED the refusal of a full disk: this one has room for a giant");
    }
    folder.refuses(job, &["the disk of out", "the job needs"]);
}
