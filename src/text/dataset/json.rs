//! Reads JSON Lines, or the items of a JSON array, without reading the whole file.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde_json::Value;

/// A record may take this many times its length in memory, until its tokens are cut.
const MEMORY_PER_BYTE: usize = 16;

pub struct JsonRecords {
    input: LineCounter,
    is_in_array: bool,
    longest_record: u64,
    /// The latest record starts in this line, counted from 1.
    pub line: usize,
}

struct LineCounter {
    reader: BufReader<Box<dyn Read>>,
    line_ends: usize,
}

impl JsonRecords {
    pub fn new(file: impl Read + 'static, memory: usize) -> Self {
        let mut decoder = DecodeReaderBytesBuilder::new();
        let utf8 = decoder.utf8_passthru(true).strip_bom(true).build(file);
        Self {
            input: LineCounter {
                reader: BufReader::new(Box::new(utf8)),
                line_ends: 0,
            },
            is_in_array: false,
            longest_record: (memory / MEMORY_PER_BYTE) as u64,
            line: 1,
        }
    }

    pub fn next_value(&mut self) -> Result<Option<Value>> {
        if !self.find_record()? {
            return Ok(None);
        }
        let mut record = (&mut self.input).take(self.longest_record);
        match Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut record)) {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.is_io() => Err(error.into()),
            Err(_) if record.limit() == 0 => {
                bail!("the record is too long for the memory that is left; raise --memory-limit")
            }
            Err(error) => bail!("invalid JSON: {error} of the record"),
        }
    }

    /// Passes over what stands between records, and tells whether another one follows.
    fn find_record(&mut self) -> Result<bool> {
        loop {
            self.line = self.input.line_ends + 1;
            match self.input.reader.fill_buf()? {
                [b'{', ..] => return Ok(true),
                [b'[', ..] if !self.is_in_array => self.is_in_array = true,
                [b']', ..] if self.is_in_array => self.is_in_array = false,
                [b',' | b' ' | b'\t' | b'\r' | b'\n', ..] => {}
                // Files that were joined with `cat` keep their byte order marks.
                [0xEF | 0xBB | 0xBF, ..] => {}
                [] => {
                    ensure!(
                        !self.is_in_array,
                        "the array has no end, so the file is cut short"
                    );
                    return Ok(false);
                }
                _ => bail!("a record must be a JSON object, such as {{\"text\": \"...\"}}"),
            }
            self.input.read_exact(&mut [0])?;
        }
    }
}

impl Read for LineCounter {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(bytes)?;
        self.line_ends += bytes[..len].iter().filter(|&&byte| byte == b'\n').count();
        Ok(len)
    }
}
