//! `lim-imatrix recipe`: rules that make `llama-quantize` write the best file of a given size.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::console;
use super::flags::enums;
use crate::atomic::{self, OutputGuard};
use crate::cli::flags::{PlanFlags, ReplaceFlags};
use crate::pipeline::outputs::FileKind;
use crate::recipe::{Planner, Quantizer, RecipeFile, SizeTarget};
use crate::report::{is_recipe_like, ladder_notes, recipe_notes, write_ladder};
use crate::stats::{Ranking, Report};

/// Choose a type for each tensor, for a given file size
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  lim-imatrix recipe report.json --size 12GiB > recipe.txt")]
pub struct RecipeArgs {
    /// A file written by --report, or one per shard
    #[arg(value_name = "REPORT", required = true)]
    reports: Vec<PathBuf>,
    #[command(flatten)]
    plan: PlanFlags,
    /// Write a recipe for each size into this folder, and print a table of them
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    #[command(flatten)]
    replace: ReplaceFlags,
    /// What decides which tensors get more bits
    #[arg(long, value_name = "SCORE", default_value = "sensitivity")]
    #[arg(value_parser = enums::ranking())]
    by: Ranking,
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
    let targets = args.plan.targets(args.output.is_some())?;
    let policy = args.plan.policy(args.format)?;
    let mut report = Report::read_all(&args.reports)?;
    if args.plan.weights_only {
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
