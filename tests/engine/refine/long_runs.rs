//! Threads, memory limits and stops change the speed of `refine` and nothing else.

use std::fs;

use lim_imatrix::gguf::layer_of;

use super::{REFINE, changed_tensors, folder_for, refine};
use crate::harness::{Folder, check_each};
use crate::smallest_limit_of;
use crate::support::released::stored;
use crate::support::tiny::Tiny;

const CHECKPOINT: &str = "out.gguf.checkpoint";

fn command(flags: &str) -> String {
    format!("{REFINE} quant.gguf -o out.gguf {flags}")
}

fn results(folder: &Folder, flags: &str) -> (String, Vec<u8>) {
    (refine(folder, flags).stdout, folder.read("out.gguf"))
}

#[test]
fn the_output_is_the_same_bytes_for_any_threads_and_limit() {
    check_each(["llama-tied", "deepseek2", "qwen3next", "llama4"], |case| {
        let folder = folder_for(&Tiny::new(case).width(224).build(), 12);
        let expected = results(&folder, "-t 1");
        assert!(expected.1 != folder.read("quant.gguf"));
        let least = smallest_limit_of(&folder, &command("-t 2"));
        for flags in ["-t 23", &format!("-t 2 --memory-limit {least}MiB")] {
            assert!(results(&folder, flags) == expected, "{flags}");
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn resident_memory_stays_under_a_limit_that_is_smaller_than_the_model() {
    let folder = folder_for(&Tiny::new("mixtral").width(1024).layers(9).build(), 4);
    let limit = smallest_limit_of(&folder, &command("-t 2"));
    let peak = crate::peak_mib(
        &folder,
        &command(&format!("-t 2 -q --memory-limit {limit}MiB")),
    );
    assert!(peak < limit, "{peak} MiB of {limit}");
    assert!(folder.read("model.gguf").len() >> 20 > limit);
}

/// The stored files are from after the first layer.
#[test]
fn a_released_checkpoint_goes_on_with_its_draft() {
    const DRAFTS: &str = "out.gguf.draft-9c06c55ec85e12cf";
    let folder = folder_for(&Tiny::new("llama").build(), 2);
    fs::create_dir(folder.path(DRAFTS)).unwrap();
    folder.write(
        &format!("{DRAFTS}/out.gguf"),
        stored(2, "refine-draft.gguf"),
    );
    folder.write("draft.gguf", stored(2, "refine-draft.gguf"));
    folder.write(CHECKPOINT, stored(2, "refine.checkpoint"));
    let run = refine(&folder, "--resume");
    run.says(&["resuming", "1 of 2 layers"]);
    let later = changed_tensors(&folder, ["draft.gguf", "out.gguf"]);
    assert!(
        later.len() == 8 && later.iter().all(|name| layer_of(name) != Some(0)),
        "{later:?}"
    );
    assert_eq!(
        changed_tensors(&folder, ["quant.gguf", "out.gguf"]).len(),
        15
    );
    // The summary has the tensors of both layers.
    assert!(
        run.stdout
            .lines()
            .any(|line| line.split_whitespace().take(2).eq(["attn_q", "2"])),
        "{run}"
    );
}

/// The stored files are from after the verdict.
#[test]
fn a_checkpoint_of_version_3_publishes_its_draft() {
    const DRAFTS: &str = "out.gguf.draft-f7c6bd32320db102";
    let folder = folder_for(&Tiny::new("llama").layers(1).build(), 8);
    let draft = stored(3, "refine-draft.gguf");
    folder.write(CHECKPOINT, stored(3, "refine.checkpoint"));
    folder.refuses(&command("--resume"), &["missing", DRAFTS]);
    // Without its draft, an earlier result must not pass for the one that was judged.
    folder.write("out.gguf", folder.read("quant.gguf"));
    let run = folder.run(&command("--resume"));
    run.says(&["error", "not the file that was judged"]);
    assert_eq!(run.code, Some(1));

    fs::create_dir(folder.path(DRAFTS)).unwrap();
    folder.write(&format!("{DRAFTS}/out.gguf"), &draft);
    let run = refine(&folder, "--resume");
    assert!(!run.stderr.contains("judging"), "{run}");
    assert!(folder.read("out.gguf") == draft);
}

mod stops {
    use super::*;
    use crate::harness::Run;
    use crate::stops::{TERMINATED, finish, send, start};

    fn long_job() -> Folder {
        folder_for(&Tiny::new("mixtral").layers(12).build(), 24)
    }

    /// Sends the signal once there is a new checkpoint.
    fn interrupt(folder: &Folder, flags: &str, signal: &str) -> Run {
        let current = || fs::read(folder.path(CHECKPOINT)).ok();
        let old = current();
        let mut child = start(
            folder,
            &command(&format!("--checkpoint-interval 0 {flags}")),
            || current() != old,
        );
        send(signal, &mut child);
        finish(child)
    }

    #[test]
    fn any_pattern_of_stops_and_kills_gives_the_same_bytes() {
        let expected = results(&long_job(), "");
        let folder = long_job();
        let mut stops = 0;
        for signal in ["TERM", "KILL"].into_iter().cycle() {
            let run = interrupt(&folder, "--resume", signal);
            if folder.path("out.gguf").exists() {
                break;
            }
            if signal == "TERM" {
                assert_eq!(run.code, TERMINATED, "{run}");
                run.says(&["stopped by", "--resume", CHECKPOINT]);
            }
            stops += 1;
        }
        assert!(stops >= 3, "{stops}");
        assert!(folder.read("out.gguf") == expected.1);
    }

    #[test]
    fn a_fresh_start_does_not_spoil_what_a_checkpoint_relies_on() {
        let expected = results(&long_job(), "");
        let folder = long_job();
        for _ in 0..2 {
            interrupt(&folder, "--resume", "TERM");
        }
        let second = folder.path(&format!("{CHECKPOINT}.2"));
        let mut child = start(&folder, &command("--checkpoint-interval 0"), || {
            second.exists()
        });
        send("KILL", &mut child);
        finish(child).says(&["warning", CHECKPOINT, "is kept"]);
        assert!(results(&folder, "--resume") == expected);
        assert_eq!(
            folder.files(),
            ["model.gguf", "out.gguf", "quant.gguf", "text.txt"]
        );
    }

    #[cfg(unix)]
    #[test]
    fn a_second_run_on_the_output_is_refused_and_spoils_nothing() {
        let expected = results(&long_job(), "");
        let folder = long_job();
        std::os::unix::fs::symlink("out.gguf", folder.path("link.gguf")).unwrap();
        let has_draft = || folder.files().iter().any(|name| name.contains(".draft-"));
        let mut first = start(&folder, &command("--resume"), has_draft);
        send("STOP", &mut first);
        let rivals = [
            command("--resume"),
            format!("{REFINE} quant.gguf -o link.gguf --force"),
        ];
        let rivals = rivals.map(|args| folder.run(&args));
        send("CONT", &mut first);
        let stdout = finish(first).succeeded().stdout;
        assert!((stdout, folder.read("out.gguf")) == expected);
        for rival in rivals {
            rival.failed(1, &["another run"]);
        }
    }

    #[test]
    fn another_job_and_a_lost_draft_are_refused() {
        let folder = long_job();
        interrupt(&folder, "", "TERM");
        folder.refuses(
            &command("--resume --chunks 9"),
            &["different", "stays whole"],
        );
        folder.refuses(
            "-m model.gguf -f text.txt -c 64 -o out.gguf --resume",
            &[CHECKPOINT, "different"],
        );
        let drafts = folder
            .files()
            .into_iter()
            .find(|name| name.contains(".draft-"))
            .unwrap();
        fs::remove_dir_all(folder.path(&drafts)).unwrap();
        folder.refuses(&command("--resume"), &["missing", &drafts]);
    }
}
