//! Stops the real binary again and again, and resumes it until it is done.

use std::collections::BTreeSet;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::harness::{BINARY, Folder, JOB, Run, check_each};
use crate::support::tiny::Tiny;
use crate::{EVERYTHING, folder_with, results};

pub const CHECKPOINT: &str = "imatrix.dat.checkpoint";

/// Starts the binary, and returns once `is_ready` or the run has ended.
pub fn start(folder: &Folder, args: &str, is_ready: impl Fn() -> bool) -> Child {
    start_command(folder.program(BINARY, args), is_ready)
}

pub fn start_command(mut command: Command, is_ready: impl Fn() -> bool) -> Child {
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    while !is_ready() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_micros(200));
    }
    child
}

/// Does nothing if the run has ended.
pub fn send(signal: &str, child: &mut Child) {
    if signal == "KILL" {
        child.kill().unwrap();
    } else if child.try_wait().unwrap().is_none() {
        assert!(ask_to_stop(signal, child));
    }
}

#[cfg(unix)]
fn ask_to_stop(signal: &str, child: &Child) -> bool {
    let script = format!("kill -{signal} {}", child.id());
    Command::new("sh")
        .args(["-c", &script])
        .status()
        .unwrap()
        .success()
}

/// Delivers Ctrl-C for "INT", and else the closing of the console. A console would send them to all of its processes,
/// so this does to one what the console does to each: it starts a thread at `CtrlRoutine`.
#[cfg(windows)]
#[allow(unsafe_code)]
fn ask_to_stop(signal: &str, child: &Child) -> bool {
    use std::os::windows::io::AsRawHandle;
    use std::ptr::{null, null_mut, without_provenance};

    use windows_sys::Win32::System::Console::{CTRL_C_EVENT, CTRL_CLOSE_EVENT};
    use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};
    use windows_sys::Win32::System::Threading::{CreateRemoteThread, LPTHREAD_START_ROUTINE};
    use windows_sys::core::s;

    let event = if signal == "INT" {
        CTRL_C_EVENT
    } else {
        CTRL_CLOSE_EVENT
    };
    // SAFETY: the routine takes the event as a thread's argument, and has the same address in every process.
    unsafe {
        let routine = GetProcAddress(GetModuleHandleA(s!("kernelbase.dll")), s!("CtrlRoutine"));
        let start = std::mem::transmute::<Option<_>, LPTHREAD_START_ROUTINE>(routine);
        // This fails only if the process has just ended.
        CreateRemoteThread(
            child.as_raw_handle(),
            null(),
            0,
            start,
            without_provenance(event as usize),
            0,
            null_mut(),
        );
        routine.is_some()
    }
}

/// The exit codes after "KILL" and "TERM".
pub const KILLED: Option<i32> = if cfg!(windows) { Some(1) } else { None };
pub const TERMINATED: Option<i32> = Some(if cfg!(windows) { 129 } else { 143 });

pub fn finish(child: Child) -> Run {
    Run::of("a run in the background", child.wait_with_output().unwrap())
}

/// Sends `signal` once `is_ready` and a further `delay` have passed, unless the run ends first.
pub fn run_until(
    folder: &Folder,
    flags: &str,
    signal: &str,
    delay: Duration,
    is_ready: impl Fn() -> bool,
) -> Run {
    let mut child = start(folder, &format!("{JOB} {flags}"), is_ready);
    std::thread::sleep(delay);
    send(signal, &mut child);
    finish(child)
}

#[test]
fn any_pattern_of_stops_gives_the_same_bytes() {
    check_each(
        [
            ("deepseek2", 4),
            ("gemma4-per-layer", 6),
            ("deepseek4", 3),
            ("kimi-k3", 3),
            ("glm-dsa", 4),
        ],
        |&(case, layers)| {
            let folder = folder_with(Tiny::new(case).layers(layers), 9);
            let expected = results(&folder, folder.job(&format!("{EVERYTHING} --nextn")).stdout);
            ["imatrix.dat", "report.json"]
                .iter()
                .for_each(|name| std::fs::remove_file(folder.path(name)).unwrap());

            let mut resumed_from = BTreeSet::new();
            let finished = (0..500).find_map(|round: usize| {
            let (signal, code) =
                [("KILL", KILLED), ("INT", Some(130)), ("KILL", KILLED), ("TERM", TERMINATED)][round % 4];
            let (threads, wave) = (1 + round % 3, 1 + round % 5);
            let flags = format!(
                "{EVERYTHING} --nextn --resume --checkpoint-interval 0 -t {threads} --output-frequency {wave}"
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
            // A run that is killed while it writes cannot remove its temporary file.
            let mut files = folder.files();
            files.retain(|name| !name.starts_with(".lim-imatrix-"));
            assert_eq!(
                files,
                ["imatrix.dat", "model.gguf", "report.json", "text.txt"]
            );
            let inside_waves = |is_probing| {
                let lines = resumed_from
                    .iter()
                    .filter(|line| line.contains("a wave at layer"));
                lines
                    .filter(|line| line.contains(": 9 chunks") == is_probing)
                    .count()
            };
            assert!(
                inside_waves(false) >= 2 && inside_waves(true) >= 2,
                "{resumed_from:#?}"
            );
        },
    );
}

#[test]
fn a_run_without_resume_keeps_the_checkpoint_of_a_longer_one() {
    let folder = folder_with(Tiny::new("mixtral").layers(6), 200);
    let stop_after = |chunks: usize, flags: &str| {
        let copy = folder.path(&format!("imatrix.dat.at_{chunks}"));
        let _ = std::fs::remove_file(&copy);
        let run = run_until(
            &folder,
            &format!("--save-frequency 2 {flags}"),
            "TERM",
            Duration::ZERO,
            || copy.exists(),
        );
        assert_eq!(run.code, TERMINATED, "{run}");
        run
    };
    stop_after(100, "");
    let precious = folder.read(CHECKPOINT);

    folder
        .job("--chunks 2 --checkpoint-interval 0")
        .says(&["warning", CHECKPOINT, "is kept", "--resume"]);
    let restarted = stop_after(2, "--checkpoint-interval 0");
    restarted.says(&["warning", CHECKPOINT, "is kept", "--resume"]);
    restarted.says(&["stopped by", "imatrix.dat.checkpoint.2"]);
    stop_after(2, "--chunks 199").says(&["stopped by", "imatrix.dat.checkpoint.3"]);
    assert!(folder.read(CHECKPOINT) == precious);

    // Each job finds its own furthest checkpoint, and in the end removes only its own.
    let checkpoints = || {
        Vec::from_iter(
            folder
                .files()
                .into_iter()
                .filter(|name| name.contains("checkpoint")),
        )
    };
    folder
        .job("--resume")
        .says(&["resuming from imatrix.dat.checkpoint:"]);
    assert_eq!(checkpoints(), ["imatrix.dat.checkpoint.3"]);
    folder.job("-o unbroken.dat");
    assert!(folder.read("imatrix.dat") == folder.read("unbroken.dat"));
    folder
        .job("--resume --chunks 199")
        .says(&["resuming from imatrix.dat.checkpoint.3:"]);
    assert!(checkpoints().is_empty());
}

#[test]
fn a_run_that_adds_to_its_own_output_counts_each_chunk_once() {
    let folder = folder_with(Tiny::new("llama").layers(6), 40);
    folder.job("--chunks 3");
    folder.job("--in-file imatrix.dat -o expected.dat");
    let flags = "--in-file imatrix.dat --resume --checkpoint-interval 0 --output-frequency 1 --save-frequency 5";
    run_until(&folder, flags, "KILL", Duration::ZERO, || {
        folder.path("imatrix.dat.at_10").exists()
    });
    let checkpoint = folder.read(CHECKPOINT);
    folder.job(flags).says(&["resuming"]);
    assert!(folder.read("imatrix.dat") == folder.read("expected.dat"));

    // A kill just after the last write leaves the finished output, with or without a checkpoint.
    folder.write(CHECKPOINT, checkpoint);
    for _ in 0..2 {
        folder
            .job(flags)
            .says(&["warning", "already holds", "not added twice"]);
        assert!(folder.read("imatrix.dat") == folder.read("expected.dat"));
    }
}

#[test]
fn a_wave_too_large_for_a_new_limit_starts_again() {
    let folder = folder_with(Tiny::new("llama").width(512).layers(4), 48);
    let flags = "-t 2 --resume --checkpoint-interval 0";
    run_until(&folder, flags, "KILL", Duration::ZERO, || {
        folder.path(CHECKPOINT).exists()
    });
    let limit = crate::smallest_limit(&folder, "-t 2");
    folder
        .job(&format!("-t 2 --resume --memory-limit {limit}MiB"))
        .says(&["does not fit", "starts again"]);
    folder.job("-o unbroken.dat");
    assert!(folder.read("imatrix.dat") == folder.read("unbroken.dat"));
}
