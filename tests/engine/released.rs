//! Files in format version 1, which every later release must still open. Never write them again.

use crate::harness::{Folder, check_each};
use crate::report;
use crate::support::entries;
use crate::support::released::stored;

pub const CHECKPOINT: &str = "imatrix.dat.checkpoint";
/// Those of the job that wrote the files, on the tiny `mixtral`.
pub const FLAGS: &str = "--chunks 2 -c 16 --sensitivity --report report.json";

/// The checkpoint is from inside a wave of `chunks` or of `probes`.
pub fn folder_with_checkpoint(stage: &str) -> Folder {
    let folder = Folder::new("mixtral");
    folder.write(CHECKPOINT, stored(&format!("{stage}.checkpoint")));
    folder
}

#[test]
fn checkpoints_resume_to_the_result_of_their_release() {
    check_each(["chunks", "probes"], |stage| {
        let folder = folder_with_checkpoint(stage);
        folder.job(&format!("{FLAGS} --resume")).says(&["resuming", "a wave at layer"]);
        folder.write("old.dat", stored("imatrix.dat"));
        folder.write("old.json", stored("report.json"));
        // Other kernels round attention differently.
        assert!(entries::errors(&folder.entries("imatrix.dat"), &folder.entries("old.dat")).median < 1e-3);
        let [new, old] = ["report.json", "old.json"].map(|name| report(&folder, name));
        assert_eq!((&new.model, &new.calibration), (&old.model, &old.calibration));
        let total = |report: &lim_imatrix::report::Report| {
            report.tensors.iter().filter_map(|tensor| tensor.sensitivity).sum::<f64>()
        };
        assert!((total(&new) / total(&old) - 1.0).abs() < 0.05);
    });
}

#[test]
fn imatrices_merge_with_a_new_run_and_the_report_gives_a_recipe() {
    let folder = Folder::new("mixtral");
    ["imatrix.dat", "imatrix.gguf", "report.json"].iter().for_each(|name| folder.write(name, stored(name)));
    folder.job("--in-file imatrix.dat --in-file imatrix.gguf -o all.gguf");
    assert_eq!(entries::counts(&folder.path("all.gguf"))["blk.0.attn_q.weight"], [2.0 * 32.0 + 256.0]);
    assert!(folder.run("recipe report.json --bpw 8").succeeded().stdout.contains("ffn_down_exps"));
}
