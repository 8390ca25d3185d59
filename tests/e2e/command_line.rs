//! The peers' command lines, usage errors, help, and pipes that close.

use std::process::Stdio;

use lim_imatrix::imatrix::Imatrix;
use lim_imatrix::kernels::Kernel;

use crate::harness::{BINARY, Folder, JOB, Run, check_each};
use crate::support::tiny::Tiny;

const SUBCOMMANDS: [&str; 9] = [
    "rank",
    "recipe",
    "evaluate",
    "compare",
    "refine",
    "tokenize",
    "merge-reports",
    "completions",
    "man",
];

#[test]
fn the_peers_command_lines_give_the_same_file() {
    let folder = Folder::new("mixtral");
    let expected = folder.job("--layer-similarity -o expected.dat").stdout;
    let lines = [
        "-m model.gguf -f text.txt -c 64 -lsim -ngl 99 -fa -b 4096 -ub 512 -ofreq 2 -t 1",
        "-fa on -ngl all --model model.gguf --file text.txt --ctx_size 64 -lsim --no-mmap -lm none --chunks -1",
        "--verbosity 1 -m model.gguf -f text.txt --output-file imatrix.dat --ctx-size 64 -mla 3 -fmoe -amb 512 \
         -ot exps=CPU --numa distribute --seed -1 --threads -1 --layer-similarity -ngl 0",
    ];
    check_each(lines, |line| {
        folder.write("imatrix.dat", "");
        let run = folder.run(line).succeeded();
        run.says(&["no effect"]);
        run.says(&["no effect", "-ngl"]);
        assert_eq!(run.stdout, expected);
        assert!(folder.read("imatrix.dat") == folder.read("expected.dat"));
    });
}

#[test]
fn llama_cpps_variables_stand_for_flags() {
    let folder = Folder::new("llama");
    let mut command = folder.command("-f text.txt -o out.gguf");
    command
        .env("LLAMA_ARG_MODEL", "model.gguf")
        .env("LLAMA_ARG_CTX_SIZE", "64");
    Run::of("with variables", command.output().unwrap())
        .succeeded()
        .says(&["LLAMA_ARG_CTX_SIZE"]);
    assert!(folder.entries("out.gguf") == folder.imatrix(JOB));
}

#[test]
fn usage_errors_exit_with_2() {
    let folder = Folder::new("llama");
    let one_line = [
        ("--lora adapter.gguf", "llama-export-lora"),
        ("-ser 6,1", "routing"),
        ("--layer-similarty", "did you mean --layer-similarity"),
        ("-ngl --process-output", "-ngl needs a value"),
    ];
    check_each(one_line, |(flags, cause)| {
        folder.run(&format!("{JOB} {flags}")).failed(2, &[cause])
    });
    let others = [
        ("-m model.gguf -f text.txt -c -1", "--ctx-size"),
        ("-m model.gguf -f text.txt --shard 0/2", "from 1"),
        (
            "-m model.gguf -f text.txt --override-kv key",
            "KEY=TYPE:VALUE",
        ),
        ("-m model.gguf -f text.txt --output-format md", "gguf"),
        ("-f text.txt", "-m"),
        ("-m model.gguf", "-f"),
        ("--show-statistics", "--in-file"),
        ("rnak report.json", "rank"),
        ("", "--model"),
    ];
    check_each(others, |(args, cause)| {
        let run = folder.run(args);
        assert!(
            run.code == Some(2) && run.stdout.is_empty() && run.stderr.contains(cause),
            "{run}"
        );
    });
    assert_eq!(folder.files(), ["model.gguf", "text.txt"]);
}

#[test]
fn only_the_long_help_lists_flags_without_effect() {
    let folder = Folder::new("llama");
    let [short, long] = ["-h", "--help"].map(|flag| folder.run(flag).succeeded().stdout);
    assert!(
        short.contains("--layer-similarity") && !short.contains("-ngl"),
        "{short}"
    );
    assert!(long.contains("-ngl") && long.contains("--lora"), "{long}");
    for name in SUBCOMMANDS {
        assert!(short.contains(&format!("\n  {name} ")), "{name} in {short}");
        let help = folder.run(&format!("{name} --help")).succeeded().stdout;
        assert!(help.contains(&format!("lim-imatrix {name}")), "{help}");
    }
}

#[test]
fn the_manual_names_every_flag_and_subcommand() {
    let (folder, manual) = (Folder::new("llama"), include_str!("../../docs/flags.md"));
    let definition = regex::Regex::new(r"(?m)^ {2}(?:-\w, | {4})(--[a-z-]+)").unwrap();
    check_each([""].into_iter().chain(SUBCOMMANDS), |name| {
        let help = folder.run(&format!("{name} --help")).succeeded().stdout;
        let flags: Vec<_> = definition
            .captures_iter(&help)
            .map(|found| found[1].to_owned())
            .collect();
        let is_named = |flag: &&String| {
            ['`', ' ']
                .iter()
                .any(|end| manual.contains(&format!("{flag}{end}")))
        };
        let absent: Vec<_> = flags.iter().filter(|flag| !is_named(flag)).collect();
        assert!(
            !flags.is_empty() && absent.is_empty(),
            "docs/flags.md lacks {absent:?}"
        );
        assert!(manual.contains(&format!("lim-imatrix {name}")));
    });
}

#[test]
fn version_completions_and_man_page() {
    let folder = Folder::new("llama");
    let stdout = |args: &str| folder.run(args).succeeded().stdout;
    let version = stdout("--version");
    assert!(
        version.starts_with(concat!("lim-imatrix ", env!("CARGO_PKG_VERSION"))),
        "{version}"
    );
    assert!(version.contains("kernel"), "{version}");
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            stdout(&format!("completions {shell}")).contains("layer-similarity"),
            "{shell}"
        );
    }
    let page = stdout("man");
    assert!(
        page.contains(".TH lim-imatrix 1") && page.contains(r"layer\-similarity"),
        "{page}"
    );
}

#[test]
fn the_man_page_describes_every_flag_and_subcommand() {
    let folder = Folder::new("llama");
    let page = folder
        .run("man")
        .succeeded()
        .stdout
        .replace(r"\-", "-")
        .replace(r"\*(Aq", "'")
        .replace(r"\\", r"\");
    // In the long help, the line after a flag starts its description.
    let description =
        regex::Regex::new(r"(?m)^ {2}(?:-\w, | {4})(--[a-z-]+)\S*(?: \S+)?\s+(\S+ \S+)").unwrap();
    check_each([""].into_iter().chain(SUBCOMMANDS), |name| {
        let heading = if name.is_empty() {
            ".SH OPTIONS".into()
        } else {
            format!(".SH \"SUBCOMMAND {name}\"")
        };
        let section = page
            .split_once(&heading)
            .expect(&heading)
            .1
            .split(".SH \"SUBCOMMAND")
            .next()
            .unwrap();
        let help = folder.run(&format!("{name} --help")).succeeded().stdout;
        assert!(description.is_match(&help));
        for (_, [flag, words]) in description
            .captures_iter(&help)
            .map(|found| found.extract())
        {
            let item = section
                .split(".TP")
                .find(|item| item.contains(&format!(r"\fB{flag}\fR")));
            assert!(
                item.is_some_and(|item| item.contains(words)),
                "{flag}: {words}: {item:?}"
            );
        }
    });
}

#[test]
fn a_context_of_zero_is_the_training_length() {
    let folder = Folder::new("llama");
    let job = format!("{JOB} --override-kv llama.context_length=int:100");
    assert!(folder.imatrix(&format!("{job} -c 0")) == folder.imatrix(&format!("{job} -c 100")));
    folder.refuses(&format!("{JOB} -c 0"), &["two chunks of 512"]);
}

#[test]
fn quiet_keeps_the_results() {
    let folder = Folder::new("llama");
    let (usual, quiet) = (folder.job(""), folder.job("--quiet -o imatrix.dat"));
    assert_eq!(quiet.stdout, usual.stdout);
    assert!(
        quiet
            .stderr
            .lines()
            .all(|line| line.starts_with("warning: ")),
        "{quiet}"
    );
    assert!(usual.stderr.len() > quiet.stderr.len(), "{usual}");
}

fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn a_closed_pipe_is_no_error_and_loses_no_file() {
    let folder = Folder::new("llama");
    folder.job("-o expected.dat --report expected.json");
    let job = format!("{JOB} -lsim --lim-scores --report report.json");
    let output = folder
        .program(BINARY, &job)
        .stdout(closed_pipe())
        .stderr(closed_pipe())
        .output();
    Run::of(&job, output.unwrap()).succeeded();
    assert!(folder.read("imatrix.dat") == folder.read("expected.dat"));

    let printers = [
        "--help",
        "--version",
        "man",
        "completions bash",
        "tokenize -m model.gguf -f text.txt",
        "rank report.json --by ffn",
        "--in-file imatrix.dat --show-statistics",
        "evaluate -m model.gguf -f text.txt -c 64 model.gguf",
    ];
    check_each(printers, |args| {
        let run = Run::of(
            args,
            folder
                .program(BINARY, args)
                .stdout(closed_pipe())
                .output()
                .unwrap(),
        );
        assert!(!run.succeeded().stderr.to_lowercase().contains("pipe"));
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_stdout_is_an_error() {
    let (folder, args) = (Folder::new("llama"), "tokenize -m model.gguf -f text.txt");
    let full = std::fs::File::options()
        .write(true)
        .open("/dev/full")
        .unwrap();
    Run::of(
        args,
        folder.program(BINARY, args).stdout(full).output().unwrap(),
    )
    .failed(1, &["space"]);
}

#[test]
fn the_version_is_printed_even_if_the_kernel_cannot_be_used() {
    let run = Folder::with(&Tiny::new("llama").build()).run("--version --kernel abacus");
    assert_eq!(run.code, Some(1), "{run}");
    assert!(run.stdout.starts_with("lim-imatrix "), "{run}");
    assert!(run.stderr.contains("no kernel \"abacus\""), "{run}");
}

#[test]
fn every_kernel_of_this_cpu_can_be_chosen_and_gives_the_same_sums() {
    let folder = Folder::with(&Tiny::new("qwen35").build());
    let sums_with = |kernel: &str| {
        let run = folder.job(&format!("--kernel {kernel}"));
        assert!(run.stderr.contains(&format!("kernel {kernel}\n")), "{run}");
        let imatrix = Imatrix::read(&folder.path("imatrix.dat"), 64).unwrap();
        imatrix
            .entries
            .into_values()
            .flat_map(|entry| entry.sums.to_vec())
            .collect::<Vec<_>>()
    };
    let portable = sums_with("portable");
    for kernel in Kernel::available() {
        let pairs = sums_with(kernel.name()).into_iter().zip(&portable);
        let difference: f64 = pairs
            .map(|(found, expected)| (found - expected).abs())
            .sum();
        // Only the portable kernel lacks a fused multiply-add.
        assert!(
            difference < 1e-4 * portable.iter().sum::<f64>(),
            "{}",
            kernel.name()
        );
    }
}
