//! `.in_sum` and `.stats`, against a file of llama.cpp's.
//!
//! `data/imatrix/signed-sums.gguf` is from the branch that brought them (EAddario/llama.cpp, `imatrix`), run on the tiny
//! `deepseek2` with three layers: `llama-imatrix -c 64 -b 64 --chunks 2 --process-output -fa off -ctk f32 -ctv f32`.

use lim_imatrix::gguf::Gguf;

use crate::harness::{Folder, check_each};
use crate::llama_cpp::COMPARED;
use crate::support::entries::{Entries, tensors_ending_in};
use crate::support::tiny::Tiny;

fn folder() -> Folder {
    let folder = Folder::with(&Tiny::new("deepseek2").layers(3).build());
    folder.write(
        "theirs.gguf",
        include_bytes!("../data/imatrix/signed-sums.gguf"),
    );
    folder
}

fn tensors(folder: &Folder, file: &str, suffix: &str) -> Entries {
    tensors_ending_in(suffix, &Gguf::open(&folder.path(file)).unwrap())
}

/// A signed sum may be near 0, so its error is measured against the largest of its tensor.
#[track_caller]
fn assert_like_theirs(folder: &Folder, file: &str) {
    for suffix in [".in_sum", ".stats"] {
        let [ours, theirs] = [file, "theirs.gguf"].map(|file| tensors(folder, file, suffix));
        assert!(!theirs.is_empty() && ours.keys().eq(theirs.keys()));
        for (name, theirs) in &theirs {
            let largest = theirs.iter().fold(0.0, |most, value| value.abs().max(most));
            let is_near = |(ours, theirs): (&f64, &f64)| {
                let scale = if suffix == ".stats" {
                    theirs.abs() + 0.01
                } else {
                    largest
                };
                (ours - theirs).abs() <= 1e-4 * scale || (ours.is_nan() && theirs.is_nan())
            };
            let ours = &ours[name];
            assert!(
                ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_near),
                "{name}{suffix}: {ours:?} against {theirs:?}"
            );
        }
    }
}

#[test]
fn a_run_a_merge_of_shards_and_a_copy_give_those_of_llama_cpp() {
    let folder = folder();
    for flags in [
        "-o run.gguf",
        "--shard 1/2 -o 1.gguf",
        "--shard 2/2 -o 2.gguf",
    ] {
        folder.job(&format!("{COMPARED} --precision f32 {flags}"));
    }
    folder
        .run("--in-file 1.gguf,2.gguf -o merged.gguf")
        .succeeded();
    let copying = folder.run("--in-file theirs.gguf -o copy.gguf").succeeded();
    assert!(!copying.stderr.contains("dropped"), "{copying}");
    check_each(["run.gguf", "merged.gguf", "copy.gguf"], |file| {
        assert_like_theirs(&folder, file)
    });
    let schema = |file| {
        let keys = Gguf::open(&folder.path(file)).unwrap().metadata;
        format!("{:?}", keys.array("imatrix.stats_schema").unwrap().unwrap())
    };
    assert_eq!(schema("run.gguf"), schema("theirs.gguf"));
}

#[test]
fn a_part_without_signed_sums_leaves_the_merge_none() {
    let folder = folder();
    folder.job(&format!("{COMPARED} -o part.dat"));
    check_each(["part.dat,theirs.gguf", "theirs.gguf,part.dat"], |parts| {
        folder
            .run(&format!("--in-file {parts} -o out.gguf"))
            .succeeded();
        assert!(tensors(&folder, "out.gguf", ".in_sum").is_empty());
        // The mean is then that of the squares.
        let stats = &tensors(&folder, "out.gguf", ".stats")["output.weight"];
        assert!(
            (stats[1] * stats[2] / stats[0] - 1.0).abs() < 1e-6,
            "{stats:?}"
        );
    });
}

#[test]
fn prediction_layers_are_counted_and_not_compared_with_the_others() {
    let folder = Folder::new("glm4moe");
    folder.job("--nextn -o out.gguf");
    let keys = Gguf::open(&folder.path("out.gguf")).unwrap().metadata;
    assert_eq!(keys.usize("imatrix.n_layer_nextn").unwrap(), Some(1));
    let stats = tensors(&folder, "out.gguf", ".stats");
    let has_gain = [0, 1, 2].map(|layer| !stats[&format!("blk.{layer}.attn_q.weight")][6].is_nan());
    assert_eq!(has_gain, [false, true, false]);
}
