//! All that a command has been given to run the model on: a text, data sets, or both.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::chat;
use super::dataset::Dataset;
use super::joined::Text;
use super::options::RecordOptions;
use super::source::TextSource;

pub struct DataRequest<'a> {
    pub sources: &'a [TextSource],
    pub escapes: bool,
    pub datasets: &'a [PathBuf],
    pub text_fields: &'a [String],
    pub template_file: Option<&'a Path>,
    pub skips_bad_records: bool,
}

pub struct CalibrationData {
    /// It has no sources if only data sets were given.
    pub text: Text,
    pub(super) datasets: Vec<Dataset>,
    pub(super) record_options: RecordOptions,
    /// These are all files that are read, which no output may replace.
    pub paths: Vec<PathBuf>,
}

impl CalibrationData {
    /// Finds the files, and reads records only to tell them from other files.
    pub fn load(request: &DataRequest) -> Result<Self> {
        let text = Text::load(request.sources, request.escapes)?;
        let names = request.text_fields.iter();
        let text_fields: Vec<_> = names.map(|name| name.trim().to_lowercase()).collect();
        let mut datasets = vec![];
        for path in request.datasets {
            let dataset = Dataset::open(path, &text_fields)
                .with_context(|| format!("cannot read the data set {}", path.display()))?;
            datasets.push(dataset);
        }
        let texts = request.sources.iter().filter_map(TextSource::path);
        let files = datasets.iter().flat_map(|dataset| &dataset.files);
        let files = files.map(|file| file.path.as_path());
        let paths = texts.chain(files).chain(request.template_file);
        Ok(Self {
            text,
            paths: paths.map(Path::to_owned).collect(),
            datasets,
            record_options: RecordOptions {
                text_fields,
                template: request.template_file.map(chat::read_template).transpose()?,
                skips_bad_records: request.skips_bad_records,
            },
        })
    }

    pub fn has_datasets(&self) -> bool {
        !self.datasets.is_empty()
    }
}
