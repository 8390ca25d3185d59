//! Keeps a command's outputs from replacing its inputs, each other, or valuable files of another
//! kind.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::atomic::{self, Standard};
use crate::engine::StoredCheckpoint;
use crate::foreign;
use crate::imatrix::Imatrix;
use crate::report::Report;

/// This much of a file is enough to tell its kind.
const START_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    Model,
    Imatrix,
    Checkpoint,
    Report,
    Page,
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
            Self::Recipe => "a recipe",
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
        for path in paths {
            self.0.push((resolved(path.as_ref()), role));
        }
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
        for (other, role) in &self.0 {
            if *other == target && !atomic::is_device(path) {
                bail!("cannot write {name}: it is also {role}");
            }
        }
        if let Some(found) = FileKind::of_existing(path)
            && found != kind
        {
            let found = found.words();
            let kind = kind.words();
            bail!(
                "cannot write {name}: it is {found}, which {kind} would replace; remove it or choose another name"
            );
        }
        Ok(())
    }
}

/// Gives the same result for any way to spell a path, also of a file that does not exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let path = atomic::follow_links(path);
    if let Ok(existing) = path.canonicalize() {
        return existing;
    }
    if let Ok(folder) = atomic::folder_of(&path).canonicalize()
        && let Some(name) = path.file_name()
    {
        return folder.join(name);
    }
    path
}

/// Tells whether text on this stream would get mixed into an output at `path`.
pub fn is_shared_with(stream: Standard, path: &Path) -> bool {
    stream.is_at(path) && !atomic::is_device(path)
}
