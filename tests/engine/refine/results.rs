//! What refining gains, and what it leaves alone.

use lim_imatrix::gguf::layer_of;
use lim_imatrix::quant::GgmlType;

use super::{REFINE, changed_tensors, divergences, few_letters, folder_for, refine};
use crate::harness::{Folder, check_each};
use crate::support::tiny::{self, Tiny};

const FILES: [&str; 2] = ["quant.gguf", "out.gguf"];

#[test]
fn every_architecture_gains_on_text_that_it_has_not_seen() {
    check_each(tiny::cases(), |case| {
        let mut base = Tiny::new(case).build();
        // Refining cannot change what is looked up, so the tables have no error here.
        let quantized = base.quantized(GgmlType::Q4_0);
        let folder = folder_for(&base, 8);
        for (tensor, rounded) in base.tensors.iter_mut().zip(quantized.tensors) {
            if layer_of(&tensor.name).is_some() {
                *tensor = rounded;
            }
        }
        folder.write("quant.gguf", base.bytes());
        let summary = refine(&folder, "-t 1").stdout;
        assert!(changed_tensors(&folder, FILES).len() > 3, "{summary}");
        let [before, after] = divergences(&folder, FILES);
        assert!(after < before, "{after} of {before}\n{summary}");
    });
}

#[test]
fn the_summary_names_every_quantized_tensor_and_the_input_stays() {
    let base = Tiny::new("mixtral").build();
    let folder = folder_for(&base, 16);
    let mut quantized = base.quantized(GgmlType::Q4_0);
    let name = "blk.1.attn_v.weight";
    *quantized.tensor_mut(name) = base.quantized(GgmlType::Q8_0).tensor_mut(name).clone();
    folder.write("quant.gguf", quantized.bytes());
    let summary = refine(&folder, "").stdout;
    assert!(folder.read("quant.gguf") == quantized.bytes());
    assert_eq!(
        folder.files(),
        ["model.gguf", "out.gguf", "quant.gguf", "text.txt"]
    );

    let changed = changed_tensors(&folder, FILES);
    for kind in ["attn_q", "attn_v", "ffn_up_exps", "ffn_down_exps", "output"] {
        let row = summary
            .lines()
            .find_map(|line| line.strip_prefix(&format!("{kind} ")))
            .expect(kind);
        let numbers: Vec<f64> = row
            .split_whitespace()
            .filter_map(|word| word.parse().ok())
            .collect();
        let [tensors, before, after, ..] = numbers[..] else {
            panic!("{summary}")
        };
        let is_of_kind = |name: &&String| lim_imatrix::gguf::split_name(name).1 == kind;
        assert_eq!(
            changed.iter().filter(is_of_kind).count() as f64,
            tensors,
            "{summary}"
        );
        // The nearest levels of Q4_0 leave about 0.6% of the energy of such weights.
        assert!(
            (0.003..0.012).contains(&before) && after < 0.8 * before,
            "{summary}"
        );
    }
    assert!(
        summary.contains("their types cannot be refined: 1 attn_v (q8_0)\n"),
        "{summary}"
    );
    assert!(
        summary.contains("does not go through them in a product: 1 token_embd (q4_0)\n"),
        "{summary}"
    );
}

/// `<s>` starts each chunk of 64 tokens, and each of six letters is ten times as frequent.
#[test]
fn the_first_token_is_kept_more_exactly_than_frequent_ones() {
    let base = Tiny::new("llama").width(256).layers(1).build();
    let folder = folder_for(&base, 32);
    refine(&folder, "");
    let values = |model: &tiny::Model, name: &str| {
        let mut values = vec![];
        model
            .clone()
            .decoded()
            .edit(name, |weights| values = weights.to_vec());
        values
    };
    let refined = tiny::Model::read(&folder.path("out.gguf"));
    let [old, new] = [&base, &refined].map(|model| values(model, "blk.0.attn_q.weight"));
    let errors = Vec::from_iter(old.iter().zip(new).map(|(old, new)| old - new));
    let [table, norm] =
        ["token_embd.weight", "blk.0.attn_norm.weight"].map(|name| values(&base, name));
    let error_for = |token: usize| {
        let input = Vec::from_iter(table[token * 256..].iter().zip(&norm).map(|(a, b)| a * b));
        let dot = |row: &[f32]| row.iter().zip(&input).map(|(a, b)| a * b).sum::<f32>();
        errors.chunks(256).map(|row| dot(row).powi(2)).sum::<f32>() / dot(&input)
    };
    let letters = (b'a'..=b'f').map(|letter| error_for(3 + usize::from(letter)));
    let (first, mean) = (error_for(1), letters.sum::<f32>() / 6.0);
    assert!(first < mean, "{first} against {mean}");
}

/// Feedback lowers the embedding's error in the logits, and raises it in the rows that are looked up. Which counts
/// more differs from one random model to the next.
#[test]
fn a_tied_embedding_gets_new_codes_only_if_the_file_gains() {
    let is_refined = |seed: u64| {
        let folder = folder_for(&Tiny::new("llama-tied").seed(seed).build(), 8);
        let summary = refine(&folder, "").stdout;
        let changed = changed_tensors(&folder, FILES);
        let is_changed = changed.contains(&"token_embd.weight".to_owned());
        assert!(changed.len() > 10, "{summary}");
        assert_eq!(
            summary.contains("did not gain: 1 token_embd"),
            !is_changed,
            "{summary}"
        );
        is_changed
    };
    assert!((1..100).any(is_refined) && !(1..100).all(is_refined));
}

#[test]
fn a_file_that_does_not_gain_is_copied() {
    let mut base = Tiny::new("llama").build();
    // Nothing reads this attention, so its new codes win their own trial and change no logit.
    base.edit("blk.0.attn_output.weight", |weights| weights.fill(0.0));
    let folder = folder_for(&base, 8);
    let name = "blk.0.attn_v.weight";
    *base.tensor_mut(name) = base.quantized(GgmlType::Q4_0).tensor_mut(name).clone();
    folder.write("quant.gguf", base.bytes());
    let run = refine(&folder, "");
    run.says(&["warning", "quant.gguf", "plain copy"]);
    assert!(run.stdout.contains("did not gain: 1 attn_v"), "{run}");
    assert!(folder.read("out.gguf") == base.bytes());
}

#[test]
fn a_base_with_no_more_bits_is_no_aim() {
    let folder = folder_for(&Tiny::new("llama").build(), 8);
    let mut base = Tiny::new("llama").build();
    let name = "blk.0.attn_k.weight";
    *base.tensor_mut(name) = base.quantized(GgmlType::Q4_0).tensor_mut(name).clone();
    folder.write("model.gguf", base.bytes());
    assert!(
        refine(&folder, "")
            .stdout
            .contains("no more bits: 1 attn_k (q4_0)")
    );
}

#[test]
fn refining_twice_changes_nothing_more() {
    let folder = folder_for(&Tiny::new("qwen3moe").build(), 8);
    refine(&folder, "");
    folder
        .run(&format!("{REFINE} out.gguf -o again.gguf"))
        .succeeded();
    assert!(folder.read("again.gguf") == folder.read("out.gguf"));
}

#[test]
fn a_short_text_gets_a_warning_and_two_chunks_an_error() {
    let folder = folder_for(&Tiny::new("llama").build(), 4);
    refine(&folder, "").says(&["warning", "short", "128 tokens", "needs 192"]);
    folder.write("text.txt", few_letters(1, 5));
    assert!(!refine(&folder, "").stderr.contains("warning"));
    folder.refuses(
        &format!("{REFINE} quant.gguf -o new.gguf --chunks 2"),
        &["three chunks"],
    );
}

/// Gives the divergence of the input in the last check, and the output.
fn check_and_output(folder: &Folder, data: &str) -> (String, Vec<u8>) {
    let args = format!("refine -m model.gguf -c 64 {data} quant.gguf -o out.gguf");
    let summary = folder.run(&args).succeeded().stdout;
    let before = summary.split(" before,").next().unwrap().rsplit(' ').next();
    (before.unwrap().to_owned(), folder.read("out.gguf"))
}

#[test]
fn the_chunks_of_the_last_check_choose_nothing() {
    let folder = folder_for(&Tiny::new("llama").build(), 8);
    let (check, output) = check_and_output(&folder, "-f text.txt");
    let mut in_check = 0;
    for chunk in 0..8 {
        let mut text = few_letters(1, 8);
        text.replace_range(chunk * 64 + 8..chunk * 64 + 56, &few_letters(2, 1)[..48]);
        folder.write("text.txt", text);
        let changed = check_and_output(&folder, "-f text.txt");
        if changed.0 != check {
            in_check += 1;
            assert!(changed.1 == output, "chunk {chunk}");
        }
    }
    assert_eq!(in_check, 1);
}

#[test]
fn the_last_check_has_chunks_of_every_data_set() {
    let folder = folder_for(&Tiny::new("llama").build(), 1);
    let checks = [[1, 2, 3], [4, 2, 3], [1, 4, 3], [1, 2, 4]].map(|seeds| {
        for (name, seed) in ["a.txt", "b.txt", "c.txt"].into_iter().zip(seeds) {
            folder.write(name, few_letters(seed, 8));
        }
        check_and_output(
            &folder,
            "--dataset a.txt --dataset b.txt --dataset c.txt --chunks 12",
        )
        .0
    });
    assert!(!checks[1..].contains(&checks[0]), "{checks:?}");
}
