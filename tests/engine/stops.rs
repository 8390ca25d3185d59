//! Stops the real binary again and again, and resumes it until it is done.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::harness::{BINARY, Folder, JOB, Run, check_each};
use crate::support::tiny::Tiny;
use crate::{EVERYTHING, folder_with, results};

pub const CHECKPOINT: &str = "imatrix.dat.checkpoint";

/// Sends `signal` once `is_ready` and a further `delay` have passed, unless the run ends first.
pub fn run_until(
    folder: &Folder,
    flags: &str,
    signal: &str,
    delay: Duration,
    is_ready: impl Fn() -> bool,
) -> Run {
    let args = format!("{JOB} {flags}");
    let mut child =
        folder.program(BINARY, &args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    while !is_ready() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_micros(200));
    }
    std::thread::sleep(delay);
    if child.try_wait().unwrap().is_none() {
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill -{signal} {}", child.id()))
                .status()
                .unwrap()
                .success()
        );
    }
    Run::of(&args, child.wait_with_output().unwrap())
}

#[test]
fn any_pattern_of_stops_gives_the_same_bytes() {
    check_each([("deepseek2", 4), ("gemma4-per-layer", 6)], |&(case, layers)| {
        let folder = folder_with(Tiny::new(case).layers(layers), 9);
        let expected = results(&folder, folder.job(EVERYTHING).stdout);
        ["imatrix.dat", "report.json"]
            .iter()
            .for_each(|name| std::fs::remove_file(folder.path(name)).unwrap());

        let mut resumed_from = BTreeSet::new();
        let finished = (0..500).find_map(|round: usize| {
            let (signal, code) =
                [("KILL", None), ("INT", Some(130)), ("KILL", None), ("TERM", Some(143))][round % 4];
            let (threads, wave) = (1 + round % 3, 1 + round % 5);
            let flags = format!(
                "{EVERYTHING} --resume --checkpoint-interval 0 -t {threads} --output-frequency {wave}"
            );
            let checkpoint = || std::fs::read(folder.path(CHECKPOINT)).ok();
            let (before, delay) = (checkpoint(), Duration::from_micros(round as u64 * 1700 % 9000));
            let run = run_until(&folder, &flags, signal, delay, || checkpoint() != before);
            resumed_from
                .extend(run.stderr.lines().filter(|line| line.starts_with("resuming")).map(str::to_owned));
            assert!(run.code == Some(0) || run.code == code, "{run}");
            (run.code == Some(0)).then_some(run.stdout)
        });
        assert!(results(&folder, finished.expect("the run gets ahead")) == expected);
        assert_eq!(folder.files(), ["imatrix.dat", "model.gguf", "report.json", "text.txt"]);
        let inside_waves = |is_probing| {
            let lines = resumed_from.iter().filter(|line| line.contains("a wave at layer"));
            lines.filter(|line| line.contains(": 9 chunks") == is_probing).count()
        };
        assert!(inside_waves(false) >= 2 && inside_waves(true) >= 2, "{resumed_from:#?}");
    });
}

#[test]
fn a_signal_writes_a_checkpoint_however_long_the_interval() {
    let folder = folder_with(Tiny::new("mixtral").layers(6), 200);
    let flags = "--resume --checkpoint-interval 9999 --save-frequency 10";
    let stopped =
        run_until(&folder, flags, "TERM", Duration::ZERO, || folder.path("imatrix.dat.at_10").exists());
    assert_eq!(stopped.code, Some(143), "{stopped}");
    stopped.says(&["SIGTERM", "--resume", CHECKPOINT]);
    let resumed = folder.job(flags);
    assert!(resumed.stderr.contains("resuming") && !resumed.stderr.contains(": 0 chunks"), "{resumed}");
    assert_eq!(resumed.stdout, folder.job("-o unbroken.dat").stdout);
    assert!(folder.read("imatrix.dat") == folder.read("unbroken.dat"));
}

#[test]
fn a_run_that_adds_to_its_own_output_counts_each_chunk_once() {
    let folder = folder_with(Tiny::new("llama").layers(6), 40);
    folder.job("--chunks 3");
    folder.job("--in-file imatrix.dat -o expected.dat");
    let flags =
        "--in-file imatrix.dat --resume --checkpoint-interval 0 --output-frequency 1 --save-frequency 5";
    run_until(&folder, flags, "KILL", Duration::ZERO, || folder.path("imatrix.dat.at_10").exists());
    folder.job(flags).says(&["resuming"]);
    assert!(folder.read("imatrix.dat") == folder.read("expected.dat"));
}

#[test]
fn a_wave_too_large_for_a_new_limit_starts_again() {
    let folder = folder_with(Tiny::new("llama").width(512).layers(4), 48);
    let flags = "-t 2 --resume --checkpoint-interval 0";
    run_until(&folder, flags, "KILL", Duration::ZERO, || folder.path(CHECKPOINT).exists());
    let limit = crate::smallest_limit(&folder, "-t 2");
    folder.job(&format!("-t 2 --resume --memory-limit {limit}MiB")).says(&["does not fit", "starts again"]);
    folder.job("-o unbroken.dat");
    assert!(folder.read("imatrix.dat") == folder.read("unbroken.dat"));
}
