//! `--in-file` without a text: merges, converts, and fits to a model.

use std::path::Path;

use anyhow::{Result, bail};

use super::in_files::{InFiles, TargetModel};
use super::{Calibration, Output};
use crate::atomic::OutputGuard;
use crate::gguf::{Gguf, layer_of};
use crate::imatrix::{Imatrix, abridged};
use crate::jobs::Overrides;
use crate::pipeline::ModelSource;
use crate::pipeline::console::{self, Console};
use crate::pipeline::outputs::{FileKind, Replace};
use crate::quant::is_quantizable;

/// What a merge is given in place of the settings of a run.
pub struct Merging<'a> {
    /// The model that the files are checked against and fitted to.
    pub model: Option<ModelSource<'a>>,
    pub overrides: Overrides,
    /// The chunk size that another program's `.dat` file is taken to have.
    pub chunk_size_of_dat: u32,
    pub console: Console,
    pub replace: Replace,
    pub is_dry_run: bool,
}

pub fn merge(settings: &Merging, job: &Calibration) -> Result<()> {
    let output = &job.output;
    let console = settings.console;
    let mut warnings = vec![];
    let mut guard = OutputGuard::default();
    let opened = open_model(settings, job, &mut guard).unwrap_or_else(|error| {
        // llama.cpp demands -m for a merge and never opens it, so scripts pass any name.
        warnings.push(format!(
            "the imatrix is not checked against the model: {error:#}"
        ));
        None
    });
    job.guard_outputs(&mut guard, settings.is_dry_run)?;
    let model = opened
        .as_ref()
        .map(|(gguf, path)| TargetModel::new(gguf, path, true));
    let files = InFiles::read(
        job.in_files,
        output.path(),
        settings.chunk_size_of_dat,
        model.as_ref(),
    )?;
    let imatrix = &files.merged;
    if files.output.is_none() {
        warnings.extend(check_output(output, settings.replace, imatrix)?);
    }
    warnings.extend(
        opened
            .iter()
            .filter_map(|(gguf, _)| uncovered(gguf, imatrix)),
    );
    let path = output.path().display();
    warnings.extend(
        imatrix
            .provenance
            .flaws()
            .iter()
            .map(|flaw| format!("{path} {flaw}")),
    );
    files.notes.iter().for_each(|note| console::note(note));
    files
        .warnings
        .iter()
        .chain(&warnings)
        .for_each(|warning| console::warn(warning));

    let entries = imatrix.entries.len();
    let chunks = imatrix.chunk_count;
    if files.left_out > 0 && files.added == 0 {
        console.say(&format!("left {path} as it is"));
    } else if settings.is_dry_run {
        console.say(&format!(
            "would write {entries} entries from {chunks} chunks to {path}"
        ));
    } else {
        output.write(imatrix)?;
        console.say(&format!(
            "wrote {entries} entries from {chunks} chunks to {path}"
        ));
    }
    Ok(())
}

/// Also protects the named file from the outputs, even if it is no model.
fn open_model<'a>(
    settings: &Merging<'a>,
    job: &Calibration,
    guard: &mut OutputGuard,
) -> Result<Option<(Gguf, &'a Path)>> {
    let path = match settings.model {
        None => return Ok(None),
        Some(ModelSource::File(path)) => path,
        Some(ModelSource::Hub { file, .. }) => {
            guard.protect(file, "the model");
            bail!("a merge downloads nothing; name the file with -m alone")
        }
    };
    guard.protect([path], "the model");
    let mut gguf = Gguf::open(path)?;
    // A checkpoint among the files knows its model as the run saw it.
    job.add_further_files(&mut gguf)?;
    guard.protect(gguf.paths(), "the model");
    settings.overrides.apply(&mut gguf);
    if gguf.tensors().is_empty() || FileKind::of_existing(path) != Some(FileKind::Model) {
        bail!("{} holds no weights", path.display());
    }
    Ok(Some((gguf, path)))
}

/// A command without `-o` may only have been meant to look at its input, so it gets a warning if it replaces
/// chunks that it does not hold.
fn check_output(output: &Output, replace: Replace, new: &Imatrix) -> Result<Option<String>> {
    let path = output.path();
    let is_imatrix = FileKind::of_existing(path) == Some(FileKind::Imatrix);
    let old = is_imatrix
        .then(|| Imatrix::read_description(path).ok())
        .flatten();
    // Files of other programs name no model, but an earlier merge of them loses nothing in this one.
    if old.is_some_and(|old| old.model == new.model && new.provenance.contains(&old.provenance)) {
        return Ok(None);
    }
    replace.check_imatrix(path, &new.model)?;
    Ok((is_imatrix && output.named.is_none()).then(|| {
        format!(
            "there is no -o, so the imatrix in {} is replaced",
            path.display()
        )
    }))
}

fn uncovered(model: &Gguf, imatrix: &Imatrix) -> Option<String> {
    let weights = model.tensors().iter().filter(|tensor| {
        is_quantizable(&tensor.name, &tensor.shape) && layer_of(&tensor.name).is_some()
    });
    let names: Vec<_> = weights
        .map(|tensor| tensor.name.as_str())
        .filter(|&name| !imatrix.entries.contains_key(name))
        .collect();
    (!names.is_empty()).then(|| {
        format!(
            "there is no entry for {}; llama-quantize refuses the lowest types for such weights",
            abridged(&names)
        )
    })
}
