//! The inputs and outputs of `refine`: several, split, foreign and bad ones.

use std::fs;

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::GgmlType;

use super::{REFINE, folder_for, refine};
use crate::harness::check_each;
use crate::support::tiny::{Model, Tiny};

fn llama() -> Model {
    Tiny::new("llama").build()
}

#[test]
fn several_files_get_what_each_would_alone() {
    let base = Tiny::new("mixtral").build();
    let folder = folder_for(&base, 8);
    let mut other = base.quantized(GgmlType::Q8_0);
    for name in ["blk.0.ffn_up_exps.weight", "blk.1.attn_q.weight"] {
        *other.tensor_mut(name) = base.quantized(GgmlType::Q4_0).tensor_mut(name).clone();
    }
    folder.write("other.gguf", other.bytes());
    folder
        .run(&format!("{REFINE} other.gguf quant.gguf -o both"))
        .succeeded();
    assert_eq!(fs::read_dir(folder.path("both")).unwrap().count(), 2);
    for name in ["other.gguf", "quant.gguf"] {
        folder
            .run(&format!("{REFINE} {name} -o alone.gguf"))
            .succeeded();
        let together = folder.read(&format!("both/{name}"));
        assert!(together == folder.read("alone.gguf") && together != folder.read(name));
    }
}

#[test]
fn a_split_file_keeps_its_shards() {
    let base = llama();
    let folder = folder_for(&base, 8);
    base.write_split(&folder.path("base"), 5);
    assert_eq!(
        base.quantized(GgmlType::Q4_0)
            .write_split(&folder.path("part"), 8)
            .len(),
        4
    );
    refine(&folder, "");
    let whole = Gguf::open(&folder.path("out.gguf")).unwrap();
    for (asked, first) in [
        ("new.gguf", "new-00001-of-00004.gguf"),
        ("named-00001-of-00004.gguf", "named-00001-of-00004.gguf"),
        ("folder/", "folder/part-00001-of-00004.gguf"),
    ] {
        folder.run(&format!("refine -f text.txt -c 64 -m base-00002-of-00006.gguf part-00003-of-00004.gguf -o {asked}")).succeeded();
        let split = Gguf::open(&folder.path(first)).unwrap();
        assert_eq!(split.paths().count(), 4);
        for (ours, theirs) in split.tensors().iter().zip(whole.tensors()) {
            assert!(ours.data.bytes() == theirs.data.bytes(), "{}", ours.name);
        }
    }
}

#[test]
fn a_file_of_another_model_is_refused() {
    let mut tuned = llama();
    tuned.edit("blk.1.ffn_norm.weight", |weights| weights[3] *= 1.001);
    let mut shuffled = llama();
    shuffled.edit("blk.1.ffn_up.weight", <[f32]>::reverse);
    let others = [
        (tuned, "blk.1.ffn_norm.weight holds other values"),
        (shuffled, "blk.1.ffn_up.weight holds other values"),
        (Tiny::new("llama").width(96).build(), "shape"),
        (
            Tiny::new("llama").layers(1).build(),
            "it has no tensor blk.1.",
        ),
        (Tiny::new("qwen3").build(), "the base has no tensor"),
    ];
    let folder = folder_for(&llama(), 4);
    for (other, cause) in others {
        folder.write("quant.gguf", other.quantized(GgmlType::Q4_0).bytes());
        folder.refuses(
            &format!("{REFINE} quant.gguf -o out.gguf"),
            &["quant.gguf was not made from model.gguf", cause],
        );
    }
}

#[test]
fn no_output_replaces_an_input_or_another_output() {
    let folder = folder_for(&llama(), 4);
    folder.write("bytes.gguf", llama().quantized(GgmlType::Q8_0).bytes());
    folder.job("-o real.dat");
    let before = folder.read("quant.gguf");
    let cases = [
        (
            "quant.gguf -o ./quant.gguf",
            "a quantized file that is read",
        ),
        ("quant.gguf -o .", "a quantized file that is read"),
        ("quant.gguf -o model.gguf", "the base"),
        ("quant.gguf -o text.txt", "the text"),
        ("quant.gguf -o real.dat", "importance matrix"),
        ("quant.gguf ./quant.gguf -o new", "another output"),
        ("quant.gguf bytes.gguf -o real.dat", "need a folder"),
        ("quant.gguf -o missing/out.gguf", "does not exist"),
        ("quant.gguf -o /dev/null", "regular file"),
        ("bytes.gguf -o out.gguf", "nothing to refine"),
        ("text.txt -o out.gguf", "text.txt"),
    ];
    check_each(cases, |(args, cause)| {
        folder.refuses(&format!("{REFINE} {args}"), &[cause])
    });
    assert!(folder.read("quant.gguf") == before);
}

#[test]
fn a_bad_value_is_named_and_gives_no_output() {
    let name = "blk.1.ffn_down.weight";
    let folder = folder_for(&llama(), 4);
    let assert_fails = |words: &[&str]| {
        folder
            .run(&format!("{REFINE} quant.gguf -o out.gguf -q"))
            .failed(1, words);
        assert!(!folder.path("out.gguf").exists());
    };
    let mut base = llama();
    base.edit(name, |weights| weights[0] = f32::NAN);
    folder.write("model.gguf", base.bytes());
    assert_fails(&["NaN", name]);
    assert_eq!(folder.files(), ["model.gguf", "quant.gguf", "text.txt"]);

    folder.write("model.gguf", llama().bytes());
    let mut quantized = llama().quantized(GgmlType::Q4_0);
    quantized.tensor_mut(name).bytes.to_mut()[..2].fill(0xff);
    folder.write("quant.gguf", quantized.bytes());
    assert_fails(&["NaN", name, "quant.gguf"]);
}

#[test]
fn a_dry_run_writes_nothing() {
    let folder = folder_for(&llama(), 16);
    let before = folder.files();
    let plan = folder
        .run(&format!("{REFINE} quant.gguf -o new/ --dry-run"))
        .succeeded()
        .stdout;
    for item in [
        "tokens: 1024",
        "of which 2 are held out",
        "to refine: 15 tensors",
        "peak memory",
        "disk",
    ] {
        assert!(plan.contains(item), "{plan}");
    }
    assert_eq!(folder.files(), before);
}
