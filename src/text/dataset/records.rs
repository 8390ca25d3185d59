//! Reads the records of one file, one at a time and whatever its format.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde_json::Value;

use super::fields::FieldChoice;
use super::json::JsonReader;
use super::parquet::ParquetReader;
use super::table::CsvReader;
use crate::foreign;
use crate::text::encoding;
use crate::text::encoding::START_BYTES;
use crate::text::source::TextSource;

const PACKED_ENDINGS: [&str; 6] = ["gz", "zst", "zstd", "xz", "bz2", "zip"];

#[derive(Clone, Copy, PartialEq)]
pub enum RecordFormat {
    Json,
    JsonLines,
    /// CSV or TSV, with the delimiter that the name implies.
    Table(u8),
    Parquet,
    /// Arrow, which is recognised only to tell the user how to convert it.
    Arrow,
}

impl RecordFormat {
    /// Gives the format that a file's name promises, behind an ending such as `.gz`.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let mut endings = name.split_once('.')?.1.rsplit('.');
        match endings.find(|ending| !PACKED_ENDINGS.contains(ending))? {
            "json" => Some(Self::Json),
            "jsonl" | "ndjson" => Some(Self::JsonLines),
            "csv" => Some(Self::Table(b',')),
            "tsv" => Some(Self::Table(b'\t')),
            "parquet" | "parq" => Some(Self::Parquet),
            "arrow" | "feather" => Some(Self::Arrow),
            _ => None,
        }
    }
}

pub struct RecordFile<'a> {
    reader: Reader,
    label: String,
    pub choice: FieldChoice<'a>,
}

enum Reader {
    Json(JsonReader),
    Table(CsvReader),
    Parquet(ParquetReader),
}

impl<'a> RecordFile<'a> {
    /// Gives `None` for a text. Reading one record takes no more than `memory` bytes.
    pub fn open(path: &Path, text_fields: &'a [String], memory: usize) -> Result<Option<Self>> {
        let label = TextSource::File(path.to_owned()).label();
        let mut choice = FieldChoice::new(text_fields);
        let reader = Reader::open(path, &mut choice, memory)
            .with_context(|| format!("cannot read {label}"))?;
        Ok(reader.map(|reader| Self {
            reader,
            label,
            choice,
        }))
    }

    /// The inner error is that of one record, after which the next can be read.
    pub fn next_value(&mut self) -> Result<Option<Result<Value>>> {
        let outcome = match &mut self.reader {
            Reader::Json(records) => records.next_value(),
            Reader::Table(records) => records.next_value(),
            Reader::Parquet(records) => records.next_value(),
        };
        if let Ok(Some(Ok(record))) = &outcome {
            self.choice.settle(record);
        }
        outcome.with_context(|| self.place())
    }

    /// Says where the latest record starts.
    pub fn place(&self) -> String {
        let label = &self.label;
        match &self.reader {
            Reader::Json(records) => format!("{label}, line {}", records.line),
            Reader::Table(records) => format!("{label}, line {}", records.line),
            Reader::Parquet(records) => format!("{label}, row {}", records.row),
        }
    }
}

impl Reader {
    fn open(path: &Path, choice: &mut FieldChoice, memory: usize) -> Result<Option<Self>> {
        let format = RecordFormat::of(path);
        ensure!(
            format != Some(RecordFormat::Arrow),
            "it is {}",
            foreign::ARROW
        );
        let file: Box<dyn Read> = match TextSource::File(path.to_owned()).is_stdin() {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(path)?),
        };
        let (start, file) = peek(file)?;
        let packing = foreign::identify(&start);
        // A pipe cannot be read again from its start, as Parquet and texts need.
        let is_pipe = !path.is_file();
        let (start, file) = match packing {
            Some(foreign::PARQUET) if is_pipe => bail!("Parquet cannot come through a pipe"),
            Some(foreign::PARQUET) => {
                let records = ParquetReader::open(path, choice, memory)?;
                return Ok(Some(Self::Parquet(records)));
            }
            Some(foreign::GZIP) => peek(Box::new(MultiGzDecoder::new(file)))?,
            Some(foreign::ZSTD) => peek(Box::new(zstd::Decoder::new(file)?))?,
            Some(kind) => bail!("it is {kind}"),
            None => (start, file),
        };
        encoding::check_start(&start)?;
        ensure!(
            !encoding::is_binary(&start),
            "it is not text in UTF-8; if it is in another encoding, convert it with `iconv -t UTF-8`"
        );

        let start = encoding::decode(&start, false)?.bytes;
        let mut decoder = DecodeReaderBytesBuilder::new();
        let utf8 = decoder.utf8_passthru(true).strip_bom(true).build(file);
        let input = Box::new(BufReader::new(utf8));
        let budget = RecordBudget::new(memory);
        match format {
            Some(RecordFormat::Parquet) => bail!("it does not start as a Parquet file does"),
            Some(RecordFormat::Table(delimiter)) => {
                let table = CsvReader::new(input, &start, delimiter, budget)?;
                Ok(Some(Self::Table(table)))
            }
            None if !foreign::is_json(&start) => {
                ensure!(!is_pipe, "it is not JSON; a text in a pipe goes after -f");
                match packing {
                    Some(kind) => bail!("it holds no records, and is {kind}"),
                    None => Ok(None),
                }
            }
            _ => Ok(Some(Self::Json(JsonReader::new(input, &start, budget)))),
        }
    }
}

/// Gives the first bytes of a stream, and a stream that still has them.
fn peek(mut stream: Box<dyn Read>) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut start = vec![];
    (&mut stream)
        .take(START_BYTES as u64)
        .read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

/// Bytes in one record. Some data sets hold all their text in one row, of dozens of megabytes.
const MAX_BYTES: usize = 256 << 20;
/// Bytes of memory per byte of text, for the copies that rendering and tokenizing make.
const MEMORY_PER_BYTE: usize = 12;
/// Bytes of memory for all copies of a parsed object, and of any other value, besides their text.
const MEMORY_PER_OBJECT: usize = 2048;
const MEMORY_PER_VALUE: usize = 256;

/// The bytes and memory that the rest of one record may take. They are checked before it is parsed.
#[derive(Clone, Copy)]
pub struct RecordBudget {
    bytes: usize,
    memory: usize,
}

impl RecordBudget {
    pub fn new(memory: usize) -> Self {
        Self {
            bytes: MAX_BYTES,
            memory,
        }
    }

    /// Gives the most bytes that a record of any content may have.
    pub fn longest(self) -> usize {
        self.bytes.min(self.memory / MEMORY_PER_BYTE)
    }

    /// Braces and commas count within strings too, since a string may hold the messages as JSON.
    pub fn spend(&mut self, text: &[u8]) -> Result<()> {
        ensure!(
            text.len() <= self.bytes,
            "the record is longer than the limit of 256 MiB; split it, or give its text to -f"
        );
        let cost = |byte: &u8| match byte {
            b'{' => MEMORY_PER_OBJECT,
            b'[' | b',' => MEMORY_PER_VALUE,
            _ => MEMORY_PER_BYTE,
        };
        let cost: usize = text.iter().map(cost).sum();
        ensure!(
            cost <= self.memory,
            "the record is too long for the memory that is left; raise --memory-limit"
        );
        self.bytes -= text.len();
        self.memory -= cost;
        Ok(())
    }
}
