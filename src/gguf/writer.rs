//! Writes GGUF version 3.

use std::borrow::Cow;
use std::io::{self, Read, Write};

use anyhow::{Result, ensure};

use super::header::{self, MAGIC};
use super::metadata::Metadata;
use crate::quant::GgmlType;

/// A tensor to write.
#[derive(Clone, Debug)]
pub struct TensorData<'a> {
    pub name: String,
    /// Sizes in ggml order, the row length first.
    pub shape: Vec<usize>,
    pub ty: GgmlType,
    pub bytes: Cow<'a, [u8]>,
}

impl TensorData<'_> {
    pub fn from_f32(
        name: impl Into<String>,
        shape: &[usize],
        values: impl IntoIterator<Item = f32>,
    ) -> Self {
        let bytes = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Self {
            name: name.into(),
            shape: shape.to_vec(),
            ty: GgmlType::F32,
            bytes,
        }
    }
}

/// Writes a whole file, with the header and each tensor padded to the alignment.
pub fn write(out: &mut dyn Write, metadata: &Metadata, tensors: &[TensorData]) -> Result<()> {
    let records = tensors.iter().map(|tensor| TensorInfo {
        name: tensor.name.clone(),
        shape: tensor.shape.clone(),
        ty: tensor.ty,
    });
    let contents = tensors.iter().map(|tensor| &tensor.bytes);
    write_in_turn(out, metadata, &records.collect::<Vec<_>>(), contents)
}

/// What the header says of a tensor.
pub struct TensorInfo {
    pub name: String,
    pub shape: Vec<usize>,
    pub ty: GgmlType,
}

/// Like [`write`], but takes each tensor's bytes from `contents` only as it is written.
pub fn write_in_turn(
    out: &mut dyn Write,
    metadata: &Metadata,
    records: &[TensorInfo],
    mut contents: impl Iterator<Item = impl AsRef<[u8]>>,
) -> Result<()> {
    write_in_pieces(out, metadata, records, |record, out| {
        let content = contents.next();
        let bytes = content.as_ref().map_or(&[][..], AsRef::as_ref);
        let TensorInfo { name, shape, .. } = record;
        ensure!(
            record.bytes() == Some(bytes.len()),
            "tensor {name} has {} bytes for shape {shape:?}",
            bytes.len()
        );
        Ok(out.write_all(bytes)?)
    })
}

/// Like [`write`], but `write_tensor` writes all bytes of each tensor itself.
pub fn write_in_pieces(
    out: &mut dyn Write,
    metadata: &Metadata,
    records: &[TensorInfo],
    mut write_tensor: impl FnMut(&TensorInfo, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let alignment = header::alignment(metadata)?;
    let mut header = start_of_header(metadata, records.len());
    let mut offset = 0;
    for record in records {
        let TensorInfo { name, shape, ty } = record;
        encode_record(name, shape, ty.id(), offset, &mut header);
        offset += record.bytes().unwrap_or(0).next_multiple_of(alignment);
    }
    out.write_all(&header)?;
    write_padding(out, header.len(), alignment)?;
    for record in records {
        write_tensor(record, out)?;
        write_padding(out, record.bytes().unwrap_or(0), alignment)?;
    }
    Ok(())
}

impl TensorInfo {
    pub fn bytes(&self) -> Option<usize> {
        let (&row_len, rest) = self.shape.split_first()?;
        Some(self.ty.row_bytes(row_len)? * rest.iter().product::<usize>())
    }
}

fn write_padding(out: &mut dyn Write, written: usize, alignment: usize) -> Result<()> {
    let padding = written.next_multiple_of(alignment) - written;
    io::copy(&mut io::repeat(0).take(padding as u64), out)?;
    Ok(())
}

/// Returns the size of a header with these keys and these tensor names and shapes, before padding.
pub fn header_len<'a>(
    metadata: &Metadata,
    tensors: impl Iterator<Item = (&'a str, &'a [usize])>,
) -> usize {
    let mut header = start_of_header(metadata, 0);
    for (name, shape) in tensors {
        encode_record(name, shape, 0, 0, &mut header);
    }
    header.len()
}

fn start_of_header(metadata: &Metadata, tensor_count: usize) -> Vec<u8> {
    let mut header = MAGIC.to_vec();
    header.extend(3u32.to_le_bytes());
    header.extend((tensor_count as u64).to_le_bytes());
    header.extend((metadata.iter().len() as u64).to_le_bytes());
    for (key, value) in metadata.iter() {
        encode_string(key.as_bytes(), &mut header);
        header.extend(value.type_id().to_le_bytes());
        value.encode(&mut header);
    }
    header
}

fn encode_record(name: &str, shape: &[usize], type_id: u32, offset: usize, header: &mut Vec<u8>) {
    encode_string(name.as_bytes(), header);
    header.extend((shape.len() as u32).to_le_bytes());
    header.extend(shape.iter().flat_map(|&size| (size as u64).to_le_bytes()));
    header.extend(type_id.to_le_bytes());
    header.extend((offset as u64).to_le_bytes());
}

pub(super) fn encode_string(text: &[u8], out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text);
}
