//! Reads the `--in-file`s, fits them to the model if there is one, and adds them up.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::outputs::resolved;
use crate::calibrate;
use crate::gguf::Gguf;
use crate::imatrix::{Imatrix, Kinship, ModelId, Provenance, Unchecked, abridged};

/// The model that `-m` names.
pub struct TargetModel<'a> {
    gguf: &'a Gguf,
    path: &'a Path,
    pub id: ModelId,
    /// Whether an old imatrix with another fingerprint is taken to be of another layout of this model.
    is_trusted: bool,
}

impl<'a> TargetModel<'a> {
    pub fn new(gguf: &'a Gguf, path: &'a Path, is_trusted: bool) -> Self {
        Self {
            gguf,
            path,
            id: calibrate::model_id(gguf),
            is_trusted,
        }
    }
}

#[derive(Default)]
pub struct InFiles {
    pub merged: Imatrix,
    /// Set if the output is one of the files.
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
        // The output is read first, because a command that is run again must not add anything to it twice.
        let output_index = paths
            .iter()
            .position(|path| resolved(path) == resolved(output));
        let mut own = output_index
            .map(|index| files.read_one(&paths[index], chunk_size_of_dat))
            .transpose()?;
        files.output = own.as_ref().map(|own| OwnOutput {
            provenance: own.provenance.clone(),
            fingerprint: own.fingerprint(),
        });

        for (index, path) in paths.iter().enumerate() {
            let mut imatrix = match own.take_if(|_| Some(index) == output_index) {
                Some(own) => own,
                None => {
                    let other = files.read_one(path, chunk_size_of_dat)?;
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
                }
            };
            if let Some(model) = model {
                files.fit(&mut imatrix, path, model).with_context(|| {
                    format!(
                        "--in-file {} does not fit {}",
                        path.display(),
                        model.path.display()
                    )
                })?;
            }
            if files.merged.entries.is_empty() {
                files.merged = imatrix;
                continue;
            }
            files.merged.merge(&imatrix).with_context(|| match index {
                1 => format!(
                    "cannot merge {} with {}",
                    path.display(),
                    paths[0].display()
                ),
                _ => format!(
                    "cannot merge {} with the {index} files before it",
                    path.display()
                ),
            })?;
        }
        Ok(files)
    }

    pub fn output_holds(&self, provenance: &Provenance) -> bool {
        self.output
            .as_ref()
            .is_some_and(|output| output.provenance.contains(provenance))
    }

    fn read_one(&mut self, path: &Path, chunk_size_of_dat: u32) -> Result<Imatrix> {
        let Unchecked {
            mut imatrix,
            unread,
        } = Imatrix::read_unchecked(path, chunk_size_of_dat)?;
        imatrix
            .check_entries()
            .with_context(|| format!("cannot read {}", path.display()))?;
        if !unread.is_empty() {
            let names: Vec<_> = unread.iter().map(String::as_str).collect();
            self.warnings.push(format!(
                "{} also holds {}; these are dropped, since the quantizers read only .in_sum2 and .counts",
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
        const DIFFERENT_MODELS: &str = "they come from different models";
        let (name, model_name) = (path.display(), model.path.display());
        let kinship = imatrix.model.kinship(&model.id);
        match kinship {
            Kinship::Different => bail!("{DIFFERENT_MODELS} (their fingerprints differ)"),
            Kinship::Doubtful if !model.is_trusted => bail!(
                "{DIFFERENT_MODELS}, or from two layouts of one (their fingerprints differ); if it is one model, \
                 first convert the file with -m and no text"
            ),
            Kinship::Doubtful => self.warnings.push(format!(
                "{name} was made from another layout of {model_name} or from another model of its shape, and is too \
                 old to tell which; it is taken to be of this model"
            )),
            Kinship::SameLayout | Kinship::OtherLayout | Kinship::Unknown => {}
        }
        let changes = imatrix.fit_to(model.gguf).context(DIFFERENT_MODELS)?;
        self.notes.extend(
            changes
                .iter()
                .map(|change| format!("to fit {name} to {model_name}, {change}")),
        );
        if kinship != Kinship::Unknown {
            imatrix.model = model.id.clone();
        }
        Ok(())
    }
}
