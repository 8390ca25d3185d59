//! The plan of `quantize` in words, with its memory, disk and time.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::HumanDuration;

use super::setup::Setup;
use crate::engine::{Plan, allowed_cpus};
use crate::imatrix::printable;
use crate::jobs::{ChunkSplit, Judge, ProbeSet, RefineRequest, Shard};
use crate::kernels::{Compute, Workspace};
use crate::model::Model;
use crate::pipeline::overview::{describe_datasets, describe_work};
use crate::pipeline::{Pipeline, file_name};
use crate::rounding::HessianSum;
use crate::stats::Squares;
use crate::text::Corpus;
use crate::units::format_bytes;

/// Forward passes over the text that take as long as the steps for all sizes, and as those for each size.
const SHARED_PASSES: f64 = 2.5;
const PASSES_PER_SIZE: f64 = 3.0;
/// Multiply-adds that take as long as finding the scales and the code of one weight.
const WORK_PER_WEIGHT: f64 = 8000.0;
/// Bytes of code and heap that stay resident after calibrating.
const LEFT_BY_EARLIER_STEPS: usize = 8 << 20;
/// What the keys of an open file take, most of which are the vocabulary's short strings.
const MEMORY_PER_HEADER_BYTE: usize = 4;

/// Refuses a job that does not fit the memory or the disk. Gives the plan of the rounding, which is the largest.
pub fn announce(
    pipeline: &mut Pipeline,
    setup: &Setup,
    base: &Model,
    corpus: &Corpus,
    out: &mut dyn Write,
) -> Result<Plan> {
    let split = ChunkSplit::new(corpus, &BTreeSet::new(), Some(&setup.tenth))?;
    let request = RefineRequest {
        base,
        overrides: &pipeline.settings.overrides,
        files: vec![],
        split: &split,
        threads: pipeline.threads(),
        follows: true,
    };
    let sizes = setup.files.len();
    let imatrix_bytes: usize = base
        .slots
        .iter()
        .map(|slot| slot.tensors.len() * Squares::bytes(slot))
        .sum();
    let mut needs = request.needs(sizes);
    needs.fixed_bytes += imatrix_bytes;
    // All later plans start from this figure too, so that none refuses a limit that was accepted here.
    let mut memory = pipeline.memory();
    let header_bytes = setup.outline.model.header_bytes as usize;
    memory.resident += LEFT_BY_EARLIER_STEPS + sizes * MEMORY_PER_HEADER_BYTE * header_bytes;
    pipeline.memory = Some(memory);
    let [rounding, judging] = pipeline.plan([needs, Judge::needs(&request, memory)])?;

    let mut lines = describe_work(base, &file_name(base.gguf.path()), &corpus.chunks);
    *lines.last_mut().expect("the last line is on chunks") +=
        &format!(", of which {} only judge", setup.tenth.len());
    lines.extend(describe_datasets(corpus));
    for file in &setup.files {
        let bound = if file.placement.is_some() {
            "about"
        } else {
            "at most"
        };
        let name = file.path.display().to_string();
        lines.push(format!(
            "output: {}, {bound} {} ({} bytes)",
            printable(name),
            format_bytes(file.bytes),
            file.bytes
        ));
    }
    lines.extend(pipeline.describe_resources(&[&rounding, &judging]));

    // Each output has a plain twin until the end, and the old checkpoint stays until the new one is whole.
    let output_bytes: u64 = setup.files.iter().map(|file| file.bytes).sum();
    let stream_bytes =
        split.sequences.rows() * base.stream_widths().sum::<usize>() * size_of::<f32>();
    let disk = 2 * output_bytes
        + (2 * (1 + sizes) * stream_bytes + rounding.spilled_bytes + imatrix_bytes) as u64;
    lines.push(format!(
        "disk: {} for the outputs, and up to {} in all",
        format_bytes(output_bytes),
        format_bytes(disk)
    ));
    // What an earlier run has written counts towards that, and a full disk loses nothing.
    let free = free_bytes(&setup.work_folder).filter(|_| !setup.work_folder.exists());
    if let Some(free) = free.filter(|&free| free < disk) {
        let [free, disk] = [free, disk].map(format_bytes);
        let cause = format!(
            "the disk of {} has {free} free, and the job needs {disk}",
            setup.job.output.display()
        );
        ensure!(pipeline.settings.is_dry_run, cause);
        pipeline.warnings.push(format!("a run would fail: {cause}"));
    }

    let mut tokens =
        split.sequences.rows() as f64 * (SHARED_PASSES + PASSES_PER_SIZE * sizes as f64);
    if setup.given_report.is_none() {
        let probes = ProbeSet::new(
            base,
            &Shard::new(corpus.without(&setup.tenth), 1, 1)?,
            setup.job.probe_effort,
        )?;
        tokens += probes.work_of(&probes.own);
    }
    let weights: u64 = setup
        .outline
        .tensors
        .iter()
        .map(|tensor| tensor.weights())
        .sum();
    let work = tokens * base.work() + WORK_PER_WEIGHT * (weights * sizes as u64) as f64;
    let cores = rounding.threads.min(allowed_cpus()) as f64;
    let time = Duration::try_from_secs_f64(work / (cores * speed_of_one_core(pipeline)?))
        .unwrap_or(Duration::MAX);
    lines.push(format!(
        "time: roughly {}, without waiting for the disk",
        HumanDuration(time)
    ));
    if pipeline.settings.is_dry_run {
        lines.extend(
            setup
                .files
                .iter()
                .flat_map(|file| &file.placement)
                .flatten()
                .cloned(),
        );
    }
    pipeline.announce(&rounding, lines, out)?;
    Ok(rounding)
}

/// Multiply-adds per second in summing a small Hessian, which is about the rate of a whole job.
fn speed_of_one_core(pipeline: &Pipeline) -> Result<f64> {
    const WIDTH: usize = 1024;
    const ROWS: usize = 512;
    let compute = Compute {
        kernel: pipeline.kernel,
        arithmetic: pipeline.arithmetic,
        workspace: &Workspace::default(),
        stop: &AtomicBool::new(false),
    };
    let quickest = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()?
        .install(|| {
            let mut hessian = HessianSum::new(compute.workspace, WIDTH, 0);
            let time_once = |_| {
                let start = Instant::now();
                hessian.add(compute, ROWS, &|_, row| row.fill(1.0));
                start.elapsed().as_secs_f64()
            };
            (0..3).map(time_once).fold(f64::MAX, f64::min)
        });
    Ok((ROWS * WIDTH * WIDTH / 2) as f64 / quickest)
}

/// The room on the disk where `path` will be made.
fn free_bytes(path: &Path) -> Option<u64> {
    let path = std::path::absolute(path).ok()?;
    let disk = path
        .ancestors()
        .find_map(|folder| fs4::statvfs(folder).ok())?;
    // Some file systems over a network give no sizes at all.
    (disk.total_space() > 0).then(|| disk.available_space())
}
