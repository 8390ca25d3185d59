//! A model file that changes under a run.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::folder_with;
use crate::harness::{Folder, JOB, Run, check_each};
use crate::stops::{finish, start};
use crate::support::tiny::Tiny;

const FLAGS: &str = "--resume --save-frequency 2";

type Change = fn(&File);

fn long_job() -> Folder {
    folder_with(Tiny::new("mixtral").layers(6), 150)
}

fn run_with_change(folder: &Folder, change: impl FnOnce()) -> Run {
    let child = start(folder, &format!("{JOB} {FLAGS}"), || {
        folder.path("imatrix.dat.at_2").exists()
    });
    change();
    finish(child)
}

#[test]
fn a_change_in_place_is_named_and_nothing_computed_from_it_is_kept() {
    let changes: [(&str, Change); 2] = [
        ("was changed", |file| {
            file.write_all_at(&[0; 200_000], 100_000).unwrap()
        }),
        ("was truncated", |file| file.set_len(20_000).unwrap()),
    ];
    check_each(changes, |(cause, change)| {
        let folder = long_job();
        let model = folder.read("model.gguf");
        let run = run_with_change(&folder, || {
            change(
                &File::options()
                    .write(true)
                    .open(folder.path("model.gguf"))
                    .unwrap(),
            )
        });
        assert_eq!(run.code, Some(1), "{run}");
        run.says(&["error: model.gguf", cause, "good chunks", "--resume"]);

        folder.write("model.gguf", model);
        let resumed = folder.job("--resume");
        resumed.says(&["resuming"]);
        resumed.says(&["warning", "written or copied since the checkpoint"]);
        folder.job("-o unbroken.dat");
        assert!(folder.read("imatrix.dat") == folder.read("unbroken.dat"));
    });
}

#[test]
fn a_file_that_is_replaced_by_a_rename_does_no_harm() {
    let folder = long_job();
    folder.job("-o unbroken.dat");
    folder.write("new.gguf", Tiny::new("llama").build().bytes());
    run_with_change(&folder, || {
        fs::rename(folder.path("new.gguf"), folder.path("model.gguf")).unwrap()
    })
    .succeeded();
    assert!(folder.read("imatrix.dat") == folder.read("unbroken.dat"));
}
