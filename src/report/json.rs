//! Reports on disk.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::imatrix::Imatrix;
use crate::stats::{Report, SCHEMA_VERSION};
use crate::{atomic, foreign};

/// DeepSeek-V3's report is about 1 MiB.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// Reads a file up to one byte past the limit for a report.
pub(super) fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    foreign::read_start(path, MAX_FILE_BYTES + 1)
}

impl Report {
    /// Reads a report and checks it, so that its users need not.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::from_json(&read_bounded(path)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Reads one report, or merges those of several shards.
    pub fn read_all(paths: &[impl AsRef<Path>]) -> Result<Self> {
        if let [only] = paths {
            return Self::read(only.as_ref());
        }
        let reports = paths.iter().map(|path| Self::read(path.as_ref()));
        Self::merge(reports.collect::<Result<_>>()?)
    }

    /// Tells whether a file that starts with these bytes is a report as we write them.
    pub fn is_start_of_one(start: &[u8]) -> bool {
        let fields = start.strip_prefix(b"{").unwrap_or_default();
        fields.trim_ascii_start().starts_with(b"\"schema_version\"")
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            schema_version: Option<u64>,
        }

        let json = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
        if !json.trim_ascii_start().starts_with(b"{") {
            let kind = if Imatrix::is_start_of_one(&bytes[..bytes.len().min(4096)]) {
                Some("an importance matrix")
            } else if bytes.starts_with(b"GGUF") {
                Some("a GGUF file")
            } else {
                foreign::identify(bytes)
            };
            match kind {
                Some(kind) => bail!("it is {kind}, not a report written by --report"),
                None => bail!("it is not a report written by --report"),
            }
        }
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "it is larger than 64 MiB, the limit for a report"
        );
        // The version comes first, because a later schema may not parse as this one.
        let Versioned { schema_version } =
            serde_json::from_slice(json).context("its JSON is damaged")?;
        let version = schema_version.context("it is not a report written by --report")?;
        ensure!(
            version <= SCHEMA_VERSION.into(),
            "it has schema version {version}, and this program reads up to {SCHEMA_VERSION}: update lim-imatrix"
        );
        let mut report: Self = serde_json::from_slice(json).context("the report is damaged")?;
        report.validate().context("the report is damaged")?;
        // Releases up to 0.3.0 stored wrong sensitivities for a probe of several tensors.
        if report.probes.iter().any(|probe| probe.tensors.len() > 1) {
            report.derive_sensitivity();
        }
        Ok(report)
    }

    /// Replaces the file in one step.
    pub fn write(&self, path: &Path) -> Result<()> {
        atomic::replace(path, |out: &mut dyn Write| {
            serde_json::to_writer_pretty(&mut *out, self)?;
            Ok(writeln!(out)?)
        })?;
        // Checked after writing, so that one bad number does not lose a long run's other results.
        self.validate()
            .with_context(|| format!("{} was written, but cannot be read back", path.display()))
    }
}
