//! The paths that every real model takes and the small ones are too small for.

use std::{env, thread};

use lim_imatrix::kernels::Kernel;
use lim_imatrix::quant::GgmlType;
use sha2::{Digest, Sha256};

use crate::architectures::assert_agrees;
use crate::harness::{Folder, Run};
use crate::support::tiny::{self, Tiny, WIDE, WIDE_CHUNK};
use crate::{fixtures, llama_cpp};

/// What `llama-perplexity` b9222 prints for [`folder_with_damaged_copy`]: each label, its column in the table of
/// `evaluate`, its value, and the relative tolerance.
const RECORDED: [(&str, usize, f64, f64); 3] = [
    ("Mean PPL(Q) ", 2, 30_863.5, 1e-3),
    ("Mean    KLD", 4, 0.040_823, 1e-2),
    ("Same top p", 6, 66.352, 2e-2),
];

fn folder_with_damaged_copy() -> Folder {
    let mut model = Tiny::new(WIDE).build();
    let folder = Folder::with(&model);
    model.edit("blk.1.ffn_down.weight", |weights| {
        weights
            .iter_mut()
            .step_by(3)
            .for_each(|weight| *weight = 0.0)
    });
    folder.write("cut.gguf", model.bytes());
    folder.write("text.txt", tiny::text(1, 2 * WIDE_CHUNK + 10));
    folder
}

#[test]
fn its_imatrix_and_perplexity_agree_with_llama_cpp() {
    let (folder, reference) = fixtures::load(WIDE, GgmlType::F32);
    assert_agrees(&folder, &format!("-c {WIDE_CHUNK}"), &reference);
}

#[test]
fn its_divergence_over_several_tiles_agrees_with_llama_cpp() {
    let args = format!("evaluate -m model.gguf -f text.txt -c {WIDE_CHUNK} cut.gguf");
    let table = folder_with_damaged_copy().run(&args).succeeded().stdout;
    let row: Vec<f64> = table
        .lines()
        .last()
        .unwrap()
        .split_whitespace()
        .filter_map(|word| word.parse().ok())
        .collect();
    for (label, column, expected, tolerance) in RECORDED {
        assert!(
            (row[column] / expected - 1.0).abs() < tolerance,
            "{label}: {expected} against\n{table}"
        );
    }
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn the_recorded_divergence_is_that_of_llama_cpp() {
    let folder = folder_with_damaged_copy();
    let run = |args: &str| {
        let args = format!(
            "-f text.txt -c {WIDE_CHUNK} -b {WIDE_CHUNK} --kl-divergence-base logits {args}"
        );
        llama_cpp::run(&folder, "llama-perplexity", &args).stdout
    };
    run("-m model.gguf");
    // On a busy machine llama.cpp can exit before its logging thread has printed the summary.
    let mut attempts = (0..20).map(|_| run("-m cut.gguf --kl-divergence"));
    let said = attempts
        .find(|said| said.contains("Same top p:"))
        .expect("llama-perplexity prints a summary");
    for (label, _, recorded, tolerance) in RECORDED {
        let line = said
            .lines()
            .find(|line| line.starts_with(label))
            .expect(label);
        let found: f64 = line
            .split_whitespace()
            .find_map(|word| word.parse().ok())
            .unwrap();
        assert!((found / recorded - 1.0).abs() < tolerance / 2.0, "{said}");
    }
}

fn folder_with_outliers() -> Folder {
    let mut model = Tiny::new(WIDE).build();
    model.edit("blk.0.ffn_up.weight", |weights| weights[100 * 1024] = 50.0);
    let folder = Folder::with(&model);
    folder.write("text.txt", tiny::text(1, 2 * WIDE_CHUNK + 10));
    folder
}

/// Two chunks are enough rows for Strassen's scheme, and a wave of one chunk is not. The outliers send one strip
/// in a panel to `f32`.
#[test]
fn strassen_on_any_threads_gives_the_bytes_of_the_plain_product() {
    let folder = folder_with_outliers();
    let mut kernels = Kernel::available().into_iter();
    let kernel = kernels.find(|kernel| kernel.gains_from_strassen());
    let kernel = kernel.unwrap().name();
    let [one, many, plain] = ["-t 1", "-t 40", "-t 3 --output-frequency 1"].map(|flags| {
        let run = folder.job(&format!(
            "-c {WIDE_CHUNK} {flags} --kernel {kernel} -lsim --process-output"
        ));
        (run.stdout, folder.read("imatrix.dat"))
    });
    assert!(one == plain && many == plain);
}

#[test]
#[ignore = "needs ON_AVX512 and RELEASE_BINARY"]
fn emulated_avx512_gives_the_bytes_of_avx2() {
    let folder = folder_with_outliers();
    let job = format!("-q -m model.gguf -f text.txt -c {WIDE_CHUNK} -lsim --process-output");
    let stdout = folder
        .run(&format!("{job} --kernel avx2"))
        .succeeded()
        .stdout;
    let digest = Sha256::digest(folder.read("imatrix.dat"));
    let digest: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();

    let expected = format!("{stdout}{digest}  imatrix.dat\n");

    let [emulator, binary] =
        ["ON_AVX512", "RELEASE_BINARY"].map(|name| env::var(name).expect(name));
    // An emulator uses one core for minutes, so both run at once.
    let emulators = ["avx512-vnni", "avx512"].map(|kernel| {
        let script = format!(
            "./lim-imatrix {job} -o imatrix.dat --kernel {kernel} 2>/dev/null && sha256sum imatrix.dat"
        );
        let mut command = folder.program(&emulator, "");
        command.args([&script, &binary, "model.gguf", "text.txt"]);
        thread::spawn(move || Run::of(&script, command.output().unwrap()))
    });
    for emulated in emulators.map(|running| running.join().unwrap()) {
        assert_eq!(emulated.succeeded().stdout, expected);
    }
}
