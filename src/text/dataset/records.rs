//! Reads the records of some files, one at a time and whatever their format.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::json::JsonRecords;
use super::parquet::ParquetRecords;
use crate::foreign;
use crate::text::encoding::{self, START_BYTES};
use crate::text::source::TextSource;

const RECORD_FORMATS: [&str; 4] = ["json", "jsonl", "ndjson", "parquet"];
/// These would pass for a text, but their rows are records.
const UNREAD_FORMATS: [&str; 3] = ["arrow", "csv", "tsv"];

pub enum Record<'a> {
    /// `place` names its file, and its line or row.
    Fields { place: String, value: Value },
    /// A text file is one record, which is read only as far as it is needed.
    TextFile(&'a Path),
}

pub struct Records<'a> {
    unread: slice::Iter<'a, PathBuf>,
    /// The file that is being read has its name for messages here.
    current: Option<(String, RecordFile)>,
    /// Among several files, JSON is known by its name alone, since a text may start as JSON does.
    is_one_file: bool,
    memory: usize,
}

enum RecordFile {
    Json(JsonRecords),
    Parquet(ParquetRecords),
}

impl<'a> Records<'a> {
    pub fn new(files: &'a [PathBuf], memory: usize) -> Self {
        Self {
            unread: files.iter(),
            current: None,
            is_one_file: files.len() == 1,
            memory,
        }
    }

    pub fn next_record(&mut self) -> Result<Option<Record<'a>>> {
        loop {
            if let Some((label, file)) = &mut self.current {
                let outcome = file.next_value();
                let place = format!("{label}, {}", file.place());
                if let Some(value) = outcome.with_context(|| place.clone())? {
                    return Ok(Some(Record::Fields { place, value }));
                }
            }
            self.current = None;
            let Some(path) = self.unread.next() else {
                return Ok(None);
            };
            let label = TextSource::File(path.clone()).label();
            match RecordFile::open(path, self.is_one_file, self.memory)
                .with_context(|| format!("cannot read {label}"))?
            {
                Some(file) => self.current = Some((label, file)),
                None => return Ok(Some(Record::TextFile(path))),
            }
        }
    }
}

impl RecordFile {
    /// Gives `None` for a text.
    fn open(path: &Path, is_alone: bool, memory: usize) -> Result<Option<Self>> {
        ensure!(
            !has_extension(path, &UNREAD_FORMATS),
            "a data set is JSON Lines, JSON, Parquet or text; save it as one of those"
        );
        let mut file: Box<dyn Read> = match TextSource::File(path.to_owned()).is_stdin() {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(path)?),
        };
        let mut start = vec![];
        (&mut file)
            .take(START_BYTES as u64)
            .read_to_end(&mut start)?;
        // A pipe cannot be read again from its start, as Parquet and texts need.
        let is_pipe = !path.is_file();
        match foreign::identify(&start) {
            Some(foreign::PARQUET) if is_pipe => bail!("Parquet cannot come through a pipe"),
            Some(foreign::PARQUET) => return Ok(Some(Self::Parquet(ParquetRecords::open(path)?))),
            Some(kind) => bail!("it is {kind}"),
            None => encoding::check_start(&start)?,
        }
        ensure!(
            !has_extension(path, &["parquet"]),
            "it does not start as a Parquet file does"
        );
        let is_json = has_records(path)
            || (is_alone && foreign::is_json(&encoding::decode(&start, false)?.bytes));
        ensure!(
            is_json || !is_pipe,
            "it is not JSON; a text in a pipe goes after -f"
        );
        Ok(is_json.then(|| Self::Json(JsonRecords::new(Cursor::new(start).chain(file), memory))))
    }

    fn next_value(&mut self) -> Result<Option<Value>> {
        match self {
            Self::Json(records) => records.next_value(),
            Self::Parquet(records) => records.next_value(),
        }
    }

    /// Says where the latest record starts.
    fn place(&self) -> String {
        match self {
            Self::Json(records) => format!("line {}", records.line),
            Self::Parquet(records) => format!("row {}", records.row),
        }
    }
}

/// Whether a file is named as one of records.
pub fn has_records(path: &Path) -> bool {
    has_extension(path, &RECORD_FORMATS)
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let own = path.extension().unwrap_or_default();
    extensions
        .iter()
        .any(|extension| own.eq_ignore_ascii_case(extension))
}
