//! The checkpoint file: a JSON header, the large arrays in binary, and a checksum. docs/formats.md has the layout.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use byteorder::{LE, ReadBytesExt, WriteBytesExt};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::calibrate::flight::Flight;
use crate::calibrate::probes::ProbeWave;
use crate::calibrate::traces::traced_sites;
use crate::calibrate::{Job, ProbeResult, State, Totals};
use crate::kernels::Matrix;
use crate::model::{Damage, Model, Stream};

pub const MAGIC: &[u8; 8] = b"LIMCKPT\n";
/// Version 1 is version 2 without the lists of what was skipped.
const VERSION: u32 = 2;
const PREAMBLE_BYTES: u64 = 8 + 4 + 8;
const CHECKSUM_BYTES: u64 = 8;
const DAMAGED: &str = "it is damaged";

const _: () = assert!(
    cfg!(target_endian = "little"),
    "arrays are written as they lie in memory"
);

/// All that decides a job's results, by the name that an error gives it.
pub type Identity = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct Header {
    identity: Identity,
    /// The first tensor of each slot, in the order of the arrays.
    slots: Vec<String>,
    totals: Totals,
    probes: Vec<ProbeResult>,
    #[serde(default)]
    skipped_sequences: Vec<usize>,
    wave: Option<Wave>,
}

#[derive(Serialize, Deserialize)]
struct Wave {
    count: usize,
    layer: usize,
    rows: usize,
    /// Only for a wave of chunks.
    totals: Option<Totals>,
    damage: BTreeMap<String, Damage>,
}

fn slot_names(model: &Model) -> Vec<String> {
    model
        .slots
        .iter()
        .map(|slot| model.gguf.tensors()[slot.tensors[0]].name.clone())
        .collect()
}

pub fn write(
    out: &mut dyn Write,
    identity: &Identity,
    job: &Job,
    state: &State,
    flight: Option<&Flight>,
) -> Result<()> {
    let (tensors, has_totals) = (job.model.gguf.tensors(), !state.is_probing(job));
    let wave = flight.map(|flight| Wave {
        count: flight.count,
        layer: flight.layer,
        rows: flight.stream.residual.rows(),
        totals: has_totals.then(|| flight.totals.without_squares()),
        damage: flight
            .damage
            .iter()
            .map(|(&tensor, &damage)| (tensors[tensor].name.clone(), damage))
            .collect(),
    });
    let (identity, totals, probes) = (
        identity.clone(),
        state.totals.without_squares(),
        state.probes.clone(),
    );
    let (slots, skipped_sequences) = (slot_names(job.model), state.skipped_sequences.clone());
    let header = serde_json::to_vec(&Header {
        identity,
        slots,
        totals,
        probes,
        skipped_sequences,
        wave,
    })?;

    let mut out = Hashing {
        out,
        hasher: Xxh3::new(),
    };
    out.write_all(MAGIC)?;
    out.write_u32::<LE>(VERSION)?;
    out.write_u64::<LE>(header.len() as u64)?;
    out.write_all(&header)?;
    for squares in state
        .totals
        .squares
        .iter()
        .chain(flight.iter().flat_map(|flight| &flight.totals.squares))
    {
        out.write_all(bytemuck::cast_slice(&squares.counts))?;
        out.write_all(bytemuck::cast_slice(&squares.sums))?;
    }
    for matrix in flight
        .iter()
        .flat_map(|flight| flight.stream.matrices().chain(flight.traces.values()))
    {
        (0..matrix.rows())
            .try_for_each(|row| out.write_all(bytemuck::cast_slice(matrix.row(row))))?;
    }
    Ok(out.out.write_u64::<LE>(out.hasher.digest())?)
}

/// Streams the file, so that it takes no more memory than the state. An unfinished wave of more than `max_rows`
/// is left out, and the flag says so.
pub fn read(path: &Path, identity: &Identity, job: &Job, max_rows: usize) -> Result<(State, bool)> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
    let (header, array_bytes) = read_header(&mut file)?;
    for (name, ours) in identity {
        let theirs = header.identity.get(name).map_or("none", String::as_str);
        ensure!(
            ours == theirs,
            "it was made with a different {name} ({theirs:?}, not {ours:?})"
        );
    }
    let Header {
        slots,
        totals,
        probes,
        skipped_sequences,
        wave,
        ..
    } = header;
    let own_probes = job.probes.map_or(vec![], |set| {
        set.own.iter().map(|&index| &set.probes[index]).collect()
    });
    let fits = |(result, index): (&ProbeResult, usize)| {
        own_probes
            .get(index)
            .is_some_and(|probe| probe.tensors.len() == result.relative_errors.len())
    };
    ensure!(
        probes.iter().zip(0..).all(fits) && totals.chunks <= job.chunks.len(),
        DAMAGED
    );
    ensure!(
        totals
            .skipped
            .last()
            .is_none_or(|&chunk| chunk < job.chunks.len()),
        DAMAGED
    );
    let sequences = job.probes.map_or(0, |set| set.sequences.ranges.len());
    let leaves_some =
        |(earlier, &index): (usize, &usize)| earlier + index.clamp(1, sequences + 1) < sequences;
    ensure!(
        skipped_sequences.iter().enumerate().all(leaves_some),
        DAMAGED
    );

    let mut arrays = Arrays {
        file: file.take(array_bytes),
        job,
        slots,
    };
    let mut state = State {
        totals: arrays.totals(totals)?,
        probes,
        skipped_sequences,
        flight: None,
    };
    let is_left_out = wave.as_ref().is_some_and(|wave| wave.rows > max_rows);
    if let Some(wave) = wave.filter(|_| !is_left_out) {
        let final_rows = check_wave(&wave, &state, job).context(DAMAGED)?;
        if final_rows > max_rows {
            return Ok((state, true));
        }
        state.flight = Some(arrays.flight(wave)?);
    }
    ensure!(is_left_out || arrays.file.limit() == 0, DAMAGED);
    Ok((state, is_left_out))
}

/// Whose a checkpoint is and how far it got, from the header alone. `None` if that cannot be read.
pub fn peek(path: &Path) -> Option<(Identity, f64)> {
    // Opening a named pipe would block.
    if !path.is_file() {
        return None;
    }
    let mut file = BufReader::new(File::open(path).ok()?);
    file.seek(io::SeekFrom::Start(PREAMBLE_BYTES - 8)).ok()?;
    let header_bytes = file.read_u64::<LE>().ok()?;
    let Header {
        identity,
        totals,
        probes,
        wave,
        ..
    } = serde_json::from_reader(file.take(header_bytes)).ok()?;
    let in_flight = wave.map(|wave| (wave.count, wave.layer));
    Some((identity, progress(&totals, &probes, in_flight)))
}

/// A number that rises as a job goes on: its chunks and probes, with an unfinished wave's counted by its layer.
pub fn progress(totals: &Totals, probes: &[ProbeResult], in_flight: Option<(usize, usize)>) -> f64 {
    let (count, layer) = in_flight.unwrap_or_default();
    totals.chunks as f64
        + probes.len() as f64
        + count as f64 * layer as f64 / (totals.layers.len() + 1) as f64
}

/// Checks the whole file, and leaves it at the start of the arrays, whose size it returns.
fn read_header(file: &mut BufReader<File>) -> Result<(Header, u64)> {
    let len = file.get_ref().metadata()?.len();
    let mut magic = [0; 8];
    ensure!(
        len >= PREAMBLE_BYTES + CHECKSUM_BYTES,
        "{DAMAGED}: it has only {len} bytes"
    );
    file.read_exact(&mut magic)?;
    ensure!(&magic == MAGIC, "{DAMAGED}, or not a checkpoint");
    let (version, header_bytes) = (file.read_u32::<LE>()?, file.read_u64::<LE>()?);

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
    if !(1..=VERSION).contains(&version) {
        bail!(
            "it has format version {version}, and this program reads up to {VERSION}; upgrade it"
        );
    }
    let array_bytes = (len - PREAMBLE_BYTES - CHECKSUM_BYTES)
        .checked_sub(header_bytes)
        .context(DAMAGED)?;
    file.seek(io::SeekFrom::Start(PREAMBLE_BYTES))?;
    Ok((
        serde_json::from_reader(file.by_ref().take(header_bytes)).context(DAMAGED)?,
        array_bytes,
    ))
}

/// The rows that the wave has at its end, if it fits the job.
fn check_wave(wave: &Wave, state: &State, job: &Job) -> Option<usize> {
    let (layers, count) = (job.model.blocks.len(), wave.count);
    (count > 0 && wave.layer <= layers && wave.totals.is_some() != state.is_probing(job))
        .then_some(())?;
    if !state.is_probing(job) {
        let first = state.totals.chunks;
        let end = first
            .checked_add(count)
            .filter(|&end| end <= job.chunks.len())?;
        let rows: usize = state
            .totals
            .not_skipped(first..end)
            .map(|chunk| job.chunks[chunk].len())
            .sum();
        let skips_alike = wave.totals.as_ref()?.skipped == state.totals.skipped;
        return (rows > 0 && rows == wave.rows && skips_alike).then_some(rows);
    }
    let set = job
        .probes
        .filter(|set| count <= set.own.len() - state.probes.len())?;
    let set = set.without(&state.skipped_sequences);
    let rows_in = |layer| {
        ProbeWave::new(&set, state.probes.len(), count)
            .sequences_in(layer)
            .rows()
    };
    // The rows of this layer's probes may have been added already.
    [wave.layer.saturating_sub(1), wave.layer]
        .map(rows_in)
        .contains(&wave.rows)
        .then(|| rows_in(layers))
}

struct Arrays<'a> {
    file: io::Take<BufReader<File>>,
    job: &'a Job<'a>,
    slots: Vec<String>,
}

impl Arrays<'_> {
    fn totals(&mut self, header: Totals) -> Result<Totals> {
        let mut totals = Totals {
            squares: Totals::empty(self.job.model).squares,
            ..header
        };
        let mut unread: BTreeMap<_, _> = slot_names(self.job.model)
            .into_iter()
            .zip(&mut totals.squares)
            .collect();
        for name in &self.slots {
            let squares = unread.remove(name).context(DAMAGED)?;
            self.file
                .read_u64_into::<LE>(&mut squares.counts)
                .context(DAMAGED)?;
            self.file
                .read_f64_into::<LE>(&mut squares.sums)
                .context(DAMAGED)?;
            ensure!(squares.counts.iter().all(|&count| count < 1 << 50), DAMAGED);
        }
        ensure!(
            unread.is_empty() && totals.layers.len() == self.job.model.blocks.len(),
            DAMAGED
        );
        Ok(totals)
    }

    fn matrix(&mut self, rows: usize, columns: usize) -> Result<Matrix> {
        ensure!(
            (rows * columns * size_of::<f32>()) as u64 <= self.file.limit(),
            DAMAGED
        );
        let mut matrix = Matrix::new(rows, columns);
        (0..rows).try_for_each(|row| self.file.read_f32_into::<LE>(matrix.row_mut(row)))?;
        Ok(matrix)
    }

    fn flight(
        &mut self,
        Wave {
            count,
            layer,
            rows,
            totals,
            damage,
        }: Wave,
    ) -> Result<Flight> {
        let model = self.job.model;
        let traced_layer = layer
            .checked_sub(1)
            .filter(|_| totals.is_some() && self.job.input_cosines);
        let totals = totals
            .map(|totals| self.totals(totals))
            .transpose()?
            .unwrap_or_default();
        let mut shared = model
            .stream_widths()
            .map(|width| self.matrix(rows, width))
            .collect::<Result<Vec<_>>>()?;
        let stream = Stream {
            residual: shared.remove(0),
            shared,
        };
        let sites = traced_layer
            .into_iter()
            .flat_map(|layer| traced_sites(model, layer));
        let traces = sites
            .map(|(site, pairs)| Ok((site, self.matrix(rows, pairs)?)))
            .collect::<Result<_>>()?;
        let damage = damage
            .into_iter()
            .map(|(name, damage)| Some((model.gguf.index_of(&name)?, damage)));
        Ok(Flight {
            count,
            layer,
            stream,
            traces,
            totals,
            damage: damage.collect::<Option<_>>().context(DAMAGED)?,
        })
    }
}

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
