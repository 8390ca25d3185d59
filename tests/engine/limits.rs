//! Threads and memory limits change the speed of a run and nothing else.

use crate::harness::{JOB, check_each};
use crate::support::tiny::{IK_LAYOUT, Tiny};
use crate::{EVERYTHING, folder_with, results, smallest_limit};

#[test]
fn results_are_the_same_bytes_for_any_threads_and_waves() {
    let cases = [
        "llama-tied",
        "deepseek2",
        IK_LAYOUT,
        "qwen3next",
        "gemma4-per-layer",
        "gemma4-moe",
        "gpt-oss",
    ];
    check_each(cases, |case| {
        let folder = folder_with(Tiny::new(case), 5);
        let run =
            |flags: &str| results(&folder, folder.job(&format!("{EVERYTHING} {flags}")).stdout);
        let expected = run("-t 1");
        let least = smallest_limit(&folder, &format!("{EVERYTHING} -t 2"));
        for flags in [
            "-t 7 --output-frequency 1",
            &format!("-t 2 --output-frequency 2 --memory-limit {least}MiB"),
        ] {
            assert!(run(flags) == expected, "{flags}");
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn resident_memory_stays_under_a_limit_that_is_smaller_than_the_model() {
    let folder = folder_with(Tiny::new("mixtral").width(512).layers(20), 6);
    let flags = "-t 2 -q -lsim --lim-scores --weight-scores";
    let peak_mib = |more: &str| crate::peak_mib(&folder, &format!("{JOB} {flags} {more}"));
    let limit: usize = smallest_limit(&folder, flags);
    let (free, bounded) = (
        peak_mib("-o free.dat"),
        peak_mib(&format!("-o bounded.dat --memory-limit {limit}MiB")),
    );
    assert!(
        bounded < limit && limit < free,
        "{bounded} and {free} MiB, for a limit of {limit}"
    );
    assert!(folder.read("model.gguf").len() >> 20 > limit);
    assert!(folder.read("free.dat") == folder.read("bounded.dat"));
}

#[test]
fn a_dry_run_shows_the_waves_that_a_limit_makes() {
    let folder = folder_with(Tiny::new("llama").width(1024), 60);
    let waves = |flags: &str| {
        let plan = folder.job(&format!("-t 2 --dry-run {flags}")).stdout;
        for item in [
            "tokens: 3840",
            "chunks: 60",
            "bytes to read",
            "peak memory",
            "coverage",
        ] {
            assert!(plan.contains(item), "{plan}");
        }
        plan.split("waves: ")
            .nth(1)
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    assert_eq!(waves(""), 1);
    assert!(
        waves(&format!(
            "--memory-limit {}MiB",
            smallest_limit(&folder, "-t 2")
        )) > 5
    );
}
