//! The inputs and outputs of `refine`: several, split, foreign and bad ones.

use std::fs;

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::GgmlType;

use super::{REFINE, folder_for, refine};
use crate::harness::{JOB, NULL_DEVICE, check_each};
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
            .run(&format!("{REFINE} {name} -o alone.gguf --force"))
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
fn only_an_earlier_result_of_the_same_types_is_replaced_without_force() {
    let folder = folder_for(&llama(), 4);
    refine(&folder, "");
    let expected = folder.read("out.gguf");
    let other = Tiny::new("llama").seed(2).build().quantized(GgmlType::Q4_0);
    let precious = [
        other.bytes(),
        llama().bytes(),
        llama().quantized(GgmlType::Q8_0).bytes(),
        expected[..5000].to_vec(),
        b"notes".to_vec(),
    ];
    for bytes in precious {
        folder.write("out.gguf", &bytes);
        folder.refuses(
            &format!("{REFINE} quant.gguf -o out.gguf"),
            &["out.gguf", "--force"],
        );
        assert!(folder.read("out.gguf") == bytes);
        refine(&folder, "--force");
        assert!(folder.read("out.gguf") == expected);
    }
    refine(&folder, "--chunks 3");
    assert!(folder.read("out.gguf") != expected);

    llama()
        .quantized(GgmlType::Q4_0)
        .write_split(&folder.path("split"), 20);
    folder.refuses(
        &format!("{REFINE} quant.gguf -o split-00002-of-00003.gguf"),
        &["--force"],
    );
}

#[cfg(unix)]
#[test]
fn an_output_keeps_its_link_and_its_mode() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = folder_for(&llama(), 4);
    // Where this is a disk of its own, the second draft cannot be renamed to its place.
    let disk = tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap();
    let real = disk.path().join("real.gguf");
    fs::write(&real, "").unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o600)).unwrap();
    fs::create_dir(folder.path("out")).unwrap();
    symlink(&real, folder.path("out/quant.gguf")).unwrap();
    folder.write("first.gguf", folder.read("quant.gguf"));
    for files in ["first.gguf quant.gguf", "quant.gguf"] {
        folder.run(&format!("{REFINE} {files} -o out")).succeeded();
        assert!(folder.path("out/quant.gguf").is_symlink());
        assert!(fs::read(&real).unwrap() == folder.read("out/first.gguf"));
        assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(&disk).unwrap().count(), 1);
    }
}

#[test]
fn drafts_without_a_checkpoint_are_removed_and_others_are_named() {
    let folder = folder_for(&llama(), 4);
    let [abandoned, read, foreign] = [
        "out.gguf.draft-0123456789abcdef",
        "out.gguf.draft-1123456789abcdef",
        "b.gguf.draft-0123456789abcdef",
    ];
    for name in [abandoned, read, foreign] {
        fs::create_dir(folder.path(name)).unwrap();
        folder.write(&format!("{name}/out.gguf"), folder.read("quant.gguf"));
    }
    let run = folder
        .run(&format!("{REFINE} {read}/out.gguf -o out.gguf"))
        .succeeded();
    assert!(!folder.path(abandoned).exists());
    for name in [read, foreign] {
        run.says(&["warning", name, "drafts"]);
        assert!(folder.path(name).join("out.gguf").exists());
    }
}

#[test]
fn a_file_with_nan_does_not_cost_the_others() {
    let folder = folder_for(&llama(), 8);
    refine(&folder, "");
    let table = folder
        .run(&format!("evaluate {JOB} quant.gguf"))
        .succeeded()
        .stdout;
    // The first is met in the rounding, and the second only in the last check.
    check_each(["blk.1.ffn_down.weight", "token_embd.weight"], |name| {
        let mut bad = llama().quantized(GgmlType::Q4_0);
        for block in bad.tensor_mut(name).bytes.to_mut().chunks_mut(18) {
            block[..2].fill(0xff);
        }
        folder.write("bad.gguf", bad.bytes());
        let run = folder.run(&format!("{REFINE} bad.gguf quant.gguf -o {name}"));
        run.says(&["error", "bad.gguf", "NaN"]);
        assert!(
            run.code == Some(1) && run.stdout.contains("quant.gguf"),
            "{run}"
        );
        assert!(folder.read(&format!("{name}/quant.gguf")) == folder.read("out.gguf"));
        assert_eq!(fs::read_dir(folder.path(name)).unwrap().count(), 1);

        for files in ["bad.gguf quant.gguf", "quant.gguf bad.gguf absent.gguf"] {
            let run = folder.run(&format!("evaluate {JOB} {files}"));
            run.says(&["error", "bad.gguf", "NaN"]);
            assert_eq!((run.code, &run.stdout), (Some(1), &table), "{run}");
        }
    });
}

#[test]
fn no_output_replaces_an_input_or_another_output() {
    let folder = folder_for(&llama(), 4);
    folder.write("bytes.gguf", llama().quantized(GgmlType::Q8_0).bytes());
    folder.job("-o real.dat");
    let before = folder.read("quant.gguf");
    fs::create_dir(folder.path("more")).unwrap();
    folder.write("more/quant.gguf", &before);
    let cases = [
        (
            "quant.gguf -o ./quant.gguf",
            "a quantized file that is read",
        ),
        ("quant.gguf -o .", "a quantized file that is read"),
        ("quant.gguf -o model.gguf --force", "also the model"),
        ("quant.gguf -o text.txt --force", "the text"),
        ("quant.gguf -o real.dat", "importance matrix"),
        ("quant.gguf more/quant.gguf -o new", "another output"),
        ("quant.gguf bytes.gguf -o real.dat", "need a folder"),
        ("quant.gguf -o missing/out.gguf", "does not exist"),
        (&format!("quant.gguf -o {NULL_DEVICE}"), "regular file"),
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
    let folder = folder_for(&llama(), 5);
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
        "of which 2 are held out for tuning and 1 for the last check",
        "to refine: 15 tensors",
        "peak memory",
        "disk",
    ] {
        assert!(plan.contains(item), "{plan}");
    }
    assert_eq!(folder.files(), before);
}
