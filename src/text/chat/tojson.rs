//! The filter `tojson` as `transformers` defines it, which is Python's `json.dumps`.

use std::io::{self, Write};

use minijinja::Error;
use minijinja::value::{Kwargs, Value};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

use super::jinja::invalid;

/// Spaces per level. More can only be a mistake, and would take much memory.
const MAX_INDENT: usize = 64;

/// Writes all on one line, with these strings between the items and after the keys.
struct Separators<'a> {
    item: &'a str,
    key: &'a str,
}

const SPACED: Separators = Separators {
    item: ", ",
    key: ": ",
};

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let ensure_ascii: Option<bool> = options.get("ensure_ascii")?;
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let sort_keys: Option<bool> = options.get("sort_keys")?;
    options.assert_all_used()?;

    if value.is_undefined() {
        return Err(invalid("an undefined value has no JSON"));
    }
    let mut json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if sort_keys == Some(true) {
        json.sort_all_objects();
    }
    let text = match (indent, separators.as_deref()) {
        (Some(indent), _) => {
            let spaces = vec![b' '; indent.min(MAX_INDENT)];
            write(&json, PrettyFormatter::with_indent(&spaces))
        }
        (None, Some([item, key])) => write(&json, Separators { item, key }),
        (None, _) => with_spaces(&json),
    };
    Ok(if ensure_ascii == Some(true) {
        in_ascii(&text)
    } else {
        text
    })
}

/// Writes a value as `json.dumps` does by default, but without escaping non-ASCII characters.
pub fn with_spaces(value: &serde_json::Value) -> String {
    write(value, SPACED)
}

fn write(value: &serde_json::Value, formatter: impl Formatter) -> String {
    let mut bytes = vec![];
    let mut serializer = Serializer::with_formatter(&mut bytes, formatter);
    value
        .serialize(&mut serializer)
        .expect("any JSON value can be written to memory");
    String::from_utf8(bytes).expect("JSON is UTF-8")
}

fn in_ascii(json: &str) -> String {
    let spell = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(spell).collect()
}

impl Formatter for Separators<'_> {
    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { self.item.as_bytes() })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.key.as_bytes())
    }
}
