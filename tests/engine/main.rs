//! Tests of long runs through the real binary: limits, stops, faults, shards, probes, evaluation and refining.

#![cfg_attr(
    windows,
    allow(unused_imports, reason = "some tests are for Unix only")
)]

#[allow(dead_code, reason = "these tests use a part")]
#[path = "../e2e/harness.rs"]
mod harness;
#[path = "../support/mod.rs"]
mod support;

mod bad_chunks;
#[cfg(unix)]
mod changed_model;
mod checkpoints;
mod faults;
// NTFS would give its sparse file the whole size.
#[cfg(unix)]
mod giant;
mod limits;
mod many_cores;
mod pipeline;
mod precision;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod publishing;
mod quantize;
mod refine;
mod released;
mod scores;
mod shards;
#[cfg(unix)]
mod signals;
#[cfg(target_os = "linux")]
mod spilling;
mod stops;
mod streams;
mod sublayers;
mod workspace;

use harness::Folder;
use lim_imatrix::stats::Report;
use support::tiny::{self, Tiny};

/// Turns on all that a checkpoint has to hold.
const EVERYTHING: &str = "-lsim --lim-scores --sensitivity --process-output --report report.json";

/// With a text of `chunks` chunks of 64 tokens.
fn folder_with(model: Tiny, chunks: usize) -> Folder {
    let folder = Folder::with(&model.build());
    folder.write("text.txt", tiny::text(1, chunks * 64 + 10));
    folder
}

fn report(folder: &Folder, name: &str) -> Report {
    Report::read(&folder.path(name)).unwrap()
}

/// Stdout, the imatrix and the report.
fn results(folder: &Folder, stdout: String) -> (String, Vec<u8>, Vec<u8>) {
    (
        stdout,
        folder.read("imatrix.dat"),
        folder.read("report.json"),
    )
}

/// The limit that a refusal names, in MiB.
fn smallest_limit(folder: &Folder, flags: &str) -> usize {
    smallest_limit_of(folder, &format!("{} {flags}", harness::JOB))
}

fn smallest_limit_of(folder: &Folder, args: &str) -> usize {
    let run = folder.run(&format!("{args} --memory-limit 1MiB"));
    run.failed(1, &["smallest limit that works"]);
    run.stderr
        .split("works is ")
        .nth(1)
        .unwrap()
        .split("MiB")
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// Runs the binary, which must succeed, and gives the most memory that it had resident.
#[cfg(target_os = "linux")]
fn peak_mib(folder: &Folder, args: &str) -> usize {
    let mut command = folder.program(harness::BINARY, args);
    let mut child = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    let mut peak = 0;
    while child.try_wait().unwrap().is_none() {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let kib = status
            .split("VmHWM:")
            .nth(1)
            .and_then(|rest| rest.split_whitespace().next()?.parse().ok());
        peak = kib.unwrap_or(peak);
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success());
    peak >> 10
}

/// `LIM_FUZZ_FACTOR` makes the seeded searches longer.
fn fuzz_rounds(usual: usize) -> usize {
    usual * std::env::var("LIM_FUZZ_FACTOR").map_or(1, |factor| factor.parse().unwrap())
}
