//! One model in several layouts, and imatrices from other programs.

use lim_imatrix::gguf::{self, Gguf, TensorData};
use lim_imatrix::imatrix::{Format, Imatrix, ModelId};

use crate::harness::{Folder, JOB, assert_same, check_each};
use crate::support::entries::{self, Entries, errors};
use crate::support::tiny::{IK_LAYOUT, PER_HEAD_LAYOUT, Tiny};

/// Holds each latent layout as `NAME.gguf`, with its imatrix as `NAME.dat`.
fn folder_with_latent_layouts() -> Folder {
    let folder = Folder::new("llama");
    for (name, case) in [
        ("joint", "deepseek2-old"),
        ("heads", PER_HEAD_LAYOUT),
        ("all", IK_LAYOUT),
    ] {
        folder.write(&format!("{name}.gguf"), Tiny::new(case).build().bytes());
        folder.job(&format!("-m {name}.gguf --precision f32 -o {name}.dat"));
    }
    folder
}

/// Changes an imatrix into one that another program could have written.
fn rewrite(folder: &Folder, name: &str, change: impl FnOnce(&mut Imatrix)) {
    let Imatrix {
        entries,
        datasets,
        chunk_size,
        chunk_count,
        ..
    } = Imatrix::read(&folder.path(name), 64).unwrap();
    let mut foreign = Imatrix {
        entries,
        datasets,
        chunk_size,
        chunk_count,
        ..Imatrix::default()
    };
    change(&mut foreign);
    foreign.write(&folder.path(name), Format::Dat).unwrap();
}

fn without(mut entries: Entries, kind: &str) -> Entries {
    entries.retain(|name, _| !name.contains(kind));
    entries
}

#[test]
fn heads_are_pooled_or_repeated_to_fit_the_model() {
    let folder = folder_with_latent_layouts();
    let [heads, all] = ["heads.dat", "all.dat"].map(|name| folder.entries(name));

    folder
        .run("-m all.gguf --in-file heads.dat -o pooled.dat")
        .succeeded()
        .says(&["note", "heads are pooled"]);
    let pooled = folder.entries("pooled.dat");
    assert!(pooled.keys().eq(all.keys()));
    assert!(errors(&pooled, &without(all.clone(), "attn_kv_b")).worst < 1e-5);
    assert_eq!(
        pooled["blk.1.attn_kv_b.weight"],
        pooled["blk.1.attn_v_b.weight"]
    );

    let repeated = folder.imatrix("-m heads.gguf --in-file all.dat");
    let mut expected = without(all, "attn_kv_b");
    expected
        .iter_mut()
        .for_each(|(name, values)| *values = values.repeat(heads[name].len() / values.len()));
    assert_same(&repeated, &expected);
    assert_eq!(
        entries::counts(&folder.path("scratch.gguf"))["blk.1.attn_k_b.weight"],
        [256.0]
    );

    let run = folder
        .run("-m heads.gguf --in-file joint.dat -o from-joint.dat")
        .succeeded();
    run.says(&[
        "warning",
        "no entry for blk.0.attn_k_b.weight, blk.1.attn_k_b.weight",
    ]);
    folder
        .run("-m heads.gguf --in-file heads.dat -o same.dat")
        .succeeded();
    assert_same(&folder.entries("same.dat"), &heads);
}

#[test]
fn latent_layouts_merge_with_each_other_and_with_a_run() {
    let folder = folder_with_latent_layouts();
    let all = folder.entries("all.dat");
    assert!(
        errors(
            &folder.imatrix("--in-file all.dat,heads.dat,joint.dat"),
            &all
        )
        .worst
            < 1e-5
    );
    let counts = entries::counts(&folder.path("scratch.gguf"));
    assert_eq!(
        (
            counts["blk.0.attn_q_a.weight"][0],
            counts["blk.0.attn_k_b.weight"][0]
        ),
        (768.0, 4.0 * 512.0)
    );
    let added = folder.imatrix(&format!(
        "{JOB} -m all.gguf --precision f32 --in-file heads.dat"
    ));
    assert!(errors(&added, &without(all, "attn_kv_b")).worst < 1e-5);
}

#[test]
fn a_model_with_and_without_its_prediction_layer_is_one_model() {
    let mut model = Tiny::new("qwen35").build();
    let folder = Folder::with(&model);
    folder.job("-o whole.dat");
    folder.job("--chunks 2 -o with.dat");
    model
        .tensors
        .retain(|tensor| !tensor.name.starts_with("blk.2."));
    model.metadata.set("qwen35.block_count", 2u32);
    model.metadata.remove("qwen35.nextn_predict_layers");
    folder.write("model.gguf", model.bytes());
    folder.job("--chunk 1 -o without.dat");
    folder.job("--chunks 1 --in-file without.dat -o joined.dat");
    assert_same(&folder.entries("joined.dat"), &folder.entries("whole.dat"));
    folder
        .run("--in-file with.dat,without.dat -o both.dat")
        .succeeded();
}

#[test]
fn an_imatrix_that_does_not_fit_the_model_is_refused() {
    let folder = Folder::new("llama");
    let others = [
        (Tiny::new("llama").seed(2), false, "fingerprints differ"),
        (
            Tiny::new("mixtral"),
            false,
            "has no tensor blk.0.ffn_down_exps",
        ),
        (
            Tiny::new("llama").width(96),
            true,
            "has 96 values, and the model needs 64",
        ),
        (Tiny::new("llama").layers(1), true, "no entry for layer 1"),
        (Tiny::new("llama").layers(3), true, "has no tensor blk.2."),
    ];
    for (other, is_foreign, cause) in others {
        folder.write("other.gguf", other.build().bytes());
        folder.job("-m other.gguf -o other.dat --force");
        if is_foreign {
            rewrite(&folder, "other.dat", |_| {});
        }
        folder.refuses(
            "-m model.gguf --in-file other.dat",
            &["other.dat", "model.gguf", "different models", cause],
        );
    }
    // llama.cpp demands some -m for a merge, so scripts pass one that does not exist.
    folder
        .run("-m none --in-file other.dat -o copy.dat")
        .succeeded()
        .says(&["warning", "not checked"]);
}

#[test]
fn an_old_imatrix_of_another_layout_is_taken_on_the_users_word() {
    let folder = folder_with_latent_layouts();
    rewrite(&folder, "heads.dat", |old| {
        old.model = ModelId {
            lineage: Some("of version 1".into()),
            norms: None,
        }
    });
    folder.refuses("--in-file all.dat,heads.dat", &["two layouts", "-m"]);
    folder.refuses(
        &format!("{JOB} -m all.gguf --in-file heads.dat"),
        &["two layouts", "-m"],
    );
    folder
        .run("-m all.gguf --in-file all.dat,heads.dat -o both.dat")
        .succeeded()
        .says(&["warning", "too old"]);
}

#[test]
fn the_peers_names_are_fitted_to_the_model() {
    let folder = Folder::new("mixtral");
    let expected = folder.imatrix(JOB);
    let changes: [fn(&mut Imatrix); 4] = [
        |ik| {
            let entry = ik.entries["blk.0.attn_q.weight"].clone();
            ik.entries.insert("blk.0.attn_qk.weight".into(), entry);
        },
        |ik| ik.entries.retain(|name, _| !name.contains("ffn_gate_exps")),
        |ik| {
            let entry = ik.entries.remove("blk.0.attn_output.weight").unwrap();
            ik.entries
                .insert("blk.0.attn_output.weight (reshaped)".into(), entry);
        },
        |old| {
            let stacked = old.entries.remove("blk.1.ffn_down_exps.weight").unwrap();
            for (expert, (sums, count)) in stacked.blocks().enumerate() {
                let entry = lim_imatrix::imatrix::Entry::new(sums.to_vec(), vec![count]);
                old.entries
                    .insert(format!("blk.1.ffn_down.{expert}.weight"), entry);
            }
        },
    ];
    check_each(changes, |&change| {
        folder.job("-o peer.dat --force");
        rewrite(&folder, "peer.dat", change);
        assert_same(
            &folder.imatrix("-m model.gguf --in-file peer.dat"),
            &expected,
        );
    });
}

#[test]
fn tensors_that_a_conversion_drops_are_named() {
    let folder = Folder::new("llama");
    folder.job("-o ours.gguf");
    let file = Gguf::open(&folder.path("ours.gguf")).unwrap();
    let copy = |tensor: &gguf::Tensor| {
        TensorData::from_f32(
            &tensor.name,
            &tensor.shape,
            entries::floats(tensor.data.bytes())
                .into_iter()
                .map(|x| x as f32),
        )
    };
    let mut tensors: Vec<_> = file.tensors().iter().map(copy).collect();
    tensors.push(TensorData::from_f32(
        "blk.0.attn_q.weight.in_max",
        &[64],
        [-1.0; 64],
    ));
    let mut bytes = vec![];
    gguf::write(&mut bytes, &file.metadata, &tensors).unwrap();
    folder.write("later.gguf", bytes);
    folder
        .run("--in-file later.gguf -o copy.gguf")
        .succeeded()
        .says(&["warning", "attn_q.weight.in_max", "dropped"]);
}

#[test]
fn statistics_mark_a_bad_entry_that_a_merge_refuses() {
    let folder = Folder::new("llama");
    folder.job("-o bad.dat");
    let mut bytes = folder.read("bad.dat");
    let name = b"blk.1.ffn_down.weight";
    let first_value = bytes
        .windows(name.len())
        .position(|window| window == name)
        .unwrap()
        + name.len()
        + 8;
    bytes[first_value..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    folder.write("bad.dat", bytes);

    let run = folder
        .run("--in-file bad.dat --show-statistics")
        .succeeded();
    run.says(&["warning", "blk.1.ffn_down.weight"]);
    let marked: Vec<_> = run
        .stdout
        .lines()
        .filter(|line| line.contains("NaN"))
        .collect();
    assert!(
        matches!(marked[..], [row] if row.contains("ffn_down") && row.contains("BAD")),
        "{run}"
    );
    assert_eq!(run.stdout.matches("attn_q").count(), 2);
    folder.refuses("--in-file bad.dat", &["blk.1.ffn_down.weight holds NaN"]);
}
