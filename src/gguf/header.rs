//! Parses one file's header, trusting none of its lengths.
//!
//! A file holds the magic, the version, the numbers of tensors and of keys, the keys, a record for
//! each tensor, padding up to the alignment, and then the tensors' data. Integers are
//! little-endian, and a string starts with its length.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::{Mapping, Metadata, Span, Tensor, Value};
use crate::foreign;
use crate::quant::GgmlType;

pub const MAGIC: &[u8; 4] = b"GGUF";
pub const DEFAULT_ALIGNMENT: usize = 32;

const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_NAME_BYTES: usize = 1024;
const MAX_RANK: u32 = 4;

pub(super) fn parse(mapping: &Arc<Mapping>) -> Result<(Metadata, Vec<Tensor>)> {
    let file = mapping.bytes();
    let Some(after_magic) = file.strip_prefix(MAGIC) else {
        match foreign::identify(file) {
            Some(kind) => bail!("it is {kind}, not a GGUF file"),
            None => bail!("it is not a GGUF file"),
        }
    };
    let mut input = ByteReader(after_magic);
    match input.u32()? {
        2 | 3 => {}
        version if (1..=3).contains(&version.swap_bytes()) => {
            bail!("big-endian GGUF files are not supported")
        }
        version => bail!("GGUF version {version} is not supported (2 and 3 are)"),
    }
    let tensor_count = input.u64()?;
    let key_count = input.u64()?;
    ensure!(
        key_count <= MAX_KEYS,
        "it claims {key_count} keys, and the limit is {MAX_KEYS}"
    );
    ensure!(
        tensor_count <= MAX_TENSORS,
        "it claims {tensor_count} tensors, and the limit is {MAX_TENSORS}"
    );

    let metadata = keys(&mut input, key_count)?;
    let records = (0..tensor_count)
        .map(|_| TensorRecord::parse(&mut input))
        .collect::<Result<Vec<_>>>()?;

    let alignment = alignment(&metadata)?;
    let data_start = (file.len() - input.0.len()).next_multiple_of(alignment);
    check_type_43(&records, file.len().saturating_sub(data_start), alignment)?;
    let mut tensors = vec![];
    let mut data_bytes = 0usize;
    for record in records {
        let tensor = record.locate(mapping, data_start)?;
        data_bytes = data_bytes.saturating_add(tensor.data.bytes().len());
        tensors.push(tensor);
    }
    // Tensors that overlap would let a small file describe a huge model.
    ensure!(
        data_bytes <= file.len(),
        "its tensors overlap, so the file is damaged"
    );
    Ok((metadata, tensors))
}

/// Some forks of llama.cpp have other layouts under the id of F8_E4M3. The room up to the next tensor gives them away.
fn check_type_43(records: &[TensorRecord], data_len: usize, alignment: usize) -> Result<()> {
    let mut offsets = Vec::from_iter(records.iter().map(|record| record.offset));
    offsets.sort_unstable();
    for record in records.iter().filter(|it| it.ty == GgmlType::F8_E4M3) {
        let values = record
            .shape
            .iter()
            .fold(1, |values: u64, &size| values.saturating_mul(size as u64));
        let next = offsets.get(offsets.partition_point(|&offset| offset <= record.offset));
        let room = next
            .map_or(data_len as u64, |&offset| offset)
            .saturating_sub(record.offset);
        // Too little room at the end is more likely a truncated file, which has its own message.
        let fits = room
            .checked_sub(values)
            .map_or(next.is_none(), |padding| padding < alignment as u64);
        ensure!(
            fits,
            "tensor {} has {room} bytes for {values} values, so its type 43 is not llama.cpp's f8_e4m3 but the layout of a \
             fork, such as MXFP8; convert the model again with llama.cpp",
            record.name
        );
    }
    Ok(())
}

fn keys(input: &mut ByteReader, count: u64) -> Result<Metadata> {
    let mut metadata = Metadata::default();
    for _ in 0..count {
        let key = name(input)?;
        let value = Value::decode(input.u32()?, input).with_context(|| format!("key {key:?}"))?;
        ensure!(
            metadata.set(key, value).is_none(),
            "key {key:?} appears twice"
        );
    }
    Ok(metadata)
}

pub(super) fn alignment(metadata: &Metadata) -> Result<usize> {
    let alignment = metadata
        .usize("general.alignment")?
        .unwrap_or(DEFAULT_ALIGNMENT);
    ensure!(
        alignment.is_power_of_two() && alignment <= 1 << 30,
        "general.alignment is {alignment}, not a power of two up to 2^30"
    );
    Ok(alignment)
}

fn name<'a>(input: &mut ByteReader<'a>) -> Result<&'a str> {
    let bytes = input.string()?;
    ensure!(
        bytes.len() <= MAX_NAME_BYTES,
        "a name is longer than {MAX_NAME_BYTES} bytes, so the file is damaged"
    );
    // Names end up in messages, tables and quantizer rules.
    str::from_utf8(bytes)
        .ok()
        .filter(|name| !name.contains(char::is_control))
        .context("a name is not printable text, so the file is damaged")
}

/// A tensor as the header describes it, with an offset from the start of the data.
struct TensorRecord<'a> {
    name: &'a str,
    shape: Vec<usize>,
    ty: GgmlType,
    offset: u64,
}

impl<'a> TensorRecord<'a> {
    fn parse(input: &mut ByteReader<'a>) -> Result<Self> {
        let name = name(input)?;
        let rank = input.u32()?;
        ensure!(
            (1..=MAX_RANK).contains(&rank),
            "tensor {name} has {rank} dimensions, not 1 to {MAX_RANK}"
        );
        let shape = (0..rank)
            .map(|_| Ok(usize::try_from(input.u64()?)?))
            .collect::<Result<Vec<_>>>()?;
        ensure!(!shape.contains(&0), "tensor {name} is empty");
        let type_id = input.u32()?;
        let ty = GgmlType::from_id(type_id).with_context(|| {
            format!("tensor {name} has the unknown ggml type {type_id}; use the model's BF16 or Q8_0 file")
        })?;
        Ok(Self {
            name,
            shape,
            ty,
            offset: input.u64()?,
        })
    }

    fn locate(self, mapping: &Arc<Mapping>, data_start: usize) -> Result<Tensor> {
        let (name, shape, ty) = (self.name, self.shape, self.ty);
        let width = shape[0];
        let row_bytes = ty.row_bytes(width).with_context(|| {
            format!("tensor {name} has rows of {width} values, which do not fit {ty}")
        })?;
        let rows = shape.get(1).copied().unwrap_or(1);
        ensure!(
            rows.is_multiple_of(ty.group_rows()),
            "tensor {name} has {rows} rows, but {ty} stores rows in groups of {}",
            ty.group_rows()
        );
        let span = || {
            let mut len = row_bytes;
            for &size in &shape[1..] {
                len = len.checked_mul(size)?;
            }
            let start = usize::try_from(self.offset).ok()?.checked_add(data_start)?;
            Span::new(mapping, start, len)
        };
        let data = span().with_context(|| {
            format!("tensor {name} runs past the end of the file, which is truncated (an unfinished download?)")
        })?;
        Ok(Tensor {
            name: name.to_owned(),
            shape,
            ty,
            data,
        })
    }
}

/// The unread rest of a file. Every read checks the length first.
pub struct ByteReader<'a>(pub &'a [u8]);

impl<'a> ByteReader<'a> {
    pub fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        let taken = self.0.split_off(..len);
        taken.context("the file ends too early, so it is truncated or damaged")
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into()?)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub(super) fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.u64()?;
        self.take(len)
    }
}
