//! `lim-imatrix tokenize`: the token ids of a text, or of each record and document.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::console;
use super::flags::DataFlags;
use crate::gguf::{Gguf, Metadata};
use crate::text::{CalibrationData, ChunkOptions, Mixture, Tokenizer};

/// Print the token ids of a text, or a line of them for each record
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  lim-imatrix tokenize -m model.gguf -p 'Hello, world'")]
pub struct TokenizeArgs {
    /// GGUF model, or a file with only its vocabulary
    #[arg(short, long, value_name = "MODEL")]
    model: PathBuf,

    #[command(flatten)]
    data: DataFlags,

    /// Leave out the BOS token that the vocabulary adds
    #[arg(long)]
    no_bos: bool,
}

pub fn run(args: &TokenizeArgs, out: &mut dyn Write) -> Result<()> {
    // The text comes first, because its error is the one that explains swapped -m and -f.
    let data = CalibrationData::load(&args.data.request()?)?;
    let metadata = &Gguf::open(&args.model)?.metadata;
    let tokenizer = Tokenizer::from_metadata(metadata)
        .with_context(|| format!("cannot use the vocabulary of {}", args.model.display()))?;
    let options = args.data.unchunked();
    let mut printer = IdPrinter {
        tokenizer: &tokenizer,
        options: &options,
        skipped_ids: usize::from(args.no_bos && tokenizer.bos().is_some()),
        out: BufWriter::new(out),
    };
    let warnings = if data.has_datasets() || options.split_on.is_some() {
        printer.print_documents(&data, metadata)?
    } else {
        printer.print_text(&data)?
    };
    printer.out.flush()?;
    for warning in warnings {
        console::warn(&warning);
    }
    Ok(())
}

/// Prints lines of ids. Its methods return the warnings about what they print.
struct IdPrinter<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a ChunkOptions,
    /// Ids left out at the start of each line.
    skipped_ids: usize,
    out: BufWriter<&'a mut dyn Write>,
}

impl IdPrinter<'_> {
    fn print_text(&mut self, data: &CalibrationData) -> Result<Vec<String>> {
        let whole = data.text.prefix(usize::MAX)?;
        let mut ids = self
            .tokenizer
            .encode(&whole.bytes, self.options.parse_special);
        ids.splice(..0, self.tokenizer.bos());
        self.print(&ids)?;
        let mut warnings = [&data.text.warnings[..], &whole.warnings].concat();
        warnings.extend(
            self.options
                .warning_about_control_tokens(self.tokenizer, &whole.bytes),
        );
        Ok(warnings)
    }

    fn print_documents(
        &mut self,
        data: &CalibrationData,
        metadata: &Metadata,
    ) -> Result<Vec<String>> {
        let mut mixture = Mixture::new(data, self.tokenizer, metadata, self.options)?;
        while let Some((_, ids)) = mixture.next_chunk()? {
            self.print(&ids)?;
        }
        let remarks = mixture.finish()?;
        for note in &remarks.notes {
            console::note(note);
        }
        Ok(remarks.warnings)
    }

    fn print(&mut self, ids: &[u32]) -> Result<()> {
        write!(self.out, "[")?;
        for (index, id) in ids[self.skipped_ids..].iter().enumerate() {
            let separator = if index == 0 { "" } else { ", " };
            write!(self.out, "{separator}{id}")?;
        }
        Ok(writeln!(self.out, "]")?)
    }
}
