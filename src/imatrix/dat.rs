//! The `.dat` format, and the extension after its trailer that makes merging exact.
//!
//! ```text
//! entries    their number; for each its name, its calls and its values (mean × calls, as f32)
//! trailer    the number of chunks, the last dataset
//! extension  LIMIMATX, its version, the chunk size, two fingerprints, the provenance, from version 3
//!            the layers' scores, all datasets; for each entry its true counts as u64
//! ```
//!
//! Other integers have 32 bits, all are little-endian, and a text or a list starts with its length.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use byteorder::{LittleEndian, WriteBytesExt};

use super::files::{EXTENSION_VERSION, VERSION_WITHOUT_SCORES, check_extension_version};
use super::{Entry, Imatrix, Provenance, StoredScores, stored};
use crate::foreign;
use crate::gguf::{ByteReader, Mapping};

const EXTENSION_MAGIC: &[u8; 8] = b"LIMIMATX";
const MAX_ENTRIES: u32 = 1 << 17;
const MAX_NAME_BYTES: usize = 1024;
/// The other programs read every integer as signed.
const MAX_INTEGER: u32 = i32::MAX as u32;

pub fn write(imatrix: &Imatrix, out: &mut dyn Write) -> Result<()> {
    let chunk_size = imatrix.chunk_size.max(1);
    write_len(imatrix.entries.len(), out)?;
    for (name, entry) in &imatrix.entries {
        let most_tokens = entry.counts.iter().max();
        let calls = most_tokens.map_or(1, |count| count.div_ceil(chunk_size.into()));
        // The quantizers divide in `f32`, which holds whole numbers up to 2^24.
        let calls = calls.clamp(1, stored::multiplier_limit(entry).min(1 << 24)) as u32;
        write_text(name, out)?;
        out.write_u32::<LittleEndian>(calls)?;
        write_len(entry.sums.len(), out)?;
        let floor = stored::floor(entry);
        for (sums, count) in entry.blocks() {
            let values = stored::encode(sums, count, calls.into(), floor);
            out.write_all(&values.flat_map(f32::to_le_bytes).collect::<Vec<_>>())?;
        }
    }
    let datasets = imatrix.dataset_names();
    out.write_u32::<LittleEndian>(imatrix.chunk_count.min(MAX_INTEGER))?;
    write_text(datasets.last().unwrap_or(&""), out)?;

    let scores = imatrix.scores.to_json();
    let version = match scores {
        Some(_) => EXTENSION_VERSION,
        None => VERSION_WITHOUT_SCORES,
    };
    out.write_all(EXTENSION_MAGIC)?;
    out.write_u32::<LittleEndian>(version)?;
    out.write_u32::<LittleEndian>(chunk_size)?;
    write_text(imatrix.model.lineage.as_deref().unwrap_or_default(), out)?;
    write_text(imatrix.model.norms.as_deref().unwrap_or_default(), out)?;
    write_text(&imatrix.provenance.to_json()?, out)?;
    if let Some(scores) = scores {
        write_text(&scores, out)?;
    }
    write_len(datasets.len(), out)?;
    for name in datasets {
        write_text(name, out)?;
    }
    for entry in imatrix.entries.values() {
        write_len(entry.counts.len(), out)?;
        for &count in &entry.counts {
            out.write_u64::<LittleEndian>(count)?;
        }
    }
    Ok(())
}

fn write_len(len: usize, out: &mut dyn Write) -> Result<()> {
    let len = i32::try_from(len).context("an entry is too large for the .dat format")?;
    Ok(out.write_i32::<LittleEndian>(len)?)
}

fn write_text(text: &str, out: &mut dyn Write) -> Result<()> {
    write_len(text.len(), out)?;
    Ok(out.write_all(text.as_bytes())?)
}

/// An entry as the file has it.
struct DatEntry<'a> {
    name: &'a str,
    calls: u32,
    values: &'a [u8],
}

impl<'a> DatEntry<'a> {
    fn read(input: &mut ByteReader<'a>) -> Result<Self> {
        Ok(Self {
            name: read_name(input)?,
            // Without a positive number of calls, the quantizers take the values as means.
            calls: (input.u32()? as i32).max(1) as u32,
            values: read_list(input, 4)?,
        })
    }

    /// Turns the stored values back into sums over `counts` tokens.
    fn decode(&self, counts: Vec<u64>) -> Result<Entry> {
        let mut entry = Entry::new(stored::floats(self.values), counts);
        entry.check_shape(self.name)?;
        for (values, count) in entry.blocks_mut() {
            stored::decode(values, *count, self.calls.into());
        }
        Ok(entry)
    }
}

/// The format has no signature, so this looks for a count of entries followed by a name.
pub fn is_start_of_one(start: &[u8]) -> bool {
    let mut input = ByteReader(start);
    let entries = input.u32().unwrap_or(0);
    (1..=MAX_ENTRIES).contains(&entries) && read_name(&mut input).is_ok()
}

/// Reads all but the entries.
pub fn read_description(file: &Mapping) -> Result<Imatrix> {
    let mut input = ByteReader(file.bytes());
    for _ in 0..input.u32()? {
        DatEntry::read(&mut input)?;
        // Reading a name maps a whole large page, which would count against the memory limit.
        file.release();
    }
    let mut imatrix = Imatrix::default();
    read_trailer(&mut input, &mut imatrix)?;
    read_start_of_extension(&mut input, &mut imatrix)?;
    Ok(imatrix)
}

pub fn read(file: &[u8], assumed_chunk_size: u32) -> Result<Imatrix> {
    let mut input = ByteReader(file);
    if let Some(kind) = foreign::identify(file) {
        bail!("it is {kind}, not an importance matrix");
    }
    ensure!(
        is_start_of_one(file),
        "it is not an importance matrix in either of llama.cpp's formats (.dat or GGUF)"
    );
    let records = (0..input.u32()?)
        .map(|_| DatEntry::read(&mut input))
        .collect::<Result<Vec<_>>>()?;

    let mut imatrix = Imatrix {
        chunk_size: assumed_chunk_size,
        ..Imatrix::default()
    };
    read_trailer(&mut input, &mut imatrix)?;
    // Old files have no trailer, and ik_llama.cpp writes 0 there after a merge.
    if !(1..=MAX_INTEGER).contains(&imatrix.chunk_count) {
        imatrix.chunk_count = records.iter().map(|record| record.calls).max().unwrap_or(1);
    }
    let extended = read_start_of_extension(&mut input, &mut imatrix)?;

    for record in records {
        let counts = if extended {
            let (counts, _) = read_list(&mut input, 8)?.as_chunks();
            counts.iter().copied().map(u64::from_le_bytes).collect()
        } else {
            vec![u64::from(record.calls) * u64::from(assumed_chunk_size)]
        };
        let name = record.name;
        let entry = record.decode(counts)?;
        ensure!(
            imatrix.entries.insert(name.to_owned(), entry).is_none(),
            "entry {name} appears twice"
        );
    }
    Ok(imatrix)
}

fn read_trailer(input: &mut ByteReader, imatrix: &mut Imatrix) -> Result<()> {
    if !input.0.is_empty() {
        imatrix.chunk_count = input.u32()?;
        imatrix.datasets.extend(read_text(input)?);
    }
    Ok(())
}

/// Reads up to the counts, and returns whether there is an extension. Ignores other programs'
/// additions.
fn read_start_of_extension(input: &mut ByteReader, imatrix: &mut Imatrix) -> Result<bool> {
    let start = &input.0[..input.0.len().min(EXTENSION_MAGIC.len())];
    if start.is_empty() || !EXTENSION_MAGIC.starts_with(start) {
        return Ok(false);
    }
    input.take(EXTENSION_MAGIC.len() as u64)?;
    let version = input.u32()?;
    check_extension_version(version as usize)?;
    imatrix.chunk_size = input.u32()?;
    ensure!(
        imatrix.chunk_size > 0,
        "its chunk size is 0, so the file is damaged"
    );
    imatrix.model.lineage = read_text(input)?;
    if version >= 2 {
        imatrix.model.norms = read_text(input)?;
        imatrix.provenance = Provenance::from_json(&read_text(input)?.unwrap_or_default())?;
    }
    if version >= 3 {
        imatrix.scores = StoredScores::from_json(&read_text(input)?.unwrap_or_default())?;
    }
    imatrix.datasets.clear();
    for _ in 0..input.u32()? {
        imatrix.datasets.extend(read_text(input)?);
    }
    Ok(true)
}

/// Reads a number of items, and then that many items.
fn read_list<'a>(input: &mut ByteReader<'a>, item_bytes: u64) -> Result<&'a [u8]> {
    let items = input.u32()?;
    input.take(u64::from(items) * item_bytes)
}

/// Returns `None` for an empty text.
fn read_text(input: &mut ByteReader) -> Result<Option<String>> {
    let text = String::from_utf8_lossy(read_list(input, 1)?);
    Ok((!text.is_empty()).then(|| text.into_owned()))
}

fn read_name<'a>(input: &mut ByteReader<'a>) -> Result<&'a str> {
    let name = str::from_utf8(read_list(input, 1)?).unwrap_or_default();
    // Names end up in messages and tables.
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
        "an entry's name is not printable text, so the file is damaged"
    );
    Ok(name)
}
