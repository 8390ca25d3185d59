//! The files and the sizes of `quantize`, judged by llama.cpp.

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::{Codebook, GgmlType};
use lim_imatrix::recipe::Mix;
use lim_imatrix::stats::Report;

use crate::harness::{Folder, JOB, check_each};
use crate::llama_cpp;
use crate::support::tiny::{self, Tiny};

const JUDGED: &str = "-f other.txt -c 64 -b 64 -t 1";

fn folder_for(model: Tiny) -> Folder {
    let folder = Folder::with(&model.build());
    folder.write("text.txt", tiny::text_of_few_letters(1, 12 * 64 + 10));
    folder.write("other.txt", tiny::text_of_few_letters(2, 4 * 64 + 10));
    folder.job("-o imatrix.gguf --sensitivity --probe-effort 0.01 --report report.json");
    folder
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn llama_cpp_reads_every_type_as_we_wrote_it() {
    let folder = folder_for(Tiny::new("llama").width(256).layers(1));
    llama_cpp::save_logits(&folder, JUDGED);
    let base = Gguf::open(&folder.path("model.gguf")).unwrap();
    check_each(Codebook::types().chain([GgmlType::Q8_0]), |&ty| {
        // Only these tensors have rows of 256 values, which every type fits.
        let is_pinned = |name: &str| {
            ["attn_q.", "ffn_up.", "ffn_gate."]
                .iter()
                .any(|kind| name.contains(kind))
        };
        let pinned = base
            .tensors()
            .iter()
            .filter(|tensor| is_pinned(&tensor.name));
        let saved: usize = pinned
            .map(|tensor| tensor.data.bytes().len() - tensor.rows() * ty.row_bytes(256).unwrap())
            .sum();
        let size = base.file_bytes() as usize - saved + 2048;
        let flags = format!(
            r"--report report.json --size {size} --types f32 --pin (attn_q|ffn_up|ffn_gate)\.={ty}"
        );
        folder
            .run(&format!("quantize {JOB} --chunks 6 {flags} -o out.gguf"))
            .succeeded();
        let ours = folder
            .run("evaluate -m model.gguf -f other.txt -c 64 out.gguf --json")
            .succeeded()
            .stdout;
        let ours: serde_json::Value = serde_json::from_str(&ours).unwrap();
        let ours = ours["files"][1]["with_8_bit_activations"]["kl_divergence"]["mean"]
            .as_f64()
            .unwrap();
        let theirs = llama_cpp::divergence(&folder, "out.gguf", JUDGED);
        assert!(
            (theirs - ours).abs() < 0.1 * ours + 5e-4,
            "{theirs} against {ours}"
        );
    });
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn llama_cpp_finds_each_kind_of_model_better_than_the_stock_mix() {
    check_each(KINDS, |case| {
        let folder = folder_for(Tiny::new(case));
        llama_cpp::save_logits(&folder, JUDGED);
        llama_cpp::run(
            &folder,
            "llama-quantize",
            "--imatrix imatrix.gguf model.gguf stock.gguf Q4_K_M 1",
        );
        let flags = "--report report.json --size Q4_K_M";
        folder
            .run(&format!("quantize {JOB} {flags} -o ours.gguf"))
            .succeeded();
        let [stock, ours] = ["stock.gguf", "ours.gguf"].map(|file| {
            (
                folder.read(file).len(),
                llama_cpp::divergence(&folder, file, JUDGED),
            )
        });
        assert!(
            ours.0 <= stock.0 && ours.1 < stock.1,
            "{ours:?} against {stock:?}"
        );
    });
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn llama_cpp_loads_our_shards() {
    let folder = folder_for(Tiny::new("llama"));
    llama_cpp::save_logits(&folder, JUDGED);
    let flags = "--report report.json --size Q4_K_M --split-max-size 50KB";
    folder
        .run(&format!("quantize {JOB} {flags} -o ours.gguf"))
        .succeeded();
    let divergence = llama_cpp::divergence(&folder, "ours-00001-of-00002.gguf", JUDGED);
    assert!(divergence < 0.02, "{divergence}");
}

/// One model for each kind of mixer and FFN.
const KINDS: [&str; 9] = [
    "llama",
    "gpt2",
    "mixtral",
    "deepseek2",
    "qwen3next",
    "kimi-linear",
    "mamba",
    "granitehybrid",
    "lfm2",
];

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn the_size_of_each_stock_mix_is_that_of_llama_quantize() {
    const MIXES: &str = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M Q2_K_S Q2_K IQ3_XXS IQ3_XS Q3_K_S IQ3_S IQ3_M Q3_K_M Q3_K_L \
                         IQ4_XS IQ4_NL Q4_0 Q4_K_S Q4_K_M Q4_1 Q5_0 Q5_K_S Q5_K_M Q5_1 Q6_K Q8_0";
    check_each(
        [("llama", 16), ("gpt2", 9), ("mixtral", 8), ("falcon", 16)],
        |&(case, layers)| {
            let folder = Folder::with(&Tiny::new(case).width(256).layers(layers).build());
            folder.job("--chunks 1 -o imatrix.gguf --report report.json");
            let report = Report::read(&folder.path("report.json")).unwrap();
            for name in MIXES.split(' ') {
                let run = llama_cpp::run(
                    &folder,
                    "llama-quantize",
                    &format!("--dry-run --imatrix imatrix.gguf model.gguf {name}"),
                );
                let (_, rest) = run
                    .stderr
                    .split_once("quant size  =")
                    .unwrap_or_else(|| panic!("{run}"));
                let theirs: f64 = rest.split_whitespace().next().unwrap().parse().unwrap();
                let ours = (Mix::named(name).unwrap().file_bytes(&report)
                    - report.model.header_bytes) as f64
                    / f64::from(1 << 20);
                // It prints two decimals.
                assert!(
                    (ours - theirs).abs() < 0.006,
                    "{name}: {ours} MiB against {theirs}"
                );
            }
        },
    );
}
