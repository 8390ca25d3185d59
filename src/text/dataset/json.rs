//! Reads JSON Lines, or the items of a JSON array, without reading the whole file.
//!
//! A record's end is found before it is parsed, so that the next one can be read after a bad one.

use std::io::BufRead;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, ensure};
use regex::{Captures, Regex};
use serde_json::Value;

use super::records::RecordBudget;
use crate::text::regex;

/// A JSON string, as a pattern.
const STRING: &str = r#""(?:[^"\\]|\\.)*""#;

pub struct JsonReader {
    input: Box<dyn BufRead>,
    budget: RecordBudget,
    /// Whether a top-level array is a list of records, and not itself a record with a list of messages.
    has_arrays_of_records: bool,
    is_in_array: bool,
    line_ends: usize,
    /// The line in which the latest record starts, counted from 1.
    pub line: usize,
}

/// The state of the scan for a record's end.
#[derive(Default)]
struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonReader {
    /// `start` is a copy of the first bytes of the `input`.
    pub fn new(input: Box<dyn BufRead>, start: &[u8], budget: RecordBudget) -> Self {
        static MESSAGES: LazyLock<Regex> = LazyLock::new(|| {
            let role = r#""(role|from)"\s*:\s*"(system|developer|user|human)""#;
            regex(&format!(
                r#"^\s*\[\s*\{{\s*({STRING}\s*:\s*{STRING}\s*,\s*)*{role}"#
            ))
        });
        Self {
            input,
            budget,
            has_arrays_of_records: !MESSAGES.is_match(&String::from_utf8_lossy(start)),
            is_in_array: false,
            line_ends: 0,
            line: 1,
        }
    }

    /// The inner error is that of one record, after which the next can be read.
    pub fn next_value(&mut self) -> Result<Option<Result<Value>>> {
        let Some(first) = self.find_record()? else {
            return Ok(None);
        };
        self.has_arrays_of_records &= self.is_in_array;
        let parsed = parse(&self.read_record(first)?);
        // In an array, a misplaced quote or brace leaves no way to tell where the next item starts.
        match parsed {
            Err(error) if self.is_in_array && error.is::<serde_json::Error>() => Err(error),
            parsed => Ok(Some(parsed)),
        }
    }

    /// Passes over what stands between records, and gives the first byte of the next.
    fn find_record(&mut self) -> Result<Option<u8>> {
        loop {
            self.line = self.line_ends + 1;
            match self.input.fill_buf()?.first() {
                Some(b'[') if self.has_arrays_of_records && !self.is_in_array => {
                    self.is_in_array = true
                }
                Some(b']') if self.is_in_array => self.is_in_array = false,
                Some(b'\n') => self.line_ends += 1,
                Some(b',' | b' ' | b'\t' | b'\r') => {}
                // Files that were joined with `cat` keep their byte order marks.
                Some(0xEF | 0xBB | 0xBF) => {}
                Some(&first) => return Ok(Some(first)),
                None => {
                    ensure!(
                        !self.is_in_array,
                        "the array has no end, so the file is cut short"
                    );
                    return Ok(None);
                }
            }
            self.input.consume(1);
        }
    }

    fn read_record(&mut self, first: u8) -> Result<Vec<u8>> {
        let is_nested = matches!(first, b'{' | b'[');
        let mut budget = self.budget;
        let mut nesting = Nesting::default();
        let mut record = vec![];
        let mut previous = 0;
        loop {
            let bytes = self.input.fill_buf()?;
            let end = bytes.iter().position(|&byte| {
                let is_between = nesting.depth == 0 && !nesting.is_in_string && previous != 0;
                let is_past_end = match (self.is_in_array, is_nested) {
                    (true, _) => is_between && matches!(byte, b',' | b']'),
                    // A line that was cut short ends where the next one starts a record.
                    (false, true) => {
                        is_between || previous == b'\n' && (byte == first || nesting.is_in_string)
                    }
                    (false, false) => byte == b'\n',
                };
                nesting.pass(byte);
                previous = byte;
                is_past_end
            });
            let part = &bytes[..end.unwrap_or(bytes.len())];
            budget.spend(part)?;
            record.extend(part);
            self.line_ends += part.iter().filter(|&&byte| byte == b'\n').count();
            let len = part.len();
            self.input.consume(len);
            if end.is_some() || len == 0 {
                return Ok(record);
            }
        }
    }
}

impl Nesting {
    fn pass(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => self.is_escaped = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

fn parse(record: &[u8]) -> Result<Value> {
    let record = utf8(record)?;
    serde_json::from_str(record)
        .or_else(|error| serde_json::from_str(&without_python_extensions(record)).or(Err(error)))
        .context("invalid JSON in the record")
}

pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes)
        .map_err(|_| anyhow!("it is not UTF-8; convert the file with `iconv -t UTF-8`"))
}

/// Python's `json` writes NaN, Infinity, and half of a surrogate pair where a text was cut inside an emoji.
fn without_python_extensions(record: &str) -> String {
    static NUMBERS: LazyLock<Regex> =
        LazyLock::new(|| regex(&format!("({STRING})|NaN|-?Infinity")));
    static HALVES: LazyLock<Regex> =
        LazyLock::new(|| regex(r"(?i)(\\ud[89ab]..\\ud[c-f]..|\\\\)|\\ud[89a-f].."));
    let replace = |pattern: &Regex, text: &str, by: &str| {
        let unless_kept = |found: &Captures| found.get(1).map_or(by, |it| it.as_str()).to_owned();
        pattern.replace_all(text, unless_kept).into_owned()
    };
    replace(&HALVES, &replace(&NUMBERS, record, "null"), "\u{FFFD}")
}
