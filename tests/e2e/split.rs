//! Models split into shards.

use std::fs;

use crate::harness::{Folder, JOB, assert_same, check_each};
use crate::support::tiny::Tiny;

fn job_on(shard: usize) -> String {
    format!("-m part-{shard:05}-of-00004.gguf -f text.txt -c 64")
}

fn four_shards() -> Folder {
    let (folder, model) = (Folder::new("llama"), Tiny::new("llama").build());
    assert_eq!(model.write_split(&folder.path("part"), 8).len(), 4);
    folder
}

#[test]
fn any_shard_names_the_whole_model() {
    let folder = four_shards();
    folder.job("-o whole.gguf");
    check_each(1..=4, |&shard| {
        folder
            .run(&format!("{} -o split.gguf", job_on(shard)))
            .succeeded();
        assert!(folder.read("split.gguf") == folder.read("whole.gguf"));
    });
}

#[cfg(unix)]
#[test]
fn over_1100_shards_run_with_64_open_files() {
    use crate::harness::{BINARY, Run};

    let model = Tiny::new("qwen3").layers(101).width(32).build();
    let folder = Folder::with(&model);
    let shards = model.write_split(&folder.path("part"), 1);
    assert!(shards.len() > 1100);
    let mut limited = folder.program("sh", "-c");
    limited
        .args([r#"ulimit -n 64 && exec "$@""#, "sh", BINARY, "-m"])
        .arg(&shards[700]);
    limited.args("-f text.txt -c 64 --chunks 1".split(' '));
    Run::of("with 64 files", limited.output().unwrap()).succeeded();
    assert_eq!(folder.entries("imatrix.dat").len(), 101 * 7);
    folder
        .run(&format!("{JOB} --chunks 1 -o whole.dat"))
        .succeeded();
    assert!(folder.read("imatrix.dat") == folder.read("whole.dat"));
}

#[test]
fn a_missing_or_truncated_shard_is_named() {
    let (folder, name) = (four_shards(), "part-00003-of-00004.gguf");
    folder.write(name, &folder.read(name)[..2000]);
    folder.refuses(&job_on(1), &[name, "truncated"]);
    fs::remove_file(folder.path(name)).unwrap();
    folder.refuses(&job_on(4), &[name, "missing"]);
}

#[test]
fn a_shard_from_another_place_or_split_is_named() {
    let (folder, name) = (four_shards(), "part-00003-of-00004.gguf");
    folder.write(name, folder.read("part-00002-of-00004.gguf"));
    folder.refuses(&job_on(1), &[name, "not shard 3"]);
    let others = Tiny::new("qwen3")
        .build()
        .write_split(&folder.path("other"), 9);
    assert_eq!(others.len(), 4);
    fs::copy(&others[2], folder.path(name)).unwrap();
    folder.refuses(&job_on(1), &[name, "not shard 3"]);
}

#[test]
fn a_renamed_shard_is_explained() {
    let folder = four_shards();
    folder.write("model.gguf", folder.read("part-00001-of-00004.gguf"));
    folder.refuses(JOB, &["model.gguf", "-00001-of-00004.gguf"]);
}

#[test]
fn an_output_never_replaces_a_shard() {
    let name = "part-00003-of-00004.gguf";
    four_shards().refuses(&format!("{} -o {name}", job_on(1)), &[name]);
}

#[test]
fn a_table_of_per_layer_embeddings_may_be_kept_apart() {
    const TABLE: &str = "per_layer_token_embd.weight";
    let mut model = Tiny::new("qwen4exp").build();
    let folder = Folder::with(&model);
    let expected = folder.imatrix(JOB);
    let mut table = model.clone();
    table.tensors.retain(|tensor| tensor.name == TABLE);
    folder.write("table.gguf", table.bytes());
    folder.refuses(
        &format!("{JOB} --ple model.gguf"),
        &["--ple", "already has"],
    );
    folder.refuses(
        &format!("{JOB} --ple table.gguf -o table.gguf --force"),
        &["the model"],
    );
    folder
        .run(&format!("{JOB} --shard table.gguf"))
        .says(&["--ple"]);

    model.edit(TABLE, |values| values.fill(0.0));
    folder.write("model.gguf", model.bytes());
    assert_same(
        &folder.imatrix(&format!("{JOB} --ple table.gguf")),
        &expected,
    );
    model.tensors.retain(|tensor| tensor.name != TABLE);
    folder.write("model.gguf", model.bytes());
    assert_same(
        &folder.imatrix(&format!("{JOB} --ple table.gguf")),
        &expected,
    );
    folder.refuses(JOB, &[TABLE]);
}
