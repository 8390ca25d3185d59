//! Where the imatrix and its copies go, and the checks on all files that the main job writes.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Calibration;
use crate::atomic::{self, OutputGuard, Standard};
use crate::engine::StoredCheckpoint;
use crate::imatrix::{Format, Imatrix};
use crate::pipeline::console;
use crate::pipeline::outputs::is_shared_with;

pub const USUAL_OUTPUT_FREQUENCY: usize = 10;

pub struct Output<'a> {
    /// The imatrix's name, if the user chose one.
    pub named: Option<&'a Path>,
    /// Its format, if the user chose one.
    pub format: Option<Format>,
    /// Chunks between rewrites of the imatrix, or 0 for none.
    pub frequency: usize,
    /// Chunks between copies that are kept, or 0 for none.
    pub copy_frequency: usize,
}

impl Output<'_> {
    pub fn path(&self) -> &Path {
        self.named.unwrap_or(Path::new("imatrix.dat"))
    }

    pub fn format(&self) -> Format {
        self.format.unwrap_or_else(|| Format::for_path(self.path()))
    }

    /// The name of the copy that is due after so many chunks, if one is.
    pub(super) fn copy_due_after(&self, chunks: usize) -> Option<PathBuf> {
        let is_due = self.copy_frequency > 0 && chunks.is_multiple_of(self.copy_frequency);
        (is_due && !atomic::is_stream(self.path())).then(|| self.copy_path(chunks))
    }

    pub(super) fn copy_path(&self, chunks: usize) -> PathBuf {
        self.path().with_added_extension(format!("at_{chunks}"))
    }

    /// Writes the finished imatrix, and prints what there is to say about the file.
    pub(super) fn write(&self, imatrix: &Imatrix) -> Result<()> {
        let path = self.path();
        for warning in imatrix.write(path, self.format())? {
            console::warn(&warning);
        }
        let asks_for_dat = self.format.is_some()
            || (self.named.is_some() && path.extension().is_some_and(|end| end == "dat"));
        if self.format() == Format::Dat && !asks_for_dat {
            console::note(&format!(
                "{} is in the .dat format, where llama.cpp would write GGUF; for that, end the name in .gguf or give \
             --output-format gguf",
                path.display()
            ));
        }
        Ok(())
    }
}

impl Calibration<'_> {
    /// Refuses outputs that cannot be written, or that would replace an input or each other. Unless this is a dry
    /// run, other runs are kept from them.
    pub(super) fn guard_outputs(&self, guard: &mut OutputGuard, is_dry_run: bool) -> Result<()> {
        let imatrix = self.output.path();
        guard.add_output(imatrix)?;
        ensure!(
            !is_shared_with(Standard::Error, imatrix),
            "cannot write {}: stderr goes there too, and its messages would spoil the data",
            imatrix.display()
        );
        // Only the imatrix may replace a file that it adds to.
        guard.protect(self.in_files, "an --in-file");
        for path in self.scores.files() {
            guard.add_output(path)?;
        }
        guard.check_free(&StoredCheckpoint::path_beside(imatrix, 1))?;
        if !is_dry_run {
            for path in self.scores.files().chain([imatrix]) {
                guard.lock(path)?;
            }
        }
        Ok(())
    }

    pub(super) fn writes_a_file_to_stdout(&self) -> bool {
        let mut files = self.scores.files().chain([self.output.path()]);
        files.any(|path| is_shared_with(Standard::Output, path))
    }
}
