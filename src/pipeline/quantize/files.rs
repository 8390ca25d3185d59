//! Plans each file's types, and writes it with plain rounding into the work folder.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};

use super::setup::{PlannedFile, Setup};
use crate::atomic;
use crate::engine::{Plan, describe_halt};
use crate::gguf::{
    Gguf, Metadata, Tensor, TensorInfo, Value, kind_of, shard_suffix, split_layer, write_in_pieces,
};
use crate::imatrix::Imatrix;
use crate::jobs::PlainQuantizer;
use crate::model::{Halt, Model};
use crate::pipeline::running::{Phase, Runner};
use crate::pipeline::{Interrupted, Pipeline, console, file_name};
use crate::recipe::{OwnErrors, Planner, Recipe, model_stem};
use crate::report::{describe_shortfall, describe_types};
use crate::stats::{Ranking, Report};

/// About what error feedback leaves of a tensor's cost under plain rounding. The cost of a table whose rows are looked
/// up stays whole, and so does that of rounding an input.
const LEFT_BY_FEEDBACK: f64 = 0.6;

/// One shard of a plain file.
struct Shard {
    path: PathBuf,
    keys: Metadata,
    tensors: Vec<TensorInfo>,
}

/// Gives the first shard of each file.
pub fn write_plain(
    pipeline: &mut Pipeline,
    setup: &Setup,
    base: &Model,
    plan: Plan,
) -> Result<Vec<PathBuf>> {
    let settings = pipeline.settings;
    let kept = setup
        .files
        .iter()
        .map(|file| written(file).filter(|_| settings.resumes));
    let kept: Vec<_> = kept.collect();
    if kept.iter().all(Option::is_some) {
        return Ok(kept.into_iter().flatten().collect());
    }
    let imatrix = Imatrix::read(&setup.imatrix, 0)?;
    let outcome = pipeline.run(&Phase::new(plan, [base]), |runner| {
        let compute = runner.compute;
        let quantizer = PlainQuantizer {
            base,
            imatrix: &imatrix,
            compute,
        };
        write_missing(runner, setup, &quantizer, kept).map_err(|error| match compute.is_stopped() {
            true => Halt::Stopped,
            false => Halt::failed(error),
        })
    });
    outcome.map_err(|halt| match halt {
        Halt::Stopped => {
            let advice = format!(
                "the same command with --resume goes on from {}",
                setup.work_folder.display()
            );
            Interrupted { outcome: advice }.into()
        }
        _ => anyhow!(
            "{}; --resume keeps the calibration",
            describe_halt(&halt, |_| String::new())
        ),
    })
}

/// Plans and writes the files that are not `kept` from an earlier run.
fn write_missing(
    runner: &Runner,
    setup: &Setup,
    quantizer: &PlainQuantizer,
    kept: Vec<Option<PathBuf>>,
) -> Result<Vec<PathBuf>> {
    let report = scored_outline(setup)?;
    let errors = own_errors(runner, setup, quantizer)?;
    let planner = Planner::with_errors(&report, Ranking::Sensitivity, &setup.job.policy, &errors)?;
    let mut paths = vec![];
    for ((target, file), kept) in setup.job.targets.iter().zip(&setup.files).zip(kept) {
        if let Some(path) = kept {
            paths.push(path);
            continue;
        }
        let recipe = target.plan(&planner)?;
        let name = file_name(&file.path);
        runner
            .console
            .say(&format!("{name}: {}", describe_types(&recipe)));
        if let Some(words) = describe_shortfall(&recipe) {
            let say = if recipe.is_largest {
                console::note
            } else {
                console::warn
            };
            say(&format!("{name} {words}"));
        }
        let shards = shards(setup, file, &recipe, &quantizer.base.gguf);
        write_shards(runner, quantizer, &shards)?;
        paths.push(shards[0].path.clone());
    }
    Ok(paths)
}

/// The base's own tensors, with the sensitivities of the report that was given or measured.
fn scored_outline(setup: &Setup) -> Result<Report> {
    let measured = setup
        .given_report
        .clone()
        .map_or_else(|| Report::read(&setup.report), Ok)?;
    let mut report = Report {
        probes: measured.probes,
        ..setup.outline.clone()
    };
    report.derive_sensitivity();
    for tensor in report
        .tensors
        .iter_mut()
        .filter(|it| !kind_of(&it.name).ends_with("_embd"))
    {
        tensor.sensitivity = tensor.sensitivity.map(|cost| cost * LEFT_BY_FEEDBACK);
    }
    if !setup.job.counts_input_rounding {
        report.drop_input_rounding();
    }
    Ok(report)
}

/// Outliers make some types far worse for a tensor than they usually are, so each is tried on a few of its rows.
fn own_errors<'a>(
    runner: &Runner,
    setup: &'a Setup,
    quantizer: &PlainQuantizer,
) -> Result<OwnErrors<'a>> {
    let candidates = Planner::candidates(&setup.outline, &setup.job.policy)?;
    let progress = runner.progress_in_shares("planning", candidates.len() as f64);
    let mut errors = OwnErrors::new();
    for (name, types) in candidates {
        ensure!(!runner.compute.is_stopped(), "the run was stopped");
        let tensor = quantizer
            .base
            .gguf
            .tensor(name)
            .expect("the outline is the base's");
        // The probes have measured the rounding of the output matrix's input.
        let counts_input = setup.job.counts_input_rounding && split_layer(name).is_some();
        let input_share = if counts_input {
            1.0 / LEFT_BY_FEEDBACK
        } else {
            0.0
        };
        let measured = quantizer.relative_errors(tensor, &types);
        for (ty, own) in types.into_iter().zip(measured.unwrap_or_default()) {
            errors.insert((name, ty), own.weights + input_share * own.input);
        }
        progress.advance(1.0);
    }
    progress.finish();
    Ok(errors)
}

fn shards(setup: &Setup, file: &PlannedFile, recipe: &Recipe, base: &Gguf) -> Vec<Shard> {
    let types: HashMap<_, _> = recipe
        .choices
        .iter()
        .map(|choice| (choice.name, choice.ty))
        .collect();
    let mut groups: Vec<Vec<TensorInfo>> = vec![];
    let mut filled = 0;
    for Tensor {
        name, shape, ty, ..
    } in base.tensors()
    {
        let record = TensorInfo {
            name: name.clone(),
            shape: shape.clone(),
            ty: *types.get(name.as_str()).unwrap_or(ty),
        };
        let bytes = record.bytes().unwrap_or(0) as u64;
        filled += bytes;
        match groups.last_mut() {
            Some(group) if setup.job.shard_bytes.is_none_or(|most| filled <= most) => {
                group.push(record)
            }
            _ => {
                groups.push(vec![record]);
                filled = bytes;
            }
        }
    }

    let (name, count) = (file_name(&file.path), groups.len());
    let shard = |(index, tensors)| {
        let (mut keys, mut name) = (Metadata::default(), name.clone());
        if index == 0 {
            keys = setup.keys.clone();
            keys.set("general.file_type", Value::U32(file.label.file_type));
        }
        if count > 1 {
            keys.set("split.no", Value::U16(index as u16));
            keys.set("split.count", Value::U16(count as u16));
            keys.set(
                "split.tensors.count",
                Value::I32(base.tensors().len() as i32),
            );
            name = format!("{}{}", model_stem(&name), shard_suffix(index, count));
        }
        Shard {
            path: file.plain_folder.join(name),
            keys,
            tensors,
        }
    };
    groups.into_iter().enumerate().map(shard).collect()
}

/// Finds the first shard of a plain file that an earlier run has finished.
fn written(file: &PlannedFile) -> Option<PathBuf> {
    let mut paths = fs::read_dir(&file.plain_folder)
        .ok()?
        .flatten()
        .map(|entry| entry.path());
    let shard = paths.find(|path| {
        path.extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("gguf"))
    })?;
    Some(Gguf::open(&shard).ok()?.path().to_owned())
}

fn write_shards(runner: &Runner, quantizer: &PlainQuantizer, shards: &[Shard]) -> Result<()> {
    let base = &quantizer.base.gguf;
    let progress = runner.progress_in_shares("quantizing", base.file_bytes() as f64);
    // What is there may be of a plan with other shards.
    let folder = atomic::folder_of(&shards[0].path);
    let _ = fs::remove_dir_all(folder);
    fs::create_dir(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for Shard {
        path,
        keys,
        tensors,
    } in shards
    {
        atomic::replace(path, |out| {
            write_in_pieces(out, keys, tensors, |record, out| {
                let tensor = base
                    .tensor(&record.name)
                    .expect("the records are the base's");
                let advance =
                    |share: f64| progress.advance(share * tensor.data.bytes().len() as f64);
                quantizer.write(tensor, record.ty, out, &advance)
            })?;
            Ok(base.check_unchanged()?)
        })?;
    }
    progress.finish();
    Ok(())
}
