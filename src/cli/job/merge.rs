//! `--in-file` without a text: merges, converts, and fits to a model.

use anyhow::{Result, bail};

use super::files::{claim_outputs, write_imatrix};
use crate::cli::console::{self, Console};
use crate::cli::flags::{JobFlags, OutputFlags};
use crate::cli::in_files::{InFiles, TargetModel};
use crate::cli::inputs;
use crate::cli::outputs::FileKind;
use crate::cli::usage::Usage;
use crate::gguf::{Gguf, layer_of};
use crate::imatrix::{Imatrix, abridged};
use crate::quant::is_quantizable;

pub fn run(flags: &JobFlags, console: Console) -> Result<()> {
    let JobFlags { output, scores, .. } = flags;
    if scores.needs_similarity() || scores.weight_scores || scores.sensitivity {
        return Err(Usage(
            "scores and reports need a model and a text; merge-reports joins reports".into(),
        )
        .into());
    }
    let mut warnings = vec![];
    let gguf = open_model(flags).unwrap_or_else(|error| {
        // llama.cpp demands -m for a merge and never opens it, so scripts pass any name.
        warnings.push(format!(
            "the imatrix is not checked against the model: {error:#}"
        ));
        None
    });
    let _locks = claim_outputs(
        flags,
        &[],
        gguf.iter()
            .flat_map(Gguf::paths)
            .chain(flags.model.path.as_deref()),
    )?;
    let model = gguf
        .as_ref()
        .zip(flags.model.path.as_deref())
        .map(|(gguf, path)| TargetModel::new(gguf, path, true));
    let files = InFiles::read(
        &output.in_files,
        output.path(),
        flags.text.chunk_size_of_dat(),
        model.as_ref(),
    )?;
    let imatrix = &files.merged;
    if files.output.is_none() {
        warnings.extend(check_output(output, imatrix)?);
    }
    warnings.extend(gguf.iter().filter_map(|gguf| uncovered(gguf, imatrix)));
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
    } else if flags.run.dry_run {
        console.say(&format!(
            "would write {entries} entries from {chunks} chunks to {path}"
        ));
    } else {
        write_imatrix(imatrix, output)?;
        console.say(&format!(
            "wrote {entries} entries from {chunks} chunks to {path}"
        ));
    }
    Ok(())
}

fn open_model(flags: &JobFlags) -> Result<Option<Gguf>> {
    if flags.model.hf_repo.is_some() {
        bail!("a merge downloads nothing; name the file with -m alone");
    }
    let Some(path) = &flags.model.path else {
        return Ok(None);
    };
    let mut gguf = Gguf::open(path)?;
    // A checkpoint among the files knows its model as the run saw it.
    if let Some(draft) = &flags.model.model_draft {
        gguf.add_prediction_layers(Gguf::open(draft)?)?;
    }
    inputs::override_keys(&mut gguf, &flags.model.override_kv);
    if gguf.tensors().is_empty() || FileKind::of_existing(path) != Some(FileKind::Model) {
        bail!("{} holds no weights", path.display());
    }
    Ok(Some(gguf))
}

/// A command without `-o` may only have been meant to look at its input, so it gets a warning if it replaces
/// chunks that it does not hold.
fn check_output(output: &OutputFlags, new: &Imatrix) -> Result<Option<String>> {
    let path = output.path();
    let is_imatrix = FileKind::of_existing(path) == Some(FileKind::Imatrix);
    let old = is_imatrix
        .then(|| Imatrix::read_description(path).ok())
        .flatten();
    // Files of other programs name no model, but an earlier merge of them loses nothing in this one.
    if old.is_some_and(|old| old.model == new.model && new.provenance.contains(&old.provenance)) {
        return Ok(None);
    }
    output.replace.check_imatrix(path, &new.model)?;
    Ok((is_imatrix && !output.is_named()).then(|| {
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
