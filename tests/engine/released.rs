//! Files in each version of the formats, which every later release must still open. Never write them again.

use lim_imatrix::imatrix::Imatrix;

use crate::bad_chunks::{spoilt, text_of};
use crate::harness::{Folder, JOB, check_each};
use crate::report;
use crate::support::entries;
use crate::support::released::stored;
use crate::support::tiny::Tiny;

pub const CHECKPOINT: &str = "imatrix.dat.checkpoint";
/// Those of the job that wrote the files, on the tiny `mixtral`.
pub const FLAGS: &str = "--chunks 2 -c 16 --sensitivity --report report.json";

/// The checkpoint is from inside a wave of `chunks` or of `probes`.
pub fn folder_with_checkpoint(stage: &str) -> Folder {
    let folder = Folder::new("mixtral");
    folder.write(CHECKPOINT, stored(3, &format!("{stage}.checkpoint")));
    folder
}

/// Compares the folder's results with those that the release got. Another kernel may round attention differently,
/// in the last bits.
fn assert_same_as_released(folder: &Folder, version: u32, [imatrix, scores]: [&str; 2]) {
    folder.write("old.dat", stored(version, imatrix));
    folder.write("old.json", stored(version, scores));
    let errors = entries::errors(&folder.entries("imatrix.dat"), &folder.entries("old.dat"));
    assert!(errors.worst < 1e-4, "{errors:?}");
    let [mut new, old] = ["report.json", "old.json"].map(|name| report(folder, name));
    // Only a report of version 3 has the shapes.
    new.model.runtime.take_if(|_| old.schema_version < 3);
    assert_eq!(
        (&new.model, &new.calibration),
        (&old.model, &old.calibration)
    );
    for (new, old) in new.tensors.iter().zip(&old.tensors) {
        let [new_value, old_value] = [new, old].map(|tensor| tensor.sensitivity.unwrap_or(0.0));
        assert!(
            (new_value - old_value).abs() <= 1e-2 * old_value,
            "{new:?} against {old:?}"
        );
    }
}

#[test]
fn checkpoints_resume_to_the_result_of_their_release() {
    check_each(["chunks", "probes"], |stage| {
        let folder = folder_with_checkpoint(stage);
        folder
            .job(&format!("{FLAGS} --resume"))
            .says(&["resuming", "a wave at layer"]);
        assert_same_as_released(&folder, 3, ["resumed.dat", "resumed.json"]);
    });
}

#[test]
fn a_checkpoint_of_version_4_keeps_its_signed_sums_and_an_older_one_gives_none() {
    let folder = Folder::new("mixtral");
    let signed_sums = |name: &str| {
        let mut imatrix = Imatrix::read(&folder.path(name), 16).unwrap();
        imatrix
            .entries
            .remove("blk.1.ffn_down_exps.weight")
            .unwrap()
            .signed_sums
    };
    folder.write("old.gguf", stored(4, "imatrix.gguf"));
    folder.write("new.gguf.checkpoint", stored(4, "chunks.checkpoint"));
    folder
        .job("--chunks 2 -c 16 -o new.gguf --resume")
        .says(&["1 chunks of 2", "a wave at layer"]);
    let [new, old] = ["new.gguf", "old.gguf"].map(|name| signed_sums(name).unwrap());
    assert!(
        new.iter()
            .zip(old.iter())
            .all(|(new, old)| (new - old).abs() < 1e-2),
        "{new:?} against {old:?}"
    );

    folder.write("new.gguf.checkpoint", stored(3, "chunks.checkpoint"));
    folder
        .job(&format!("{FLAGS} -o new.gguf --resume"))
        .says(&["resuming"]);
    assert!(signed_sums("new.gguf").is_none());
}

#[test]
fn checkpoints_of_version_1_keep_their_chunks_and_measure_their_probes_again() {
    check_each(
        [("chunks", "a wave at layer"), ("probes", "measured again")],
        |(stage, words)| {
            let folder = Folder::new("mixtral");
            folder.write(CHECKPOINT, stored(1, &format!("{stage}.checkpoint")));
            let run = folder.job(&format!("{FLAGS} --resume"));
            run.says(&[words]);
            run.says(&["output matrix", "no entry"]);
            assert_same_as_released(&folder, 1, ["imatrix.dat", "report.json"]);
        },
    );
}

#[test]
fn a_checkpoint_of_other_chunks_stays_whole_and_its_message_leads_to_its_sums() {
    check_each([(1, ""), (3, "--process-output")], |(version, flags)| {
        let folder = Folder::new("mixtral");
        let checkpoint = stored(*version, "chunks.checkpoint");
        folder.write(CHECKPOINT, &checkpoint);
        let refusal = folder.run(&format!("{JOB} {FLAGS} --chunk 1 --resume"));
        refusal.failed(1, &["cannot resume", "different text"]);
        let (_, command) = refusal.stderr.split_once("lim-imatrix ").unwrap();
        folder.run(command).succeeded().says(&["from 1 chunks"]);
        let expected = folder.imatrix(&format!("{JOB} -c 16 --chunks 1 {flags}"));
        let found = folder.entries("finished.dat");
        assert!(
            found.keys().eq(expected.keys()) && entries::errors(&found, &expected).worst < 1e-4
        );
        assert!(folder.read(CHECKPOINT) == checkpoint);

        folder.write("other.gguf", Tiny::new("mixtral").seed(2).build().bytes());
        let salvage = format!("--in-file {CHECKPOINT} -o new.dat");
        folder.refuses(&format!("{salvage} -m other.gguf"), &["another model"]);
        folder.refuses(&salvage, &["checkpoint", "-m"]);
    });
}

/// The job of version 2 skips a chunk and a sequence of its probes.
#[test]
fn files_of_version_2_keep_what_was_skipped() {
    let folder = Folder::with(&spoilt(Tiny::new("mixtral"), f32::NAN));
    folder.write("text.txt", text_of(1..=2, &[1]));
    let flags = "--chunks 3 -c 16 --sensitivity --skip-bad-chunks --report report.json --resume";
    for stage in ["chunks", "probes"] {
        folder.write(CHECKPOINT, stored(2, &format!("{stage}.checkpoint")));
        let run = folder.job(flags);
        run.says(&["resuming", "chunks of 3 are done"]);
        assert!(!run.stderr.contains("that chunk is skipped"), "{run}");
        assert_same_as_released(&folder, 2, ["imatrix.dat", "report.json"]);
    }
    assert_eq!(report(&folder, "old.json").calibration.missing_chunks, 1);
    let new = Imatrix::read(&folder.path("imatrix.dat"), 512).unwrap();
    for name in ["imatrix.dat", "imatrix.gguf"] {
        folder.write("old", stored(2, name));
        let old = Imatrix::read(&folder.path("old"), 512).unwrap();
        assert_eq!(
            (&old.model, &old.provenance, old.chunk_count),
            (&new.model, &new.provenance, 2)
        );
    }
}

#[test]
fn a_checkpoint_from_before_the_tilde_was_a_symbol_goes_on_with_its_own_tokens() {
    let folder = Folder::with(&Tiny::new("llama").build().with_deepseek_vocabulary());
    folder.write("text.txt", "it is ~5 to ~7 ".repeat(30));
    folder.write(CHECKPOINT, stored(1, "tilde.checkpoint"));
    folder.write("old.dat", stored(1, "tilde.dat"));
    folder
        .job("-c 16 --chunks 2 --resume")
        .says(&["warning", "`~`"]);
    let old = folder.entries("old.dat");
    assert!(entries::errors(&folder.entries("imatrix.dat"), &old).worst < 1e-4);
    assert!(
        entries::errors(&folder.imatrix(&format!("{JOB} -c 16 --chunks 2")), &old).worst > 1e-2
    );
}

#[test]
fn imatrices_merge_with_a_new_run_and_the_report_gives_a_recipe() {
    let folder = Folder::new("mixtral");
    ["imatrix.dat", "imatrix.gguf", "report.json"]
        .iter()
        .for_each(|name| folder.write(name, stored(1, name)));
    folder.job("--in-file imatrix.dat --in-file imatrix.gguf -o all.gguf");
    assert_eq!(
        entries::counts(&folder.path("all.gguf"))["blk.0.attn_q.weight"],
        [2.0 * 32.0 + 256.0]
    );
    assert!(
        folder
            .run("recipe report.json --bpw 8")
            .succeeded()
            .stdout
            .contains("ffn_down_exps")
    );
}
