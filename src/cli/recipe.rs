//! `lim-imatrix recipe`: rules that make `llama-quantize` write the best file of a given size.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::console;
use super::flags::enums;
use crate::atomic::{self, OutputGuard};
use crate::cli::Usage;
use crate::cli::flags::ReplaceFlags;
use crate::pipeline::outputs::FileKind;
use crate::recipe::{Planner, Quantizer, RecipeFile, SizeTarget, Ties, TypePolicy};
use crate::report::{is_recipe_like, ladder_notes, recipe_notes, write_ladder};
use crate::stats::{Ranking, Report};
use crate::units::parse_bytes;

/// Choose a type for each tensor, for a given file size
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("target").args(["size", "bpw"]).required(true).multiple(true))]
#[command(after_help = "Example:\n  lim-imatrix recipe report.json --size 12GiB > recipe.txt")]
pub struct RecipeArgs {
    /// A file written by --report, or one per shard
    #[arg(value_name = "REPORT", required = true)]
    reports: Vec<PathBuf>,
    /// The most that the whole quantized file may take, such as 12GiB, or a GGUF file to match
    #[arg(long, value_name = "SIZE,...")]
    size: Vec<String>,
    /// The most bits per weight, as llama.cpp counts them
    #[arg(long, value_name = "BITS,...", value_delimiter = ',', value_parser = parse_bits)]
    bpw: Vec<f64>,
    /// Write a recipe for each size into this folder, and print a table of them
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    #[command(flatten)]
    replace: ReplaceFlags,
    /// Give the tensors that REGEX matches one of these types, inside the size; the first match wins
    #[arg(long, value_name = "REGEX=TYPE,...")]
    pin: Vec<String>,
    /// What decides which tensors get more bits
    #[arg(long, value_name = "SCORE", default_value = "sensitivity")]
    #[arg(value_parser = enums::ranking())]
    by: Ranking,
    /// The types to choose from, such as q3_K,q4_K [default: all but floats and trellis types]
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    types: Vec<String>,
    /// Which tensors share a type, so that a runtime can fuse them
    #[arg(long, value_name = "TENSORS", default_value = "gate-up", value_parser = enums::ties())]
    tie: Ties,
    /// Leave out the rounding of the output matrix's input that llama.cpp does on a CPU
    #[arg(long)]
    weights_only: bool,
    /// The quantizer that will read the rules
    #[arg(long, default_value = "llama", value_parser = enums::quantizer())]
    format: Quantizer,
}

/// The rules, or a ladder's table, go to `out`. A summary and the quantize commands go to stderr.
pub fn run(args: &RecipeArgs, out: &mut dyn Write) -> Result<()> {
    for line in write_rules(args, out)? {
        console::line(&line);
    }
    Ok(())
}

/// Returns the lines for stderr.
pub fn write_rules(args: &RecipeArgs, out: &mut dyn Write) -> Result<Vec<String>> {
    let targets = args.targets()?;
    let policy = TypePolicy::parse(args.format, &args.types, &args.pin, args.tie)?;
    let mut report = Report::read_all(&args.reports)?;
    if args.weights_only {
        report.drop_input_rounding();
    }
    let planner = Planner::new(&report, args.by, &policy)?;
    let notes = if let Some(folder) = &args.output {
        let files = targets.iter().map(|it| it.plan_in(folder, &planner));
        let files = files.collect::<Result<Vec<_>>>()?;
        args.write_files(folder, &targets, &files)?;
        write_ladder(&files, out)?;
        ladder_notes(&files)
    } else {
        let recipe = targets[0].plan(&planner)?;
        writeln!(out, "{}", recipe.rules())?;
        recipe_notes(&recipe)
    };
    out.flush()?;
    Ok(notes)
}

impl RecipeArgs {
    fn targets(&self) -> Result<Vec<SizeTarget>> {
        let mut targets = Vec::from_iter(self.bpw.iter().copied().map(SizeTarget::BitsPerWeight));
        for text in &self.size {
            // A file's name may have a comma too.
            let is_one_file = Path::new(text).is_file();
            for size in text.split(|c| c == ',' && !is_one_file) {
                targets.push(parse_size(size)?);
            }
        }
        // Each shard of one file gives the same target.
        targets.dedup_by(|next, first| !next.files().is_empty() && next.files() == first.files());
        if targets.len() > 1 && self.output.is_none() {
            let cause =
                "several sizes need -o FOLDER; a comma separates sizes, and a fraction has a point";
            bail!(Usage(cause.into()));
        }
        Ok(targets)
    }

    /// Checks every file before it writes the first.
    fn write_files(&self, folder: &Path, sizes: &[SizeTarget], files: &[RecipeFile]) -> Result<()> {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
        let mut guard = OutputGuard::default();
        guard.protect(&self.reports, "a report to read");
        guard.protect(sizes.iter().flat_map(SizeTarget::files), "a file to match");
        for RecipeFile { recipe, path, .. } in files {
            guard.add_output(path)?;
            guard.lock(path)?;
            let is_earlier = || is_recipe_like(path, recipe);
            self.replace
                .rule()
                .check(path, FileKind::Recipe, is_earlier)?;
        }
        for RecipeFile { recipe, path, .. } in files {
            atomic::replace(path, |out| Ok(writeln!(out, "{}", recipe.rules())?))?;
        }
        Ok(())
    }
}

fn parse_size(text: &str) -> Result<SizeTarget> {
    let path = Path::new(text);
    match parse_bytes(text) {
        Ok(bytes) => Ok(SizeTarget::Bytes(bytes, text.to_owned())),
        Err(_) if path.exists() || text.ends_with(".gguf") => SizeTarget::like_file(path),
        Err(error) => bail!(Usage(format!(
            "invalid value {text:?} for --size: {error}, or a GGUF file"
        ))),
    }
}

fn parse_bits(text: &str) -> Result<f64> {
    let bits = text.parse().unwrap_or(f64::NAN);
    ensure!(
        bits > 0.0 && bits <= 1000.0,
        "expected a number of bits such as 3.5"
    );
    Ok(bits)
}
