//! Reads the rows of a Parquet file as JSON objects.

use std::fs::File;
use std::io::Read;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use ::parquet::basic::{ConvertedType, Type as PhysicalType};
use ::parquet::errors::ParquetError;
use ::parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use ::parquet::record::Field;
use ::parquet::record::reader::RowIter;
use ::parquet::schema::types::{SchemaDescriptor, Type};
use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use serde_json::{Map, Value};

use super::fields::FieldChoice;
use super::json::utf8;
use super::records::RecordBudget;

/// Names of the inner levels of a Parquet list, which are in a column's path but not in a row.
const LIST_LEVELS: [&str; 6] = ["list", "element", "item", "array", "bag", "array_element"];
/// Bytes of memory per byte of a page: compressed, decompressed, and two copies of a row's text.
const COPIES_OF_PAGE: usize = 4;
/// Bytes that the crate takes for each value of a row.
const MEMORY_PER_VALUE: usize = 256;

pub struct ParquetReader {
    rows: RowIter<'static>,
    /// The paths of the columns whose strings are JSON, without the levels of lists.
    json_columns: Vec<Vec<String>>,
    budget: RecordBudget,
    /// The latest row, counted from 1.
    pub row: usize,
}

impl ParquetReader {
    /// Reads only the columns that `choice` uses. Others may be large, or of a type that has no JSON.
    pub fn open(path: &Path, choice: &mut FieldChoice, memory: usize) -> Result<Self> {
        without_panics(|| {
            let reader = SerializedFileReader::new(CheckedPages {
                file: File::open(path)?,
                max_bytes: memory / COPIES_OF_PAGE,
            })?;
            let schema = reader.metadata().file_metadata().schema_descr_ptr();
            let mut columns = schema.root_schema().get_fields().to_vec();
            let example = columns.iter().map(|it| (it.name(), example_of(it)));
            let example = Value::from_iter(example);
            choice.settle(&example);
            choice.check_columns(&example)?;
            columns.retain(|column| choice.uses(column.name()));

            for group in reader.metadata().row_groups() {
                let used = group.columns().iter();
                let used = used.filter(|it| choice.uses(&it.column_path().parts()[0]));
                let values: i64 = used.map(|column| column.num_values()).sum();
                ensure!(
                    (values / group.num_rows().max(1)) as usize <= memory / MEMORY_PER_VALUE,
                    "its rows are too long for the memory that is left; raise --memory-limit"
                );
            }
            let used = Type::group_type_builder(schema.name()).with_fields(columns);
            let rows = RowIter::from_file_into(Box::new(reader)).project(Some(used.build()?))?;
            Ok(Self {
                // One row may be a whole book.
                rows: rows.with_batch_size(1),
                json_columns: json_columns(&schema),
                budget: RecordBudget::new(memory),
                row: 0,
            })
        })
    }

    /// The inner error is that of one row, after which the next can be read.
    pub fn next_value(&mut self) -> Result<Option<Result<Value>>> {
        self.row += 1;
        without_panics(|| {
            let Some(row) = self.rows.next().transpose()? else {
                return Ok(None);
            };
            let row = Field::Group(row);
            spend(&row, &mut self.budget.clone())?;
            Ok(Some(self.value_of(&row, &[])))
        })
    }

    fn value_of(&self, field: &Field, path: &[&str]) -> Result<Value> {
        Ok(match field {
            Field::Str(text) if self.json_columns.iter().any(|column| column == path) => {
                serde_json::from_str(text)?
            }
            // Some writers do not say that a column of bytes is text.
            Field::Bytes(bytes) => utf8(bytes.data())?.into(),
            Field::ListInternal(list) => {
                let items = list.elements().iter().map(|it| self.value_of(it, path));
                items.collect::<Result<_>>()?
            }
            Field::Group(row) => {
                let mut fields = Map::new();
                for (name, field) in row.get_column_iter() {
                    let path = [path, &[name.as_str()]].concat();
                    fields.insert(name.clone(), self.value_of(field, &path)?);
                }
                fields.into()
            }
            other => other.to_json_value(),
        })
    }
}

/// Gives a value of the kind that a column holds.
fn example_of(column: &Type) -> Value {
    match column.is_group() || column.get_physical_type() == PhysicalType::BYTE_ARRAY {
        true => "text".into(),
        false => 0.into(),
    }
}

fn json_columns(schema: &SchemaDescriptor) -> Vec<Vec<String>> {
    let mut paths = vec![];
    for column in schema.columns() {
        if column.converted_type() == ConvertedType::JSON {
            let mut path = column.path().parts().to_vec();
            path.retain(|name| !LIST_LEVELS.contains(&name.as_str()));
            paths.push(path);
        }
    }
    paths
}

/// Charges the budget for the field as if it were JSON.
fn spend(field: &Field, budget: &mut RecordBudget) -> Result<()> {
    match field {
        Field::Str(text) => budget.spend(text.as_bytes()),
        Field::Bytes(bytes) => budget.spend(bytes.data()),
        Field::ListInternal(list) => (list.elements().iter()).try_for_each(|item| {
            budget.spend(b",")?;
            spend(item, budget)
        }),
        Field::Group(row) => {
            budget.spend(b"{")?;
            (row.get_column_iter()).try_for_each(|(_, field)| spend(field, budget))
        }
        _ => Ok(()),
    }
}

/// A file that refuses pages too large for the memory. The `parquet` crate would decompress any size.
struct CheckedPages {
    file: File,
    max_bytes: usize,
}

impl Length for CheckedPages {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for CheckedPages {
    type T = <File as ChunkReader>::T;

    /// The crate calls this for each page header. In Thrift's compact encoding, that starts with two zigzag varints,
    /// each after the byte 0x15: the page's type and its uncompressed size.
    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        let mut header = vec![];
        self.file
            .get_read(start)?
            .take(8)
            .read_to_end(&mut header)?;
        if let [0x15, _, 0x15, size @ ..] = &header[..]
            && !header.ends_with(b"PAR1")
            && let Some(last) = size.iter().position(|&byte| byte < 0x80)
        {
            let groups = size[..=last].iter().rev();
            let bytes = groups.fold(0, |sum, &byte| sum << 7 | usize::from(byte & 0x7f)) / 2;
            if bytes > self.max_bytes {
                return Err(ParquetError::General(format!(
                    "a page of {} MiB is too large for the memory that is left; raise --memory-limit",
                    bytes >> 20
                )));
            }
        }
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.file.get_bytes(start, length)
    }
}

/// The crate's row reader panics on some damaged files, which must give an error like any other.
fn without_panics<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    panic::set_hook(hook);
    outcome.map_err(|_| anyhow!("the Parquet data is damaged, or of a kind that cannot be read"))?
}
