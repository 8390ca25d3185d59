//! Reads the rows of a Parquet file as JSON objects.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use ::parquet::file::reader::{FileReader, SerializedFileReader};
use ::parquet::record::reader::RowIter;
use ::parquet::schema::types::Type;
use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use crate::text::chat::Conversation;

/// Few rows are read ahead, since one may be a whole book.
const BATCH_ROWS: usize = 16;

pub struct ParquetRecords {
    rows: RowIter<'static>,
    /// This is the latest row, counted from 1.
    pub row: usize,
}

impl ParquetRecords {
    pub fn open(path: &Path) -> Result<Self> {
        without_panics(|| {
            let reader = SerializedFileReader::new(File::open(path)?)?;
            let used = used_columns(reader.metadata().file_metadata().schema())?;
            let rows = RowIter::from_file_into(Box::new(reader)).project(Some(used))?;
            Ok(Self {
                rows: rows.with_batch_size(BATCH_ROWS),
                row: 0,
            })
        })
    }

    pub fn next_value(&mut self) -> Result<Option<Value>> {
        self.row += 1;
        without_panics(|| {
            let row = self.rows.next().transpose()?;
            Ok(row.map(|row| without_nulls(row.to_json_value())))
        })
    }
}

/// Other columns may be large, or of a type that cannot be read as JSON.
fn used_columns(schema: &Type) -> Result<Type> {
    let mut columns = schema.get_fields().to_vec();
    let names: Vec<_> = schema
        .get_fields()
        .iter()
        .map(|column| column.name())
        .collect();
    let has_content = |name: &&str| *name == "text" || Conversation::MESSAGE_FIELDS.contains(name);
    ensure!(
        names.iter().any(has_content),
        "it has no column messages, conversations or text, only {}",
        names.join(", ")
    );
    columns.retain(|column| {
        has_content(&column.name()) || Conversation::OTHER_FIELDS.contains(&column.name())
    });
    Ok(Type::group_type_builder(schema.name())
        .with_fields(columns)
        .build()?)
}

/// Parquet gives every object of a column the same fields, and fills in null for those that one did not have.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(fields) => {
            let filled = fields.into_iter().filter(|(_, value)| !value.is_null());
            filled
                .map(|(name, value)| (name, without_nulls(value)))
                .collect()
        }
        other => other,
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
