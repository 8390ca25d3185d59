//! Every signal that ends a job gets a checkpoint, and soon.

use std::time::{Duration, Instant};

use crate::folder_with;
use crate::harness::{BINARY, Folder, JOB, check_each};
use crate::stops::{CHECKPOINT, finish, send, start, start_command};
use crate::support::tiny::{self, Tiny};

const FLAGS: &str = "--resume --checkpoint-interval 9999 --save-frequency 10";

fn long_job() -> Folder {
    folder_with(Tiny::new("mixtral").layers(6), 200)
}

#[cfg(target_os = "linux")]
#[test]
fn each_signal_writes_a_checkpoint_however_long_the_interval() {
    let unbroken = long_job();
    let expected = unbroken.job("").stdout;
    let signals = [
        ("HUP", 1),
        ("INT", 2),
        ("QUIT", 3),
        ("USR1", 10),
        ("USR2", 12),
        ("ALRM", 14),
        ("TERM", 15),
        ("XCPU", 24),
    ];
    check_each(signals, |&(signal, number)| {
        let folder = long_job();
        // The tests may themselves have been started with some signals ignored.
        let mut command = folder.program("env", "--default-signal");
        command
            .arg(BINARY)
            .args(format!("{JOB} {FLAGS}").split(' '));
        let mut child = start_command(command, || folder.path("imatrix.dat.at_10").exists());
        send(signal, &mut child);
        let stopped = finish(child);
        assert_eq!(stopped.code, Some(128 + number), "{stopped}");
        stopped.says(&[&format!("SIG{signal}"), "--resume", CHECKPOINT]);
        let resumed = folder.job(FLAGS);
        assert!(
            resumed.stderr.contains("resuming") && !resumed.stderr.contains(": 0 chunks"),
            "{resumed}"
        );
        assert!(
            !resumed.stderr.contains("since the checkpoint"),
            "{resumed}"
        );
        assert!(
            resumed.stdout == expected
                && folder.read("imatrix.dat") == unbroken.read("imatrix.dat")
        );
    });
}

#[test]
fn nohup_is_respected() {
    let folder = long_job();
    let mut command = folder.program("nohup", "");
    command
        .arg(BINARY)
        .args(format!("{JOB} {FLAGS}").split(' '));
    let mut child = start_command(command, || folder.path("imatrix.dat.at_10").exists());
    send("HUP", &mut child);
    assert!(
        !folder.path("imatrix.dat.at_200").exists(),
        "the signal came too late to show anything"
    );
    finish(child).succeeded();
}

/// One layer's attention over this chunk takes minutes, and all before it a moment.
#[test]
fn a_signal_is_answered_within_two_seconds_inside_attention() {
    check_each(["llama", "deepseek2"], |case| {
        let folder = Folder::new(case);
        folder.write("text.txt", tiny::text(1, 2 * 200_000 + 10));
        let mut child = start(&folder, &format!("{JOB} -c 200000 --chunks 1 -t 1"), || {
            true
        });
        // The plan is printed just before the work begins.
        let mut stderr =
            std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()));
        stderr.find(|line| {
            line.as_ref()
                .unwrap()
                .starts_with("warning: the model was trained on")
        });
        std::thread::sleep(Duration::from_secs(5));
        let sent = Instant::now();
        send("TERM", &mut child);
        let answer = stderr.next().unwrap().unwrap();
        assert!(
            sent.elapsed() < Duration::from_secs(2) && answer.contains("SIGTERM"),
            "{:?}: {answer}",
            sent.elapsed()
        );
        assert_eq!(finish(child).code, Some(143));
    });
}

#[test]
fn the_slurm_script_outlives_its_shard_and_passes_on_its_exit_code() {
    let folder = long_job();
    let shard = || {
        let mut command = folder.program("bash", "");
        command
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/slurm.sh"))
            .args(["--as-shard", ".", "1", BINARY]);
        command
            .args(format!("{JOB} {FLAGS}").split(' '))
            .env("SLURM_ARRAY_TASK_ID", "1");
        command
    };
    let mut child = start_command(shard(), || folder.path("shard-1.dat.at_10").exists());
    send("TERM", &mut child);
    // Slurm would kill the shard at this moment.
    assert_eq!(child.wait().unwrap().code(), Some(143));
    assert!(
        folder.path("shard-1.dat.checkpoint").exists()
            && !folder.path("shard-1-of-1.done").exists()
    );

    finish(start_command(shard(), || true))
        .succeeded()
        .says(&["resuming"]);
    assert!(folder.path("shard-1-of-1.done").exists());
}
