//! Reads the `--in-file`s, fits them to the model if there is one, and adds them up.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::atomic::resolved;
use crate::gguf::Gguf;
use crate::imatrix::{Imatrix, ModelId, Provenance, Unchecked, abridged, model_id};
use crate::jobs;
use crate::pipeline::outputs::FileKind;

/// The model that `-m` names.
pub struct TargetModel<'a> {
    gguf: &'a Gguf,
    path: &'a Path,
    pub id: ModelId,
    /// Whether an old imatrix with another fingerprint is taken to be of another layout of this
    /// model.
    is_trusted: bool,
}

impl<'a> TargetModel<'a> {
    pub fn new(gguf: &'a Gguf, path: &'a Path, is_trusted: bool) -> Self {
        Self {
            gguf,
            path,
            id: model_id(gguf),
            is_trusted,
        }
    }
}

#[derive(Default)]
pub struct InFiles {
    pub merged: Imatrix,
    /// The output, if it is one of the files.
    pub output: Option<OwnOutput>,
    /// How many of the other files were added.
    pub added: usize,
    /// How many were left out, because the output holds them already.
    pub left_out: usize,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

/// An output that is added to, as it was read.
pub struct OwnOutput {
    pub provenance: Provenance,
    pub fingerprint: String,
}

impl InFiles {
    pub fn read(
        paths: &[PathBuf],
        output: &Path,
        chunk_size_of_dat: u32,
        model: Option<&TargetModel>,
    ) -> Result<Self> {
        let mut files = Self::default();
        // The output is read first, because a command that is run again must not add anything to it
        // twice.
        let output_index = paths
            .iter()
            .position(|path| resolved(path) == resolved(output));
        let mut own = None;
        if let Some(index) = output_index {
            let imatrix = files.read_one(&paths[index], chunk_size_of_dat, model)?;
            files.output = Some(OwnOutput {
                provenance: imatrix.provenance.clone(),
                fingerprint: imatrix.fingerprint(),
            });
            own = Some(imatrix);
        }

        for (index, path) in paths.iter().enumerate() {
            let mut imatrix = if Some(index) == output_index
                && let Some(own) = own.take()
            {
                own
            } else {
                let other = files.read_one(path, chunk_size_of_dat, model)?;
                if files.output_holds(&other.provenance) {
                    files.left_out += 1;
                    files.warnings.push(format!(
                        "{} already holds {}, so that is not added twice",
                        output.display(),
                        path.display()
                    ));
                    continue;
                }
                files.added += 1;
                other
            };
            if let Some(model) = model {
                files.fit(&mut imatrix, path, model)?;
            }
            files.add(imatrix, path, &paths[..index])?;
        }
        Ok(files)
    }

    pub fn output_holds(&self, provenance: &Provenance) -> bool {
        self.output
            .as_ref()
            .is_some_and(|output| output.provenance.contains(provenance))
    }

    /// Adds the file at `path` to the sum of the `earlier` ones.
    fn add(&mut self, imatrix: Imatrix, path: &Path, earlier: &[PathBuf]) -> Result<()> {
        if self.merged.entries.is_empty() {
            self.merged = imatrix;
            return Ok(());
        }
        let name = path.display();
        self.merged.merge(&imatrix).with_context(|| match earlier {
            [only] => format!("cannot merge {name} with {}", only.display()),
            _ => format!(
                "cannot merge {name} with the {} files before it",
                earlier.len()
            ),
        })
    }

    fn read_one(
        &mut self,
        path: &Path,
        chunk_size_of_dat: u32,
        model: Option<&TargetModel>,
    ) -> Result<Imatrix> {
        let found = if FileKind::of_existing(path) == Some(FileKind::Checkpoint) {
            let imatrix = model
                .context("it is a checkpoint, whose sums need its model: name that with -m")
                .and_then(|model| jobs::imatrix_from_checkpoint(path, model.gguf))
                .with_context(|| format!("cannot read {}", path.display()))?;
            Unchecked {
                imatrix,
                unread: vec![],
            }
        } else {
            Imatrix::read_unchecked(path, chunk_size_of_dat)?
        };
        let Unchecked {
            mut imatrix,
            unread,
        } = found;
        imatrix
            .check_entries()
            .with_context(|| format!("cannot read {}", path.display()))?;
        if !unread.is_empty() {
            let names: Vec<_> = unread.iter().map(String::as_str).collect();
            self.warnings.push(format!(
                "{} also holds {}; these are dropped, since they are no part of an imatrix that this version knows",
                path.display(),
                abridged(&names)
            ));
        }
        if imatrix.provenance.is_empty() {
            imatrix.provenance.files.push(imatrix.fingerprint());
        }
        Ok(imatrix)
    }

    fn fit(&mut self, imatrix: &mut Imatrix, path: &Path, model: &TargetModel) -> Result<()> {
        let name = path.display();
        let model_name = model.path.display();
        let fitting = imatrix
            .adapt_to(model.gguf, &model.id, model.is_trusted)
            .with_context(|| format!("--in-file {name} does not fit {model_name}"))?;
        if fitting.is_taken_on_trust {
            self.warnings.push(format!(
                "{name} was made from another layout of {model_name} or from another model of its shape, and is too \
                 old to tell which; it is taken to be of this model"
            ));
        }
        for change in fitting.changes {
            self.notes
                .push(format!("to fit {name} to {model_name}, {change}"));
        }
        Ok(())
    }
}
