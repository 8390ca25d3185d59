//! What `quantize` prints and writes once its files are judged.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;

use super::setup::{METHOD, Setup};
use crate::gguf::Gguf;
use crate::imatrix::weights_fingerprint;
use crate::jobs::{Kept, RefineRequest, RefineState};
use crate::pipeline::{NAME_AND_VERSION, console, file_name};
use crate::recipe::{Host, SizeTarget};
use crate::report::{EvaluatedFile, EvaluationReport, describe_placement, write_plot};
use crate::stats::remaining_share;
use crate::text::Corpus;
use crate::{atomic, foreign};

/// What a folder gets besides the quantized files.
pub const FOLDER_FILES: [&str; 4] = ["imatrix.gguf", "report.json", "card.md", "card.svg"];

pub fn write(
    setup: &Setup,
    corpus: &Corpus,
    references: Vec<EvaluatedFile>,
    request: &RefineRequest,
    state: &RefineState,
    out: &mut dyn Write,
) -> Result<()> {
    let base = &request.base.gguf;
    let base_entry = EvaluatedFile::new(base.path(), base)?;
    let mut report = EvaluationReport::new(
        NAME_AND_VERSION,
        base_entry,
        base,
        &corpus.only(&setup.tenth),
    );
    report.is_held_out = true;
    let mut lines = vec![];
    for (&index, verdict) in &state.verdicts {
        let file = request.files[index];
        let path = &file.draft.outputs[0];
        let Some([of_base, own, rounded]) = verdict.figures.clone() else {
            continue;
        };
        report.files[0].weights_only = of_base;
        report.add(EvaluatedFile::new(path, file.source())?.with(own, Some(rounded)));
        if verdict.kept == Kept::Nothing {
            console::warn(&format!(
                "{} keeps plain rounding, which did better on the held-out chunks with exact or with 8-bit activations",
                path.display()
            ));
        }
        let share = remaining_share(verdict.after, verdict.before);
        lines.push(format!(
            "{}: {share:.3} of the KL divergence of plain rounding in its types",
            file_name(path).escape_debug()
        ));
        if let SizeTarget::Fit(machine) = setup.job.targets[index] {
            let tensors = file.source().tensors().iter();
            let sizes = tensors.map(|tensor| (&*tensor.name, tensor.data.bytes().len() as u64));
            let placement = Host::new(machine, &setup.outline)?.place(sizes);
            lines.push(String::new());
            lines.extend(describe_placement(&placement, &path.to_string_lossy()));
        }
    }
    if lines.is_empty() {
        return Ok(());
    }
    for mut reference in references {
        // A stock mix often has the name of one of ours.
        if report.files.iter().any(|file| file.name == reference.name) {
            reference.name = format!("reference/{}", reference.name);
        }
        report.add(reference);
    }
    report.write_table(out)?;
    writeln!(out, "{}", lines.join("\n"))?;
    out.flush()?;

    let copy = |from: &Path, to: &Path| {
        atomic::replace(to, |out| {
            Ok(io::copy(&mut File::open(from)?, out).map(drop)?)
        })
    };
    let [imatrix, scores, card, plot] = setup.folder_files();
    if let Some(path) = scores {
        match &setup.given_report {
            Some(given) => given.write(&path)?,
            None => copy(&setup.report, &path)?,
        }
    }
    if let (Some(imatrix), Some(card), Some(plot)) = (imatrix, card, plot) {
        copy(&setup.imatrix, &imatrix)?;
        atomic::replace(&plot, |out| write_plot(&report, out))?;
        atomic::replace(&card, |out| {
            writeln!(out, "{}\n", card_mark(base))?;
            Ok(report.write_markdown(Some(METHOD), Some(&file_name(&plot)), out)?)
        })?;
    }
    Ok(())
}

/// A line that Markdown does not show, by which a later run knows its own card.
fn card_mark(base: &Gguf) -> String {
    format!("<!-- lim-imatrix: base {} -->", weights_fingerprint(base))
}

pub fn is_card_of(path: &Path, base: &Gguf) -> bool {
    let mark = card_mark(base);
    foreign::read_start(path, mark.len() as u64).is_ok_and(|start| start == mark.as_bytes())
}
