use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use super::normalize::normalize_with;
use super::*;
use crate::cli::calibrate::JobFlags;
use crate::pipeline::calibrate::Calibration;
use crate::text::{Marker, TextSource};

/// A summary.
#[derive(Debug, Parser)]
#[command(after_long_help = long_help())]
struct Cli {
    #[command(subcommand)]
    tool: Option<Tool>,
    #[command(flatten)]
    job: JobFlags,
}

#[derive(Debug, PartialEq, Subcommand)]
enum Tool {
    Tokenize {
        #[arg(short, long)]
        model: String,
        #[arg(long)]
        binary_file: String,
        rest: Vec<String>,
    },
    Rank {
        #[arg(long)]
        top: usize,
    },
}

fn parse_in(environment: &[(&str, &str)], line: &str) -> Result<(Cli, Normalized)> {
    let args = ["lim-imatrix"]
        .into_iter()
        .chain(line.split_whitespace())
        .map(Into::into)
        .collect();
    let lookup = |name: &str| {
        environment
            .iter()
            .find(|(key, _)| *key == name)
            .map(|(_, value)| value.into())
    };
    let normalized = normalize_with(args, &Cli::command(), &lookup)?;
    Ok((Cli::try_parse_from(&normalized.args)?, normalized))
}

fn job(line: &str) -> JobFlags {
    parse_in(&[], line).unwrap().0.job
}

/// The flags of a line that has all that a run needs.
fn whole_job(line: &str) -> JobFlags {
    job(&format!("-m a -f b {line}"))
}

fn ignored(line: &str) -> String {
    parse_in(&[], line).unwrap().1.ignored.join(" ")
}

fn error(line: &str) -> String {
    parse_in(&[], line).unwrap_err().to_string()
}

#[test]
fn defaults_are_those_of_the_peers() {
    let flags = whole_job("");
    let settings = flags.pipeline.settings().unwrap();
    let ChunkOptions {
        chunk_size,
        limit,
        skip,
        ..
    } = settings.chunking;
    assert_eq!(
        (chunk_size, limit, skip, settings.data.escapes),
        (512, None, 0, false)
    );
    assert_eq!((settings.threads, settings.arithmetic), (0, None));
    assert_eq!(settings.overrides.rope.describe(), "- - - - - - - -");
    let Calibration { output, scores, .. } = flags.calibration();
    assert_eq!(
        (output.path(), output.format, output.frequency),
        ("imatrix.dat".as_ref(), None, 10)
    );
    assert!(scores.perplexity);
    assert_eq!(
        job("--sensitivity").calibration().scores.probe_effort,
        Some(1.0)
    );
}

#[test]
fn reads_single_dash_long_flags_and_underscores() {
    let flags = job(
        "-hf a/b:Q8_0 -hff x.gguf -f t -lsim -ofreq 5 -tb 3 -t 7 --ctx_size=64 --from_chunk 2 -dr",
    );
    let settings = flags.pipeline.settings().unwrap();
    assert!(matches!(
        settings.model,
        ModelSource::Hub { repo: "a/b:Q8_0", file: Some(file), .. } if file == Path::new("x.gguf")
    ));
    let job = flags.calibration();
    assert!(job.scores.layer_similarity && settings.is_dry_run);
    assert_eq!((job.output.frequency, settings.threads), (5, 3));
    assert_eq!(
        (settings.chunking.chunk_size, settings.chunking.skip),
        (64, 2)
    );
}

#[test]
fn values_stay_as_typed_and_texts_keep_their_order() {
    let flags = job(
        "-m a -bf --a_b -p -ngl -f - -f rank --split-on -- --chunks -1 -t -1 --output_file=a_b=c",
    );
    let settings = flags.pipeline.settings().unwrap();
    let expected = [
        TextSource::Binary("--a_b".into()),
        TextSource::Prompt("-ngl".into()),
        TextSource::File("-".into()),
        TextSource::File("rank".into()),
    ];
    assert_eq!(settings.data.sources, expected);
    assert_eq!(
        (settings.chunking.split_on, settings.chunking.limit),
        (Some(Marker::Kept("--".into())), None)
    );
    assert_eq!(
        (settings.threads, flags.calibration().output.path()),
        (0, "a_b=c".as_ref())
    );
}

#[cfg(unix)]
#[test]
fn paths_need_not_be_utf8() {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;
    let os = |bytes: &[u8]| OsString::from_vec(bytes.to_vec());
    let args = vec![
        os(b"lim-imatrix"),
        os(b"-m"),
        os(b"-\xff"),
        os(b"--output=\xfe"),
    ];
    let flags = Cli::parse_from(
        normalize_with(args, &Cli::command(), &|_| None)
            .unwrap()
            .args,
    )
    .job;
    assert_eq!(
        (
            flags.pipeline.model.path.clone(),
            flags.calibration().output.path()
        ),
        (Some(os(b"-\xff").into()), os(b"\xfe").as_ref())
    );
}

#[test]
fn the_last_of_a_repeated_flag_wins_and_lists_grow() {
    let flags =
        whole_job("-c 1 -c 2 -lsim -lsim -e --no-escape --no-ppl --ppl --in-file a,b --in-file c");
    let settings = flags.pipeline.settings().unwrap();
    assert_eq!(
        (settings.chunking.chunk_size, settings.data.escapes),
        (2, false)
    );
    assert!(flags.calibration().scores.perplexity);
    assert_eq!(
        flags.calibration().in_files,
        ["a", "b", "c"].map(PathBuf::from)
    );

    let flags = whole_job("--no-escape -e --ppl --no-ppl");
    assert!(
        flags.pipeline.settings().unwrap().data.escapes && !flags.calibration().scores.perplexity
    );
    let scale = |line| job(line).pipeline.overrides().rope.frequency_scale;
    assert_eq!(scale("--rope-freq-scale 0.5 --rope-scale 4"), Some(0.25));
    assert_eq!(scale("--rope-scale 4 --rope-freq-scale 0.5"), Some(0.5));
}

#[test]
fn flags_without_effect_are_removed_with_their_values() {
    assert_eq!(
        ignored("-ngl 99 -s -1 --n_cpu_moe=3 -ngl all -fmoe -m a"),
        "-ngl -s --n-cpu-moe -fmoe"
    );
    for line in [
        "-fa -lsim",
        "-fa on -lsim",
        "-lsim -fa",
        "--fit off -lsim",
        "--context-shift -lsim",
    ] {
        assert!(job(line).calibration().scores.layer_similarity, "{line}");
    }
    assert_eq!(
        ignored("-lm mmap --load-mode none --jinja --port 80"),
        "-lm --load-mode --jinja --port"
    );
    assert_eq!(error("-ngl"), "-ngl needs a value");
    assert_eq!(error("-ngl --process_output"), "-ngl needs a value");
}

#[test]
fn flags_that_would_change_the_result_are_refused() {
    for line in [
        "--lora a",
        "--lora-scaled a 1",
        "-ser 7,1",
        "-ger",
        "-mu url",
        "-dr gemma3",
        "-mtp",
    ] {
        let flag = line.split(' ').next().unwrap();
        assert!(
            error(line).starts_with(&format!("{flag} is not supported: ")),
            "{line}"
        );
    }
}

#[test]
fn a_typo_gets_a_suggestion() {
    for (typo, meant) in [
        ("-lsmi", "-lsim"),
        ("--lsim", "-lsim"),
        ("-chunks", "--chunks"),
        ("--layer-similarty", "--layer-similarity"),
        ("--memory", "--memory-limit"),
        ("-t8", "-t 8"),
    ] {
        assert_eq!(
            error(typo),
            format!("unknown flag {typo} (did you mean {meant}?)")
        );
    }
    assert_eq!(
        error("--zebra\u{1b}"),
        "unknown flag --zebra\\u{1b} (--help lists the flags)"
    );
}

#[test]
fn no_flag_is_suggested_that_is_refused_or_has_no_effect() {
    let is_useless = |name: &str| {
        table::find(name).is_some_and(|(_, meaning)| !matches!(meaning, table::Meaning::Spelling))
    };
    let names = table::flags()
        .flat_map(|(spellings, _)| spellings.split('|'))
        .filter(|name| is_useless(name));
    for typo in names.flat_map(|name| [format!("-{name}"), format!("{name}q")]) {
        let message = parse_in(&[], &typo)
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default();
        let meant = message
            .split_once("did you mean ")
            .map_or("", |(_, rest)| rest.trim_end_matches("?)"));
        assert!(!is_useless(meant), "{message}");
    }
    assert_eq!(
        error("--mtprot"),
        "unknown flag --mtprot (--help lists the flags)"
    );
}

#[test]
fn subcommands_get_only_their_own_flags() {
    let (cli, normalized) = parse_in(&[], "tokenize -m a -bf b -fa c -- -lsim").unwrap();
    let rest = vec!["c".into(), "-lsim".into()];
    assert_eq!(
        cli.tool,
        Some(Tool::Tokenize {
            model: "a".into(),
            binary_file: "b".into(),
            rest
        })
    );
    assert_eq!(normalized.ignored, ["-fa"]);
    assert!(error("rank -lsim").starts_with("unknown flag -lsim"));
    assert!(error("rank -ngl 1").starts_with("unknown flag -ngl"));
    assert!(error("rank --tpo 1").contains("did you mean --top?"));
}

#[test]
fn variables_fill_in_what_the_command_line_leaves_open() {
    let environment = [
        ("LLAMA_ARG_HF_REPO", "a/b"),
        ("LLAMA_ARG_CTX_SIZE", "64"),
        ("LLAMA_OFFLINE", "0"),
    ]
    .as_slice();
    let (cli, normalized) = parse_in(environment, "").unwrap();
    assert_eq!(
        (
            cli.job.pipeline.model.hf_repo.as_deref(),
            cli.job.pipeline.text.ctx_size
        ),
        (Some("a/b"), Some(64))
    );
    assert_eq!(
        normalized.inherited,
        ["LLAMA_ARG_HF_REPO", "LLAMA_ARG_CTX_SIZE"]
    );
    let (cli, _) = parse_in(environment, "-m a -c 32").unwrap();
    assert_eq!(
        (
            cli.job.pipeline.model.hf_repo,
            cli.job.pipeline.text.ctx_size
        ),
        (None, Some(32))
    );
    assert!(
        parse_in(environment, "rank --top 1")
            .unwrap()
            .1
            .inherited
            .is_empty()
    );
    let refused = parse_in(&[("LLAMA_ARG_MODEL_URL", "url")], "").unwrap_err();
    assert!(
        refused
            .to_string()
            .starts_with("LLAMA_ARG_MODEL_URL is not supported")
    );
}

#[test]
fn values_are_parsed_and_checked() {
    let flags = job("-okv a=int:-3,b=float:0.5 --override-kv c=bool:false,d=str:x=y:z --shard 2/3");
    let values: Vec<_> = flags
        .pipeline
        .overrides()
        .keys
        .into_iter()
        .map(|(_, value)| value)
        .collect();
    assert_eq!(
        values,
        [
            Value::I64(-3),
            Value::F32(0.5),
            Value::Bool(false),
            "x=y:z".into()
        ]
    );
    assert_eq!(flags.calibration().shard, (2, 3));
    let rope = job("--yarn-ext-factor 0 --yarn-beta-fast -1 --rope-freq-base 0 --yarn-orig-ctx 32")
        .pipeline
        .overrides()
        .rope;
    assert_eq!((rope.extrapolation, rope.beta_fast), (Some(0.0), None));
    assert_eq!((rope.base, rope.original_context), (None, Some(32)));
    let bad = "-c -1;--chunks 0;--chunk -1;--shard 0/3;--shard 4/3;--shard 1;-okv a=1;-okv a=int:x;\
               -okv a=u8:1;--rope-scale nan;--rope-freq-base -5;--checkpoint-interval inf;--probe-effort 0;\
               -t 99999;--memory-limit much;--precision f16;--output-format md";
    for line in bad.split(';') {
        assert!(error(line).contains("invalid value"), "{line}");
    }
}

#[test]
fn only_the_long_help_names_flags_without_effect() {
    let (short, long) = (error("-h"), error("--usage"));
    assert!(short.starts_with("A summary") && long.starts_with("A summary"));
    assert!(short.contains("-lsim") && !short.contains("-ngl"));
    assert!(long.contains("-ngl") && long.contains("--lora") && long.contains("LLAMA_ARG_MODEL"));
}

#[test]
fn each_spelling_has_one_meaning() {
    let mut command = Cli::command();
    command.build();
    let is_ours = |name: &str| {
        command.get_arguments().any(|flag| {
            flag.get_long()
                .is_some_and(|long| name == format!("--{long}"))
                || flag
                    .get_short()
                    .is_some_and(|short| name == format!("-{short}"))
        })
    };
    let mut seen = HashSet::new();
    for (spellings, meaning) in table::flags() {
        for name in spellings.split('|') {
            assert!(seen.insert(name), "{name}");
            let is_target =
                matches!(meaning, table::Meaning::Spelling) && spellings.ends_with(name);
            assert_eq!(is_ours(name), is_target, "{name}");
        }
    }
    assert!(
        table::VARIABLES
            .iter()
            .all(|&(_, name)| is_ours(name) || seen.contains(name))
    );
}
