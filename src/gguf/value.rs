//! Metadata values and their encoding.

use anyhow::{Result, bail, ensure};

use super::header::ByteReader;
use super::writer::encode_string;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    /// Bytes, because vocabularies hold strings that are not UTF-8.
    String(Vec<u8>),
    Array(Array),
    U64(u64),
    I64(i64),
    F64(f64),
}

/// An array kept as the file stores it, so that it never takes more memory than it does there.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    element_type: u32,
    len: usize,
    encoded: Vec<u8>,
}

impl Value {
    pub fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(value) => value.into(),
            Self::I8(value) => value.into(),
            Self::U16(value) => value.into(),
            Self::I16(value) => value.into(),
            Self::U32(value) => value.into(),
            Self::I32(value) => value.into(),
            Self::U64(value) => value.into(),
            Self::I64(value) => value.into(),
            _ => return None,
        })
    }

    pub fn as_usize(&self) -> Option<usize> {
        self.as_integer()?.try_into().ok()
    }

    /// Converts any number, integers included.
    pub fn as_f32(&self) -> Option<f32> {
        match *self {
            Self::F32(value) => Some(value),
            Self::F64(value) => Some(value as f32),
            _ => self.as_integer().map(|value| value as f32),
        }
    }

    /// Converts a boolean, or an integer that stands for one.
    pub fn as_bool(&self) -> Option<bool> {
        match *self {
            Self::Bool(value) => Some(value),
            _ => self.as_integer().map(|value| value != 0),
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    pub fn as_array(&self) -> Option<&Array> {
        match self {
            Self::Array(array) => Some(array),
            _ => None,
        }
    }

    pub(super) fn type_id(&self) -> u32 {
        match self {
            Self::U8(_) => 0,
            Self::I8(_) => 1,
            Self::U16(_) => 2,
            Self::I16(_) => 3,
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::String(_) => STRING,
            Self::Array(_) => ARRAY,
            Self::U64(_) => 10,
            Self::I64(_) => 11,
            Self::F64(_) => 12,
        }
    }

    pub(super) fn decode(type_id: u32, input: &mut ByteReader) -> Result<Self> {
        Ok(match type_id {
            0 => Self::U8(input.take(1)?[0]),
            1 => Self::I8(input.take(1)?[0] as i8),
            2 => Self::U16(u16::from_le_bytes(input.array()?)),
            3 => Self::I16(i16::from_le_bytes(input.array()?)),
            4 => Self::U32(input.u32()?),
            5 => Self::I32(input.u32()? as i32),
            6 => Self::F32(f32::from_bits(input.u32()?)),
            7 => Self::Bool(input.take(1)?[0] != 0),
            STRING => Self::String(input.string()?.to_vec()),
            ARRAY => Self::Array(Array::decode(input)?),
            10 => Self::U64(input.u64()?),
            11 => Self::I64(input.u64()? as i64),
            12 => Self::F64(f64::from_bits(input.u64()?)),
            other => bail!("unknown value type {other}"),
        })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::U8(value) => out.push(*value),
            Self::I8(value) => out.extend(value.to_le_bytes()),
            Self::U16(value) => out.extend(value.to_le_bytes()),
            Self::I16(value) => out.extend(value.to_le_bytes()),
            Self::U32(value) => out.extend(value.to_le_bytes()),
            Self::I32(value) => out.extend(value.to_le_bytes()),
            Self::F32(value) => out.extend(value.to_le_bytes()),
            Self::Bool(value) => out.push(u8::from(*value)),
            Self::String(text) => encode_string(text, out),
            Self::Array(array) => {
                out.extend(array.element_type.to_le_bytes());
                out.extend((array.len as u64).to_le_bytes());
                out.extend(&array.encoded);
            }
            Self::U64(value) => out.extend(value.to_le_bytes()),
            Self::I64(value) => out.extend(value.to_le_bytes()),
            Self::F64(value) => out.extend(value.to_le_bytes()),
        }
    }
}

impl Array {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn values(&self) -> impl Iterator<Item = Value> {
        let mut input = ByteReader(&self.encoded);
        (0..self.len).map_while(move |_| Value::decode(self.element_type, &mut input).ok())
    }

    /// Yields the elements without a copy, if they are strings.
    pub fn strings(&self) -> Option<impl Iterator<Item = &[u8]>> {
        if self.element_type != STRING {
            return None;
        }
        let mut input = ByteReader(&self.encoded);
        Some((0..self.len).map_while(move |_| input.string().ok()))
    }

    fn decode(input: &mut ByteReader) -> Result<Self> {
        let element_type = input.u32()?;
        let len = input.u64()?;
        let start = input.0;
        match element_type {
            ARRAY => bail!("arrays of arrays are not supported, as in llama.cpp"),
            STRING => {
                for _ in 0..len {
                    input.string()?;
                }
            }
            _ => {
                // Bytes per element, indexed by type id.
                const WIDTHS: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];
                ensure!(element_type < 13, "unknown value type {element_type}");
                input.take(len.saturating_mul(WIDTHS[element_type as usize]))?;
            }
        }
        Ok(Self {
            element_type,
            len: len as usize,
            encoded: start[..start.len() - input.0.len()].to_vec(),
        })
    }
}

/// Collects values of one type. An empty array is an array of strings.
impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut array = Array {
            element_type: STRING,
            len: 0,
            encoded: vec![],
        };
        for value in items.into_iter().map(Into::into) {
            assert!(
                array.len == 0 || array.element_type == value.type_id(),
                "an array has one element type"
            );
            array.element_type = value.type_id();
            array.len += 1;
            value.encode(&mut array.encoded);
        }
        Self::Array(array)
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from!(u16 => U16, u32 => U32, i32 => I32, u64 => U64, f32 => F32, bool => Bool, &str => String, String => String);
