//! What `quantize` prints and writes once its files are judged.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;

use super::setup::{METHOD, Setup};
use crate::gguf::Gguf;
use crate::imatrix::weights_fingerprint;
use crate::jobs::{Kept, RefineRequest, RefineState};
use crate::model::Sequences;
use crate::pipeline::{NAME_AND_VERSION, console, file_name};
use crate::report::{EvaluatedFile, EvaluationReport};
use crate::stats::{remaining_share, scored_rows};
use crate::text::Corpus;
use crate::{atomic, foreign};

/// What a folder gets besides the quantized files.
pub const FOLDER_FILES: [&str; 3] = ["imatrix.gguf", "report.json", "card.md"];

pub fn write(
    setup: &Setup,
    corpus: &Corpus,
    request: &RefineRequest,
    state: &RefineState,
    out: &mut dyn Write,
) -> Result<()> {
    let base = &request.base.gguf;
    let row = |path: &Path, gguf: &Gguf, figures, rounded| EvaluatedFile {
        path: path.to_owned(),
        name: file_name(path),
        is_made_from_base: true,
        bytes: gguf.file_bytes(),
        bits_per_weight: gguf.bits_per_weight(),
        weights_only: figures,
        with_8_bit_activations: rounded,
    };
    let (mut files, mut shares) = (vec![], vec![]);
    for (&index, verdict) in &state.verdicts {
        let file = request.files[index];
        let path = &file.draft.outputs[0];
        let Some([of_base, own, rounded]) = verdict.figures else {
            continue;
        };
        if files.is_empty() {
            files.push(row(base.path(), base, of_base, None));
        }
        files.push(row(path, file.source(), own, Some(rounded)));
        if verdict.kept == Kept::Nothing {
            console::warn(&format!(
                "{} keeps plain rounding, which did better on the held-out chunks with exact or with 8-bit activations",
                path.display()
            ));
        }
        let share = remaining_share(verdict.after, verdict.before);
        shares.push(format!(
            "{}: {share:.3} of the KL divergence of plain rounding in its types",
            file_name(path).escape_debug()
        ));
    }
    if files.is_empty() {
        return Ok(());
    }
    let judged = &request.split.check;
    let report = EvaluationReport {
        generator: NAME_AND_VERSION.into(),
        texts: corpus.names_in(setup.tenth.iter().copied()),
        chunk_size: corpus.chunk_size,
        chunks: judged.len(),
        scored_tokens: scored_rows(&Sequences::new(judged)).len(),
        base_fingerprint: setup.outline.model.fingerprint.clone(),
        files,
    };
    report.write_table(out)?;
    writeln!(out, "{}", shares.join("\n"))?;
    out.flush()?;

    let copy = |from: &Path, to: &Path| {
        atomic::replace(to, |out| {
            Ok(io::copy(&mut File::open(from)?, out).map(drop)?)
        })
    };
    let [imatrix, scores, card] = setup.folder_files();
    if let Some(path) = scores {
        match &setup.given_report {
            Some(given) => given.write(&path)?,
            None => copy(&setup.report, &path)?,
        }
    }
    if let Some((imatrix, card)) = imatrix.zip(card) {
        copy(&setup.imatrix, &imatrix)?;
        atomic::replace(&card, |out| {
            writeln!(
                out,
                "{}\n\nQuantized by {NAME_AND_VERSION}. {METHOD} The chunks below took no part in calibrating or rounding.\n",
                card_mark(base)
            )?;
            Ok(report.write_markdown(out)?)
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
