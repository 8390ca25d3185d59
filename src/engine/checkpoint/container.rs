//! The frame of a checkpoint: a JSON header, large arrays in binary, and a checksum.
//!
//! docs/formats.md has the layout.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use byteorder::{LE, ReadBytesExt, WriteBytesExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use crate::kernels::{Matrix, Workspace};
use crate::model::{Model, Stream};

pub const MAGIC: &[u8; 8] = b"LIMCKPT\n";
pub const UNSET: &str = "none";
pub const DAMAGED: &str = "it is damaged";
/// Every file of an earlier version is also a valid one of this version.
const VERSION: u32 = 4;
/// The magic, the version and the header's length.
const PREAMBLE_BYTES: u64 = 8 + 4 + 8;
const CHECKSUM_BYTES: u64 = 8;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "arrays are written as they lie in memory"
);

/// The settings that decide a job's results, under the names that an error gives them.
pub type Identity = BTreeMap<String, String>;

/// A job's state between two stages.
pub trait Snapshot {
    /// Gives the small values, as a JSON object.
    fn content(&self) -> Result<Value>;
    /// Lists the large arrays, in pieces that are written one after the other.
    fn arrays(&self) -> Box<dyn Iterator<Item = &[u8]> + '_>;
}

#[derive(Serialize, Deserialize)]
pub struct CheckpointHeader {
    pub identity: Identity,
    #[serde(flatten)]
    pub content: Value,
}

impl CheckpointHeader {
    /// A setting that was added later is missing from earlier files, and counts as [`UNSET`] there.
    pub fn setting(&self, name: &str) -> &str {
        self.identity.get(name).map_or(UNSET, String::as_str)
    }
}

/// Streams the arrays, so that reading takes no more memory than the state itself.
pub struct ArrayReader {
    file: io::Take<BufReader<File>>,
}

impl ArrayReader {
    pub fn fill<T: Pod>(&mut self, values: &mut [T]) -> Result<()> {
        self.file
            .read_exact(bytemuck::cast_slice_mut(values))
            .context(DAMAGED)
    }

    /// Reads a matrix of a wave.
    pub fn matrix<T: Pod + Send + Sync>(
        &mut self,
        workspace: &Workspace,
        rows: usize,
        columns: usize,
    ) -> Result<Matrix<T>> {
        ensure!(
            (rows * columns * size_of::<T>()) as u64 <= self.bytes_left(),
            DAMAGED
        );
        let mut matrix = workspace.wave_matrix(rows, columns)?;
        for row in 0..rows {
            self.fill(matrix.row_mut(row))?;
        }
        Ok(matrix)
    }

    pub fn stream(&mut self, model: &Model, workspace: &Workspace, rows: usize) -> Result<Stream> {
        let mut matrices = vec![];
        for width in model.stream_widths() {
            matrices.push(self.matrix(workspace, rows, width)?);
        }
        Ok(Stream {
            residual: matrices.remove(0),
            shared: matrices,
        })
    }

    pub fn bytes_left(&self) -> u64 {
        self.file.limit()
    }
}

pub fn write<'a>(
    out: &mut dyn Write,
    header: &CheckpointHeader,
    arrays: impl Iterator<Item = &'a [u8]>,
) -> Result<()> {
    let header = serde_json::to_vec(header)?;
    let mut hashing = Hashing {
        out,
        hasher: Xxh3::new(),
    };
    hashing.write_all(MAGIC)?;
    hashing.write_u32::<LE>(VERSION)?;
    hashing.write_u64::<LE>(header.len() as u64)?;
    hashing.write_all(&header)?;
    for array in arrays {
        hashing.write_all(array)?;
    }
    Ok(hashing.out.write_u64::<LE>(hashing.hasher.digest())?)
}

/// Checks the whole file, and reads it up to the arrays.
pub fn open(path: &Path) -> Result<(CheckpointHeader, ArrayReader)> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
    let len = file.get_ref().metadata()?.len();
    ensure!(
        len >= PREAMBLE_BYTES + CHECKSUM_BYTES,
        "{DAMAGED}: it has only {len} bytes"
    );
    let mut magic = [0; 8];
    file.read_exact(&mut magic)?;
    ensure!(&magic == MAGIC, "{DAMAGED}, or not a checkpoint");
    let version = file.read_u32::<LE>()?;
    let header_bytes = file.read_u64::<LE>()?;

    file.rewind()?;
    let mut hashing = Hashing {
        out: &mut io::sink(),
        hasher: Xxh3::new(),
    };
    io::copy(&mut file.by_ref().take(len - CHECKSUM_BYTES), &mut hashing)?;
    ensure!(
        file.read_u64::<LE>()? == hashing.hasher.digest(),
        "{DAMAGED}: its checksum is wrong"
    );
    ensure!(
        (1..=VERSION).contains(&version),
        "it has format version {version}, and this program reads up to {VERSION}; upgrade it"
    );

    let body_bytes = len - PREAMBLE_BYTES - CHECKSUM_BYTES;
    let array_bytes = body_bytes.checked_sub(header_bytes).context(DAMAGED)?;
    file.seek(SeekFrom::Start(PREAMBLE_BYTES))?;
    let header = serde_json::from_reader(file.by_ref().take(header_bytes)).context(DAMAGED)?;
    Ok((
        header,
        ArrayReader {
            file: file.take(array_bytes),
        },
    ))
}

/// Reads the header alone, and checks nothing.
pub fn peek(path: &Path) -> Option<CheckpointHeader> {
    // Opening a named pipe would block.
    if !path.is_file() {
        return None;
    }
    let mut file = BufReader::new(File::open(path).ok()?);
    file.seek(SeekFrom::Start(PREAMBLE_BYTES - 8)).ok()?;
    let header_bytes = file.read_u64::<LE>().ok()?;
    serde_json::from_reader(file.take(header_bytes)).ok()
}

/// Passes bytes on, and keeps their checksum.
struct Hashing<'a> {
    out: &'a mut dyn Write,
    hasher: Xxh3,
}

impl Write for Hashing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
