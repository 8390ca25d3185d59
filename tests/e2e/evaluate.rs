//! All figures of `evaluate`, in each format and against `llama-perplexity`.

use std::fs;

use lim_imatrix::quant::GgmlType;
use serde_json::Value;

use crate::harness::{Folder, JOB};
use crate::llama_cpp;
use crate::support::tiny::{Model, Tiny};

pub fn figures(folder: &Folder, args: &str) -> Value {
    let run = folder
        .run(&format!("evaluate {JOB} --json {args}"))
        .succeeded();
    serde_json::from_str(&run.stdout).unwrap()
}

pub fn number(figures: &Value, pointer: &str) -> f64 {
    figures
        .pointer(pointer)
        .and_then(Value::as_f64)
        .expect(pointer)
}

/// Sets every `step`-th weight of one matrix to zero.
pub fn thinned(mut model: Model, step: usize) -> Model {
    model.edit("blk.1.ffn_down.weight", |weights| {
        weights
            .iter_mut()
            .step_by(step)
            .for_each(|weight| *weight = 0.0)
    });
    model
}

/// One input of the output matrix is huge, but has no weights. It harms only the rounding of its neighbours.
fn with_an_outlier() -> Model {
    let mut model = Tiny::new("llama").width(64).build();
    model.edit("output_norm.weight", |gains| gains[0] = 300.0);
    model.edit("output.weight", |weights| {
        weights
            .iter_mut()
            .step_by(64)
            .for_each(|weight| *weight = 0.0)
    });
    model
}

/// Gives the first number on the line of the summary that starts with each label.
fn by_llama_perplexity(folder: &Folder, file: &str, labels: &[&str]) -> Vec<f64> {
    // With fewer than 32 tokens at once, every build multiplies in its own kernels, and not in a BLAS.
    let text = "-f text.txt -c 64 -b 64 -ub 16 -t 1 --kl-divergence-base logits";
    let run =
        |args: &str| llama_cpp::run(folder, "llama-perplexity", &format!("{text} {args}")).stdout;
    run("-m model.gguf");
    // On a busy machine llama.cpp can exit before its logging thread has printed the summary.
    let mut attempts = (0..20).map(|_| run(&format!("-m {file} --kl-divergence")));
    let summary = attempts
        .find(|said| said.contains("Same top p:"))
        .expect("it prints a summary");
    let value = |label: &&str| {
        let rest = summary
            .lines()
            .find_map(|line| line.strip_prefix(label))
            .expect(label);
        rest.split_whitespace()
            .find_map(|word| word.parse().ok())
            .unwrap()
    };
    labels.iter().map(value).collect()
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn every_figure_is_that_of_llama_perplexity() {
    let folder = Folder::new("llama");
    folder.write("cut.gguf", thinned(Tiny::new("llama").build(), 3).bytes());
    let ours = &figures(&folder, "cut.gguf")["files"][1]["weights_only"];
    // Each has llama.cpp's label, our field, the factor between their units, and a relative tolerance.
    let rows = [
        ("Mean PPL(Q) ", "/perplexity/mean", 1.0, 1e-3),
        ("Mean    KLD", "/kl_divergence/mean", 1.0, 1e-2),
        ("Median  KLD", "/kl_median", 1.0, 1e-2),
        ("99.0%   KLD", "/kl_99", 1.0, 1e-2),
        ("99.9%   KLD", "/kl_99_9", 1.0, 1e-2),
        ("Maximum KLD", "/kl_max", 1.0, 1e-2),
        ("Mean    Δp", "/delta_p/mean", 100.0, 5e-2),
        ("RMS Δp", "/delta_p_rms", 100.0, 1e-2),
        ("Same top p", "/same_top_token/mean", 100.0, 2e-2),
    ];
    let theirs = by_llama_perplexity(&folder, "cut.gguf", &rows.map(|row| row.0));
    for ((label, field, factor, tolerance), theirs) in rows.into_iter().zip(theirs) {
        let ours = factor * number(ours, field);
        assert!(
            (ours / theirs - 1.0).abs() < tolerance,
            "{label}: {ours} against {theirs}"
        );
    }
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn the_figure_with_8_bit_activations_is_that_of_llama_perplexity() {
    let model = with_an_outlier();
    let folder = Folder::with(&model);
    folder.write("q8.gguf", model.quantized(GgmlType::Q8_0).bytes());
    let ours = &figures(&folder, "q8.gguf")["files"][1];
    let theirs = by_llama_perplexity(&folder, "q8.gguf", &["Mean    KLD"])[0];
    let rounded = number(ours, "/with_8_bit_activations/kl_divergence/mean");
    assert!(
        (rounded / theirs - 1.0).abs() < 0.1,
        "{rounded} against {theirs}"
    );
    assert!(number(ours, "/weights_only/kl_divergence/mean") < theirs / 10.0);
}

#[test]
fn it_is_pointed_out_when_rounded_activations_reverse_the_order() {
    let model = with_an_outlier();
    let folder = Folder::with(&model);
    folder.write("q8.gguf", model.quantized(GgmlType::Q8_0).bytes());
    folder.write("cut.gguf", thinned(with_an_outlier(), 40).bytes());
    let run = folder
        .run(&format!("evaluate {JOB} cut.gguf q8.gguf"))
        .succeeded();
    run.says(&[
        "note",
        "q8.gguf has better weights than cut.gguf",
        "reversed",
    ]);
    let plain = folder
        .run(&format!("evaluate {JOB} cut.gguf q8.gguf --weights-only"))
        .succeeded();
    assert!(
        plain.stdout == run.stdout && !plain.stderr.contains("reversed"),
        "{plain}"
    );

    // Floats take their input as it is.
    let files = &figures(&folder, "cut.gguf")["files"];
    assert_eq!(files[1]["weights_only"], files[1]["with_8_bit_activations"]);
    assert!(files[0]["with_8_bit_activations"].is_null());
}

#[test]
#[cfg_attr(windows, ignore = "Windows allows no < or | in a name")]
fn every_format_has_the_same_figures_and_no_private_folder() {
    let folder = Folder::new("llama");
    for (path, step) in [
        ("private/stock/<q>|.gguf", 3),
        ("private/refined/<q>|.gguf", 9),
        ("private/refined/only.gguf", 5),
    ] {
        fs::create_dir_all(folder.path(path).parent().unwrap()).unwrap();
        folder.write(path, thinned(Tiny::new("llama").build(), step).bytes());
    }
    let files = "private/stock/<q>|.gguf private/refined/<q>|.gguf";
    let json = figures(&folder, &format!("{files} private/refined/only.gguf"));
    let run = folder
        .run(&format!(
            "evaluate {JOB} {files} --markdown --html page.html"
        ))
        .succeeded();
    let page = String::from_utf8(folder.read("page.html")).unwrap();
    assert_eq!(json["scored_tokens"], 4 * 31);
    assert_eq!(json["files"][2]["name"], "refined/<q>|.gguf");
    assert_eq!(json["files"][3]["name"], "refined/only.gguf");

    let row = run
        .stdout
        .lines()
        .rfind(|line| line.contains("refined/") && line.starts_with('|'));
    let row = row.unwrap();
    assert!(row.starts_with(r"| refined/\<q\>\|.gguf | "), "{row}");
    let own = &json["files"][2]["weights_only"];
    let tail = ["/kl_median", "/kl_99", "/kl_99_9", "/kl_max"].map(|field| number(own, field));
    assert!(tail.is_sorted_by(|a, b| a < b));
    for cell in [format!("{:.4}", tail[0]), format!("{:.3}", tail[3])] {
        assert!(
            row.contains(&format!("| {cell} |")) && page.contains(&format!("<td>{cell}</td>")),
            "{row}"
        );
    }
    // So few tokens give no high percentile.
    assert!(!page.contains("99%") && !run.stdout.contains("99.9%"));
    assert_eq!(page.matches("<circle").count(), 2);
    for text in [json.to_string(), run.stdout, page.clone()] {
        assert!(!text.contains("private"), "{text}");
    }
    assert!(!page.contains("<q>"));
    folder.refuses(
        &format!("evaluate {JOB} model.gguf --html model.gguf"),
        &["also the model"],
    );
}
