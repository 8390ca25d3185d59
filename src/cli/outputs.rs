//! Keeps a command's outputs from replacing its inputs, each other, or valuable files of another kind.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::atomic::{self, Standard};
use crate::calibrate::StoredCheckpoint;
use crate::foreign;
use crate::imatrix::Imatrix;
use crate::report::Report;

/// Enough of a file to tell its kind.
const START_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    Model,
    Imatrix,
    Checkpoint,
    Report,
    Page,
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
        let kinds = [
            (Imatrix::is_start_of_one(&start), Self::Imatrix),
            (foreign::may_be_model(&start), Self::Model),
            (StoredCheckpoint::is_start_of_one(&start), Self::Checkpoint),
            (Report::is_start_of_one(&start), Self::Report),
        ];
        kinds
            .into_iter()
            .find(|&(is_it, _)| is_it)
            .map(|(_, kind)| kind)
    }

    fn words(self) -> &'static str {
        match self {
            Self::Model => "a model",
            Self::Imatrix => "an importance matrix",
            Self::Checkpoint => "a checkpoint",
            Self::Report => "a report",
            Self::Page => "a page",
        }
    }
}

/// The files that are spoken for, each with its role in words.
#[derive(Default)]
pub struct Claims(Vec<(PathBuf, &'static str)>);

impl Claims {
    pub fn protect(
        &mut self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        role: &'static str,
    ) {
        self.0.extend(
            paths
                .into_iter()
                .map(|path| (resolved(path.as_ref()), role)),
        );
    }

    /// Refuses an output that cannot be written or must not be, and protects it from later ones.
    pub fn add_output(&mut self, path: &Path, kind: FileKind) -> Result<()> {
        self.check_replaceable(path, kind)?;
        ensure!(
            kind != FileKind::Imatrix || !is_shared_with(Standard::Error, path),
            "cannot write {}: stderr goes there too, and its messages would spoil the data",
            path.display()
        );
        atomic::check_writable(path)?;
        self.protect([path], "another output");
        Ok(())
    }

    pub fn check_replaceable(&self, path: &Path, kind: FileKind) -> Result<()> {
        let name = path.display();
        let target = resolved(path);
        if let Some((_, role)) = self
            .0
            .iter()
            .find(|(other, _)| *other == target && !atomic::is_device(path))
        {
            bail!("cannot write {name}: it is also {role}");
        }
        if let Some(found) = FileKind::of_existing(path).filter(|&found| found != kind) {
            let (found, kind) = (found.words(), kind.words());
            bail!(
                "cannot write {name}: it is {found}, which {kind} would replace; remove it or choose another name"
            );
        }
        Ok(())
    }
}

/// The same for any way to spell a path, also of a file that does not exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let path = atomic::follow_links(path);
    let in_folder = atomic::folder_of(&path)
        .canonicalize()
        .ok()
        .zip(path.file_name());
    let in_folder = in_folder.map(|(folder, name)| folder.join(name));
    path.canonicalize().ok().or(in_folder).unwrap_or(path)
}

/// Whether text on this stream would get mixed into an output at `path`.
pub fn is_shared_with(stream: Standard, path: &Path) -> bool {
    stream.is_at(path) && !atomic::is_device(path)
}
