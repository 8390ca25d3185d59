//! Reads the rows of a CSV or TSV file as JSON objects.

use std::io::{BufRead, Read, Take};

use anyhow::{Context, Result, ensure};
use csv::{ByteRecord, ReaderBuilder};
use serde_json::{Map, Value};

use super::json::utf8;
use super::records::RecordBudget;

/// The CSV reader's buffer, and so the bytes that it may read beyond a row's end.
const BUFFER_BYTES: usize = 8192;

pub struct CsvReader {
    reader: csv::Reader<Take<Box<dyn BufRead>>>,
    budget: RecordBudget,
    names: Vec<String>,
    /// The line in which the latest row starts, counted from 1.
    pub line: u64,
}

impl CsvReader {
    /// `start` is a copy of the first bytes of the `input`.
    pub fn new(
        input: Box<dyn BufRead>,
        start: &[u8],
        usual_delimiter: u8,
        budget: RecordBudget,
    ) -> Result<Self> {
        // Spreadsheets save with semicolons in much of the world.
        let header = start.trim_ascii_start().split(|&byte| byte == b'\n').next();
        let is_in_header = |delimiter: &u8| header.is_some_and(|line| line.contains(delimiter));
        let delimiter = [usual_delimiter, b';', b'\t', b',']
            .into_iter()
            .find(is_in_header);
        let mut table = Self {
            reader: ReaderBuilder::new()
                .delimiter(delimiter.unwrap_or(usual_delimiter))
                .has_headers(false)
                .flexible(true)
                .buffer_capacity(BUFFER_BYTES)
                .from_reader(input.take(0)),
            budget,
            names: vec![],
            line: 1,
        };
        for name in &table.next_row()?.context("it has no header")? {
            let name = utf8(name)?.trim().to_owned();
            ensure!(
                name.is_empty() || !table.names.contains(&name),
                "two of its columns are named {name}"
            );
            table.names.push(name);
        }
        Ok(table)
    }

    /// The inner error is that of one row, after which the next can be read.
    pub fn next_value(&mut self) -> Result<Option<Result<Value>>> {
        Ok(self.next_row()?.map(|row| self.object_of(&row)))
    }

    /// Passes over rows of empty cells.
    fn next_row(&mut self) -> Result<Option<ByteRecord>> {
        let mut row = ByteRecord::new();
        while row.as_slice().trim_ascii().is_empty() {
            let most = self.budget.longest() + 2 * BUFFER_BYTES;
            self.reader.get_mut().set_limit(most as u64);
            if !self.reader.read_byte_record(&mut row)? {
                return Ok(None);
            }
            self.line = row.position().map_or(0, |position| position.line());
            self.budget.clone().spend(row.as_slice())?;
            ensure!(
                self.reader.get_ref().limit() > 0,
                "the row is too long for the memory that is left; raise --memory-limit"
            );
        }
        Ok(Some(row))
    }

    fn object_of(&self, row: &ByteRecord) -> Result<Value> {
        let mut surplus = row.iter().skip(self.names.len());
        ensure!(
            row.len() >= self.names.len() && surplus.all(<[u8]>::is_empty),
            "it has {} cells, but the header, which must be the first line, has {}",
            row.len(),
            self.names.len()
        );
        let mut fields = Map::new();
        for (number, (name, cell)) in (1..).zip(self.names.iter().zip(row)) {
            let value = match utf8(cell)? {
                "" => Value::Null,
                text => text.replace("\r\n", "\n").into(),
            };
            // Filled columns without a name are kept, so that a title in place of the header leads to an error.
            if !name.is_empty() {
                fields.insert(name.clone(), value);
            } else if !value.is_null() {
                fields.insert(format!("unnamed column {number}"), value);
            }
        }
        Ok(fields.into())
    }
}
