//! LIM, scores from the weights, probes and `evaluate`, on models built so that the answer is known.

use lim_imatrix::quant::{GgmlType, is_quantizable};
use lim_imatrix::stats::{Report, TensorSummary};

use crate::harness::{Folder, JOB, assert_same, check_each};
use crate::support::entries::floats;
use crate::support::tiny::{self, Tiny};
use crate::{folder_with, report};

fn report_of(folder: &Folder, flags: &str) -> Report {
    folder.job(&format!("--report report.json {flags}"));
    report(folder, "report.json")
}

fn tensor<'a>(report: &'a Report, name: &str) -> &'a TensorSummary {
    report
        .tensors
        .iter()
        .find(|tensor| tensor.name == name)
        .unwrap()
}

#[test]
fn a_half_that_adds_nothing_has_a_lim_of_minus_one() {
    let mut model = Tiny::new("llama").layers(3).build();
    for name in ["blk.0.attn_output", "blk.0.ffn_down", "blk.2.attn_output"] {
        model.edit(&format!("{name}.weight"), |weights| weights.fill(0.0));
    }
    model.edit("blk.0.attn_norm.weight", |weights| weights.fill(2.0));
    model.edit("blk.1.attn_norm.weight", |weights| weights.fill(-3.0));
    let report = report_of(&Folder::with(&model), "");
    let is_unchanged = |layer: usize| {
        let lim = report.layers[layer].lim;
        [lim.layer, lim.attention, lim.ffn].map(|score| (score.mean + 1.0).abs() < 1e-6)
    };
    assert_eq!(
        [0, 1, 2].map(is_unchanged),
        [[true; 3], [false; 3], [false, true, false]]
    );
    // The second layer's attention sees the first one's input, reversed.
    let input_lim = |name| tensor(&report, name).input_lim.map(|score| score.mean);
    assert!((input_lim("blk.0.attn_k.weight").unwrap() - 1.0).abs() < 1e-6);
    assert!(input_lim("blk.1.ffn_down.weight").unwrap().abs() < 0.1);
    assert_eq!(input_lim("blk.2.attn_k.weight"), None);
}

#[test]
fn weight_scores_match_plain_arithmetic() {
    let model = Tiny::new("mixtral").build();
    let report = report_of(&Folder::with(&model), "--weight-scores");
    let matrices = || {
        model
            .tensors
            .iter()
            .filter(|t| t.name.starts_with("blk.1.") && is_quantizable(&t.name, &t.shape))
    };
    let weights: Vec<_> = matrices()
        .flat_map(|tensor| floats(&tensor.bytes))
        .collect();
    let mean_of = |term: &dyn Fn(f64) -> f64| {
        weights.iter().map(|&weight| term(weight)).sum::<f64>() / weights.len() as f64
    };
    let mean = mean_of(&|weight| weight);
    let deviation = mean_of(&|weight| (weight - mean).powi(2)).sqrt();
    assert!(
        (report.layers[1].zd.unwrap() - mean_of(&|weight| f64::from(weight - mean > deviation)))
            .abs()
            < 1e-4
    );

    for stored in matrices() {
        let (values, width) = (floats(&stored.bytes), stored.shape[0]);
        let by_power_iteration = |matrix: &[f64]| {
            let (mut vector, mut growth) = (vec![1.0; width], 0.0);
            for _ in 0..500 {
                let mut next = vec![0.0; width];
                for row in matrix.chunks(width) {
                    let dot: f64 = row.iter().zip(&vector).map(|(a, b)| a * b).sum();
                    next.iter_mut()
                        .zip(row)
                        .for_each(|(next, weight)| *next += dot * weight);
                }
                growth = next.iter().map(|value| value * value).sum::<f64>().sqrt();
                vector = next.iter().map(|value| value / growth).collect();
            }
            growth.sqrt()
        };
        let expected = values
            .chunks(width * stored.shape[1])
            .map(by_power_iteration)
            .fold(0.0, f64::max);
        let found = tensor(&report, &stored.name).spectral_norm.unwrap();
        assert!(
            (found / expected - 1.0).abs() < 1e-3,
            "{}: {found} against {expected}",
            stored.name
        );
    }
}

#[test]
fn every_quantizable_tensor_that_runs_has_a_sensitivity() {
    check_each(tiny::cases(), |case| {
        let report = report_of(&folder_with(Tiny::new(case), 2), "--sensitivity");
        for tensor in report
            .tensors
            .iter()
            .filter(|tensor| is_quantizable(&tensor.name, &tensor.shape))
        {
            let is_looked_up = tensor.name.contains("compressor_ape");
            let is_read = tensor.has_entry || is_looked_up || !tensor.name.starts_with("blk.");
            // Only these indexers leave keys out of so short a sequence.
            let chooses = case.ends_with("-sparse")
                || "glm-dsa deepseek32 dots3note hy_v4 mistral-large4 deepseek41 kimi-k31"
                    .split(' ')
                    .any(|it| it == *case);
            let runs = is_read && (chooses || !tensor.name.contains("indexer"));
            assert_eq!(
                tensor
                    .sensitivity
                    .is_some_and(|divergence| divergence > 1e-7),
                runs,
                "{tensor:?}"
            );
        }
    });
}

#[test]
fn a_probe_measures_its_own_tensor_alone() {
    let mut model = Tiny::new("llama").build();
    model.edit("blk.0.attn_output.weight", |weights| weights.fill(0.0));
    // These levels and scales are those of the probe's three bits.
    model.edit("blk.1.ffn_up.weight", |weights| {
        weights
            .iter_mut()
            .enumerate()
            .for_each(|(index, weight)| *weight = ((index + index / 64) % 8) as f32 / 16.0 - 0.25);
    });
    let report = report_of(&Folder::with(&model), "--sensitivity");
    let harmless = report.tensors.iter().filter(|tensor| {
        tensor
            .sensitivity
            .is_some_and(|divergence| divergence < 1e-6)
    });
    let harmless: Vec<_> = harmless
        .map(|tensor| tensor.name.trim_end_matches(".weight"))
        .collect();
    assert_eq!(
        harmless,
        [
            "blk.0.attn_q",
            "blk.0.attn_k",
            "blk.0.attn_v",
            "blk.0.attn_output",
            "blk.1.ffn_up"
        ]
    );
}

#[test]
fn an_outlier_before_the_output_steers_its_recipe_to_short_blocks() {
    let output_rule = |outlier: f32| {
        let mut model = Tiny::new("llama").width(256).build();
        model.edit("output_norm.weight", |weights| weights[0] = outlier);
        model.edit("output.weight", |weights| {
            weights
                .iter_mut()
                .step_by(256)
                .for_each(|weight| *weight = 0.0)
        });
        let folder = Folder::with(&model);
        report_of(&folder, "--sensitivity");
        let rules = folder
            .run("recipe report.json --bpw 5.3 --types q4_K,q5_K,q5_1,q8_0")
            .succeeded()
            .stdout;
        rules
            .lines()
            .find(|rule| rule.starts_with("^output"))
            .unwrap()
            .to_owned()
    };
    assert!(output_rule(1.0).ends_with("q5_K"));
    assert!(output_rule(300.0).ends_with("q5_1"));
}

#[test]
fn deep_models_keep_to_the_budget_with_a_probe_for_each_tensor() {
    let plan = |layers, effort| {
        let folder = folder_with(Tiny::new("deepseek2").width(512).layers(layers), 200);
        let plan = folder
            .job(&format!(
                "-c 512 --dry-run --sensitivity --probe-effort {effort}"
            ))
            .stdout;
        let line = plan
            .lines()
            .find(|line| line.starts_with("probes:"))
            .unwrap();
        let numbers: Vec<usize> = line
            .split(' ')
            .filter_map(|word| word.parse().ok())
            .collect();
        let [probes, tokens, _sequences, chunks] = numbers[..] else {
            panic!("{line}")
        };
        (probes, tokens, chunks)
    };
    let [shallow, deep, thorough] = [plan(24, 1.0), plan(61, 1.0), plan(61, 4.0)];
    assert!(
        shallow.2 <= 150 && deep.2 <= 150 && deep.1 < shallow.1,
        "{shallow:?} {deep:?}"
    );
    assert!(
        thorough.0 == deep.0 && thorough.1 > 3 * deep.1 && thorough.2 <= 600,
        "{thorough:?}"
    );
    let quick = plan(24, 0.3);
    assert!(quick.0 == shallow.0 && quick.2 <= 45, "{quick:?}");
}

#[test]
fn a_quick_look_finds_the_one_costly_tensor_among_its_neighbours() {
    let mut model = Tiny::new("llama").layers(8).build();
    // Large weights leave the tensor's relative error as it is.
    model.edit("blk.3.ffn_down.weight", |weights| {
        weights.iter_mut().for_each(|weight| *weight *= 8.0)
    });
    let folder = Folder::with(&model);
    let [full, quick] = ["1", "0.01"]
        .map(|effort| report_of(&folder, &format!("--sensitivity --probe-effort {effort}")));
    let cost = |report, layer| {
        tensor(report, &format!("blk.{layer}.ffn_down.weight"))
            .sensitivity
            .unwrap()
    };
    assert!((0.7..1.4).contains(&(cost(&quick, 3) / cost(&full, 3))));
    assert!(cost(&quick, 3) > 4.0 * cost(&quick, 4));
}

#[test]
fn probes_draw_on_every_data_set_and_on_short_chunks() {
    let folder = Folder::new("llama");
    let probes = |data: &str| {
        let args =
            format!("-m model.gguf {data} --sensitivity --probe-effort 0.01 --report report.json");
        folder.run(&args).succeeded();
        report(&folder, "report.json").probes
    };
    folder.write("a.txt", tiny::text(1, 600));
    for (mine, theirs) in [("a.txt", "b.txt"), ("b.txt", "a.txt")] {
        let [one, other] = [2, 3].map(|seed| {
            folder.write("b.txt", tiny::text(seed, 600));
            probes(&format!(
                "--dataset {mine} --dataset {theirs} -c 32 --chunks 32"
            ))
        });
        assert_ne!(one, other);
    }
    let [one, other] = [0, 100].map(|first| {
        let short = (first..first + 20).map(|seed| tiny::text(seed, 20));
        let documents: Vec<_> = short.chain([tiny::text(999, 130)]).collect();
        folder.write("b.txt", documents.join("@@@"));
        probes("-f b.txt --separator @@@ -c 256")
    });
    assert_ne!(one, other);
}

#[test]
fn a_report_gives_the_output_matrix_its_entry_tied_or_not() {
    for (case, name) in [("llama", "output.weight"), ("gemma2", "token_embd.weight")] {
        let folder = Folder::new(case);
        let expected = folder.imatrix(&format!("{JOB} --process-output"));
        for flags in ["--sensitivity", "--report report.json"] {
            assert_same(&folder.imatrix(&format!("{JOB} {flags}")), &expected);
        }
        assert!(tensor(&report(&folder, "report.json"), name).has_entry);
        assert!(!folder.imatrix(JOB).contains_key(name));
    }
}

/// Bytes, bits per weight, and then each figure with its error.
fn evaluation(folder: &Folder, quants: &str) -> Vec<Vec<f64>> {
    let table = folder
        .run(&format!(
            "evaluate -m model.gguf -f text.txt -c 64 {quants}"
        ))
        .succeeded()
        .stdout;
    table
        .lines()
        .skip(1)
        .map(|line| {
            line.split_whitespace()
                .filter_map(|word| word.parse().ok())
                .collect()
        })
        .collect()
}

#[test]
fn evaluate_ranks_copies_by_their_damage() {
    let folder = Folder::new("llama");
    folder.write(
        "q8.gguf",
        Tiny::new("llama").weights(GgmlType::Q8_0).build().bytes(),
    );
    folder.write("other.gguf", Tiny::new("llama").seed(2).build().bytes());
    let [base, same, close, far] = &evaluation(&folder, "model.gguf q8.gguf other.gguf")[..] else {
        panic!()
    };
    assert_eq!(
        (base[0], base[2]),
        (
            folder.read("model.gguf").len() as f64,
            folder.job("").perplexity()
        )
    );
    assert_eq!(far[2], folder.job("-m other.gguf --force").perplexity());
    assert_eq!((same[4], same[6]), (0.0, 100.0));
    assert!(
        close[4] > 0.0 && close[4] < 0.01 && close[6] > 90.0,
        "{close:?}"
    );
    assert!(far[4] > 0.3 && far[6] < 10.0, "{far:?}");
}

#[test]
fn evaluate_and_recipe_give_one_file_the_same_bits_per_weight() {
    let folder = Folder::new("llama");
    folder.write(
        "q8.gguf",
        Tiny::new("llama").weights(GgmlType::Q8_0).build().bytes(),
    );
    report_of(&folder, "");
    let bytes = folder.read("q8.gguf").len() + 600;
    let recipe = folder
        .run(&format!(
            "recipe report.json --by layer --types q8_0 --size {bytes}"
        ))
        .succeeded();
    recipe.says(&[&format!(
        " {:.3} bits per weight",
        evaluation(&folder, "q8.gguf")[1][1]
    )]);
}
