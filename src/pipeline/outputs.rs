//! The one rule for what an output may replace.
//!
//! An input is never replaced, which [`atomic::OutputGuard`] sees to. An empty file is, and so is an earlier result of
//! the same kind for the same model. Anything else needs `--force`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};

use crate::atomic::{self, Standard};
use crate::engine::StoredCheckpoint;
use crate::foreign;
use crate::imatrix::{Imatrix, ModelId};
use crate::report::is_page_of;
use crate::stats::{ModelSummary, Report};
use crate::system;

/// Bytes at the start of a file that tell its kind.
const START_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Replace {
    /// Whether any file that is no input may be replaced.
    pub force: bool,
}

impl Replace {
    /// Refuses to put a file of this `kind` in the place of one that is no earlier result.
    pub fn check(
        self,
        path: &Path,
        kind: FileKind,
        is_earlier_result: impl FnOnce() -> bool,
    ) -> Result<()> {
        let holds_data =
            !atomic::is_stream(path) && path.metadata().is_ok_and(|status| status.len() > 0);
        if self.force || !holds_data || is_earlier_result() {
            return Ok(());
        }
        let what = match FileKind::of_existing(path) {
            Some(FileKind::Model) if kind == FileKind::Model => {
                "a model, but not this one in these types".to_owned()
            }
            Some(found) if found == kind => {
                format!("{}, but may be of another model", kind.words())
            }
            Some(found) => format!("{}, which {} would replace", found.words(), kind.words()),
            None => format!("not {} that was made for this model", kind.words()),
        };
        bail!(
            "cannot write {}: it is {what}; choose another name, or give --force to replace it",
            path.display()
        )
    }

    pub fn check_imatrix(self, path: &Path, model: &ModelId) -> Result<()> {
        let is_earlier =
            || Imatrix::read_description(path).is_ok_and(|old| old.model.is_same_model(model));
        self.check(path, FileKind::Imatrix, is_earlier)
    }

    /// Checks the files of `--report` and `--html`.
    pub fn check_scores(
        self,
        report: Option<&Path>,
        page: Option<&Path>,
        model: &ModelSummary,
    ) -> Result<()> {
        if let Some(path) = report {
            let is_earlier =
                || Report::read(path).is_ok_and(|old| old.model.fingerprint == model.fingerprint);
            self.check(path, FileKind::Report, is_earlier)?;
        }
        match page {
            Some(path) => self.check(path, FileKind::Page, || is_page_of(path, model)),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    Model,
    Imatrix,
    Checkpoint,
    Report,
    Page,
    Plot,
    Recipe,
}

impl FileKind {
    /// Recognises the kinds of file that take long to make or to fetch.
    pub fn of_existing(path: &Path) -> Option<Self> {
        if atomic::is_stream(path) {
            return None;
        }
        let mut start = vec![];
        File::open(path)
            .ok()?
            .take(START_BYTES)
            .read_to_end(&mut start)
            .ok()?;
        if Imatrix::is_start_of_one(&start) {
            Some(Self::Imatrix)
        } else if foreign::may_be_model(&start) {
            Some(Self::Model)
        } else if StoredCheckpoint::is_start_of_one(&start) {
            Some(Self::Checkpoint)
        } else if Report::is_start_of_one(&start) {
            Some(Self::Report)
        } else {
            None
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Model => "a model",
            Self::Imatrix => "an importance matrix",
            Self::Checkpoint => "a checkpoint",
            Self::Report => "a report",
            Self::Page => "a page",
            Self::Plot => "a plot",
            Self::Recipe => "a recipe",
        }
    }
}

/// Tells whether text on this stream would get mixed into an output at `path`.
pub fn is_shared_with(stream: Standard, path: &Path) -> bool {
    stream.is_at(path) && !system::is_device(path)
}
