//! The command line: parses flags, calls the library, prints, and chooses the exit code.

mod calibrate;
mod compare;
mod evaluate;
mod flags;
mod manual;
mod merge_reports;
mod quantize;
pub mod rank;
pub mod recipe;
mod refine;
pub mod statistics;
pub mod tokenize;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use regex::bytes::Regex;

use self::calibrate::JobFlags;
use self::flags::{Normalized, normalize};
use crate::kernels::Kernel;
use crate::pipeline::console::{self, Stdout};
use crate::pipeline::{Interrupted, NAME_AND_VERSION};

const NAME: &str = env!("CARGO_PKG_NAME");
const STEPS: &str = "\
Example:
  lim-imatrix -m model.gguf -f calib.txt -o imatrix.dat --layer-similarity

From a model to a quantized file:
  lim-imatrix quantize -m model.gguf -f calib.txt --size Q4_K_M -o out/

The same with llama-quantize, in order:
  lim-imatrix -m model.gguf -f calib.txt --sensitivity --report report.json
  lim-imatrix recipe report.json --bpw 4.5 > types.txt
  llama-quantize --imatrix imatrix.dat --tensor-type-file types.txt model.gguf quant.gguf Q4_K_M
  lim-imatrix refine -m model.gguf -f calib.txt quant.gguf -o refined.gguf
  lim-imatrix evaluate -m model.gguf -f held-out.txt quant.gguf refined.gguf";

#[derive(Parser)]
#[command(name = NAME, bin_name = NAME, about = env!("CARGO_PKG_DESCRIPTION"), long_about = None)]
#[command(args_conflicts_with_subcommands = true, arg_required_else_help = true)]
#[command(
    override_usage = "lim-imatrix -m MODEL -f TEXT [-o imatrix.dat] [OPTIONS]\n       \
    lim-imatrix --in-file A --in-file B -o OUT\n       lim-imatrix <COMMAND>"
)]
#[command(after_help = STEPS, after_long_help = format!("{STEPS}\n\n{}", flags::long_help()))]
struct Cli {
    #[command(flatten)]
    job: JobFlags,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    Quantize(quantize::QuantizeArgs),
    Rank(rank::RankArgs),
    Recipe(recipe::RecipeArgs),
    Evaluate(evaluate::EvaluateArgs),
    Refine(refine::RefineArgs),
    Compare(compare::CompareArgs),
    Tokenize(tokenize::TokenizeArgs),
    MergeReports(merge_reports::MergeReportsArgs),
    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  lim-imatrix completions bash > ~/.local/share/bash-completion/completions/lim-imatrix"
    )]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    #[command(after_help = "Example:\n  lim-imatrix man | man -l -")]
    Man,
}

/// A command line that lacks something or asks for the impossible. It ends the program with exit code 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Runs a command line, which starts with the program's name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let mut out = Stdout::default();
    let outcome = run(args.into_iter().collect(), &mut out).and_then(|()| out.finish());
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    if let Some(error) = error.downcast_ref::<clap::Error>() {
        if error.use_stderr() {
            // The message may quote an argument.
            error.to_string().lines().for_each(console::line);
            return ExitCode::from(2);
        }
        // A closed pipe changes nothing here.
        let _ = error.print();
        return ExitCode::SUCCESS;
    } else if let Some(interrupted) = error.downcast_ref::<Interrupted>() {
        console::line(&format!("{error:#}"));
        return ExitCode::from(interrupted.exit_code());
    }
    console::line(&format!("error: {error:#}"));
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

/// A glob names all shards of a split file in a row, and the first stands for the file.
fn drop_further_shards(args: &mut Vec<OsString>) {
    let shard = Regex::new(r"(?s-u)^(.*)-\d{5}(-of-\d{5}\.gguf)$").expect("the pattern is valid");
    let file_of = |arg: &OsString| {
        let (_, parts) = shard.captures(arg.as_encoded_bytes())?.extract::<2>();
        Some(parts.concat())
    };
    args.dedup_by(|next, first| {
        next != first && file_of(next).is_some_and(|file| Some(file) == file_of(first))
    });
}

fn run(mut args: Vec<OsString>, out: &mut Stdout) -> Result<()> {
    drop_further_shards(&mut args);
    let mut command = Cli::command();
    let Normalized {
        args,
        ignored,
        inherited,
    } = normalize(args, &command).map_err(|error| Usage(format!("{error:#}")))?;
    let cli = Cli::from_arg_matches(&command.try_get_matches_from_mut(args)?)?;
    if !ignored.is_empty() {
        console::note(&format!("no effect here: {}", ignored.join(" ")));
    }
    if !inherited.is_empty() {
        console::note(&format!(
            "taken from the environment: {}",
            inherited.join(" ")
        ));
    }
    match cli.command {
        None if cli.job.version => write_version(cli.job.pipeline.run.kernel.as_deref(), out)?,
        None => calibrate::run(&cli.job, out)?,
        Some(Command::Quantize(args)) => quantize::run(&args, out)?,
        Some(Command::Rank(args)) => rank::run(&args, out)?,
        Some(Command::Recipe(args)) => recipe::run(&args, out)?,
        Some(Command::Evaluate(args)) => evaluate::run(&args, out)?,
        Some(Command::Refine(args)) => refine::run(&args, out)?,
        Some(Command::Compare(args)) => compare::run(&args, out)?,
        Some(Command::Tokenize(args)) => tokenize::run(&args, out)?,
        Some(Command::MergeReports(args)) => merge_reports::run(&args)?,
        Some(Command::Completions { shell }) => {
            clap_complete::generate(shell, &mut Cli::command(), NAME, out)
        }
        Some(Command::Man) => manual::write(Cli::command(), NAME_AND_VERSION, out)?,
    }
    Ok(())
}

/// The version comes before the kernel's check, because a report of a failed check needs it.
fn write_version(kernel: Option<&str>, out: &mut Stdout) -> Result<()> {
    writeln!(out, "{NAME_AND_VERSION}")?;
    let kernel = Kernel::named(kernel)?;
    let available: Vec<_> = Kernel::available().into_iter().map(Kernel::name).collect();
    writeln!(
        out,
        "kernel: {} (this CPU runs {})",
        kernel.name(),
        available.join(", ")
    )?;
    out.flush()?;
    kernel.self_check()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        let root = Cli::command();
        for command in root.get_subcommands().chain([&root]) {
            let help = command.get_after_help().unwrap_or_default().to_string();
            assert!(help.starts_with("Example"), "{}", command.get_name());
            let lines = help.lines().map(str::trim);
            let examples: Vec<_> = lines.filter(|line| line.starts_with(NAME)).collect();
            assert!(!examples.is_empty(), "{help}");
            for example in examples {
                let words = shlex::split(example).unwrap().into_iter();
                let args = words.take_while(|word| word != ">" && word != "|");
                let normalized = normalize(args.map(Into::into).collect(), &root).unwrap();
                assert!(Cli::try_parse_from(normalized.args).is_ok(), "{example}");
            }
        }
    }
}
