//! The similarity tables, the perplexity lines, and the way from a run's report to `rank`.

use std::collections::BTreeMap;

use lim_imatrix::gguf::Gguf;
use lim_imatrix::imatrix::Imatrix;
use regex::Regex;

use crate::harness::{Folder, check_each};
use crate::support::entries::floats;
use crate::support::tiny::{self, Tiny};

/// Cosines by layer for the layer, attention and FFN tables. Panics on any departure from their format.
pub fn similarity_tables(stdout: &str) -> [BTreeMap<usize, f64>; 3] {
    ["layer", "attention", "ffn"].map(|title| {
        let heading = format!("======================== sorted {title} importances\n");
        let (_, rest) = stdout
            .split_once(&heading)
            .unwrap_or_else(|| panic!("no {heading} in {stdout}"));
        let mut rows = vec![];
        for (rank, line) in rest
            .lines()
            .take_while(|line| !line.is_empty() && !line.starts_with('='))
            .enumerate()
        {
            let (layer, cosine) = (
                line[11..14].trim_start().parse::<usize>().unwrap(),
                &line[28..],
            );
            assert_eq!(
                line,
                format!("{rank:3}: Layer {layer:3}, <cos_sim> = {cosine}")
            );
            let digits = cosine
                .split('e')
                .next()
                .unwrap()
                .trim_start_matches(['-', '0', '.']);
            assert!(
                digits.replace('.', "").len() <= 6 && !digits.ends_with('0'),
                "not C's %g: {line}"
            );
            rows.push((layer, cosine.parse::<f64>().unwrap()));
        }
        assert!(
            rows.is_sorted_by_key(|(_, cosine)| cosine.abs()),
            "{stdout}"
        );
        rows.into_iter().collect()
    })
}

#[test]
fn every_architecture_has_every_layer_in_all_three_tables() {
    let has_both_halves = |case: &&str| !["mamba", "nemotron_h_moe"].contains(case);
    check_each(tiny::cases().filter(has_both_halves), |case| {
        let run = Folder::with(&Tiny::new(case).layers(4).build()).job("--chunks 1 --no-ppl -lsim");
        for table in similarity_tables(&run.stdout) {
            assert!(table.keys().copied().eq(0..4), "{run}");
            assert!(
                table
                    .values()
                    .all(|cosine| cosine.abs() > 0.0 && cosine.abs() < 1.0),
                "{run}"
            );
        }
    });
}

#[test]
fn a_layer_with_one_half_is_only_in_that_halfs_table() {
    let flags = "--chunks 1 --no-ppl -lsim";
    let run = Folder::with(&Tiny::new("nemotron_h_moe").layers(4).build()).job(flags);
    let [layers, attention, ffn] = similarity_tables(&run.stdout);
    assert!(
        attention.keys().eq(&[0, 2, 3]) && ffn.keys().eq(&[1]),
        "{run}"
    );
    assert_eq!(layers, attention.into_iter().chain(ffn).collect());

    let run = Folder::new("mamba").job(flags);
    assert!(
        run.stdout.contains("attention") && !run.stdout.contains("ffn"),
        "{run}"
    );
}

/// With silent branches the stream stays the embedding, so each cosine follows from two norms' weights.
#[test]
fn similarity_is_the_mean_cosine_of_normed_inputs_over_all_tokens() {
    let mut model = Tiny::new("llama-tied").build();
    for name in ["0.attn_output", "0.ffn_down", "1.attn_output", "1.ffn_down"] {
        model.edit(&format!("blk.{name}.weight"), |weights| weights.fill(0.0));
        model.edit(&format!("blk.{name}.bias"), |bias| bias.fill(0.0));
    }
    // Makes one mean negative, which must sort by its size and keep its sign.
    model.edit("blk.1.ffn_norm.weight", |weights| {
        weights.iter_mut().for_each(|weight| *weight *= -1.0)
    });
    let file = Gguf::from_bytes(model.bytes()).unwrap();
    let values = |name: &str| floats(file.tensor(&format!("{name}.weight")).unwrap().data.bytes());
    let (embeddings, text) = (values("token_embd"), Folder::text());
    let token = |place: usize| match text.as_bytes()[place.max(1) - 1] {
        _ if place.is_multiple_of(64) => 1,
        b' ' => 259,
        byte => 3 + usize::from(byte),
    };
    let mean_cosine = |first: &str, second: &str| {
        let (first, second) = (values(first), values(second));
        let cosine = |row: &[f64]| {
            let dot =
                |a: &[f64], b: &[f64]| (0..64).map(|i| a[i] * b[i] * row[i] * row[i]).sum::<f64>();
            dot(&first, &second) / (dot(&first, &first) * dot(&second, &second)).sqrt()
        };
        (0..256)
            .map(|place| cosine(&embeddings[64 * token(place)..]))
            .sum::<f64>()
            / 256.0
    };

    let tables = similarity_tables(&Folder::with(&model).job("--layer-similarity").stdout);
    for (layer, next) in [(0, "blk.1.attn_norm"), (1, "output_norm")] {
        let (attention, ffn) = (
            &*format!("blk.{layer}.attn_norm"),
            &*format!("blk.{layer}.ffn_norm"),
        );
        for (table, (from, to)) in
            tables
                .iter()
                .zip([(attention, next), (attention, ffn), (ffn, next)])
        {
            assert!(
                (table[&layer] - mean_cosine(from, to)).abs() < 1e-5,
                "{from} to {to}: {tables:?}"
            );
        }
    }
}

#[test]
fn stdout_holds_the_perplexity_and_then_the_tables() {
    let folder = Folder::new("llama");
    let perplexity = r"\[1\]\d+\.\d{4},\[2\]\d+\.\d{4},\[3\]\d+\.\d{4},\[4\](\d+\.\d{4}),\n";
    let estimate = r"Final estimate: PPL = (\d+\.\d{4}) \+/- \d+\.\d{5}\n";
    let tables = ["layer", "attention", "ffn"]
        .map(|title| format!(r"\n=+ sorted {title} .+\n(?:.+\n){{2}}"));
    let whole = Regex::new(&format!("^{perplexity}{estimate}{}$", tables.concat())).unwrap();
    let run = folder.job("--layer-similarity");
    let found = whole
        .captures(&run.stdout)
        .unwrap_or_else(|| panic!("{run}"));
    assert_eq!(found[1], found[2]);
    assert!(
        run.stdout
            .contains(&format!("[2]{:.4},", folder.job("--chunks 2").perplexity())),
        "{run}"
    );
    assert!(
        !run.stderr.contains(['\r', '\x1b']),
        "no terminal, so no bar and no colours: {run}"
    );
    assert_eq!(folder.job("--no-ppl").stdout, "");
}

#[test]
fn scores_change_nothing_else_in_the_imatrix() {
    let folder = Folder::new("qwen35moe");
    // A report brings the output's entry with it.
    folder.job("--no-ppl --process-output -o plain.dat");
    let run =
        folder.job("-lsim --lim-scores --weight-scores --report report.json --html report.html");
    let mut scored = Imatrix::read(&folder.path("imatrix.dat"), 64).unwrap();
    assert!(!std::mem::take(&mut scored.scores).layers.is_empty());
    assert_eq!(
        scored,
        Imatrix::read(&folder.path("plain.dat"), 64).unwrap()
    );
    assert!(
        run.stdout.contains("Tensor: ffn_gate_inp") && run.stdout.contains("ZD"),
        "{run}"
    );
    assert!(
        String::from_utf8(folder.read("report.html"))
            .unwrap()
            .contains("<svg")
    );
}

#[test]
fn rank_reads_the_report_of_a_run() {
    let folder = Folder::with(&Tiny::new("llama").layers(5).build());
    let [_, _, ffn] = similarity_tables(&folder.job("-lsim --report report.json").stdout);
    let mut layers: Vec<_> = ffn.keys().collect();
    layers.sort_by(|a, b| ffn[a].abs().total_cmp(&ffn[b].abs()));
    let (low, high) = (layers[0].min(layers[1]), layers[0].max(layers[1]));
    let run = folder
        .run("rank report.json --by ffn --top 2 --regex")
        .succeeded();
    assert_eq!(run.stdout, format!("({low}|{high})\n"));
}
