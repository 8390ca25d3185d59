//! Finds the files of a data set.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use walkdir::{DirEntry, WalkDir};

use super::records::{Records, has_records};
use crate::text::source::TextSource;

/// Hugging Face puts these beside the records, to describe them.
const DESCRIPTIONS: [&str; 3] = ["README.md", "dataset_info.json", "dataset_infos.json"];

pub struct Dataset {
    pub path: PathBuf,
    /// Outputs store this, so it has no folders.
    pub name: String,
    files: Vec<PathBuf>,
    /// These lie beside files of records, and are neither such files nor `.txt`.
    left_out: Vec<PathBuf>,
}

impl Dataset {
    pub fn open(path: &Path) -> Result<Self> {
        let source = TextSource::File(path.to_owned());
        let mut dataset = Self {
            path: path.to_owned(),
            name: source.name(),
            files: vec![path.to_owned()],
            left_out: vec![],
        };
        if source.is_stdin() || !path.metadata()?.is_dir() {
            return Ok(dataset);
        }
        // A path such as `.` has no name of its own.
        dataset.name = TextSource::File(path.canonicalize()?).name();
        dataset.files = files_in(path)?;
        let is_data = |file: &PathBuf| has_records(file) && !is_description(file);
        if dataset.files.iter().any(is_data) {
            let is_text = |file: &Path| file.extension().is_some_and(|end| end == "txt");
            dataset.files.retain(|file| !is_description(file));
            let others = dataset
                .files
                .extract_if(.., |file| !is_data(file) && !is_text(file));
            dataset.left_out = others.collect();
        }
        ensure!(
            !dataset.files.is_empty(),
            "the folder holds no file with any content"
        );
        Ok(dataset)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(PathBuf::as_path)
    }

    /// Reading one record takes no more than `memory` bytes.
    pub fn records(&self, memory: usize) -> Records<'_> {
        Records::new(&self.files, memory)
    }

    pub fn warning(&self) -> Option<String> {
        let first = self.left_out.first()?;
        Some(format!(
            "{} files beside the records of {} are not read, such as {}",
            self.left_out.len(),
            self.path.display(),
            first.display()
        ))
    }
}

/// Lists the files that are neither hidden nor empty, at any depth and in the order of their names.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_visible = |entry: &DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    // Hugging Face's cache holds links to the files.
    let walk = WalkDir::new(folder).follow_links(true).sort_by_file_name();
    let mut files = vec![];
    for entry in walk.into_iter().filter_entry(is_visible) {
        let entry = entry?;
        if entry.file_type().is_file() && entry.metadata()?.len() > 0 {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

fn is_description(file: &Path) -> bool {
    DESCRIPTIONS.iter().any(|name| file.ends_with(name))
}
