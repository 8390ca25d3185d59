//! `lim-imatrix tokenize`: the token ids of a text.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::console;
use crate::gguf::Gguf;
use crate::text::{Text, TextSource, Tokenizer};

/// Print the token ids of a text
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("text").required(true))]
pub struct TokenizeArgs {
    /// GGUF model, or a file with only its vocabulary
    #[arg(short, long, value_name = "MODEL")]
    model: PathBuf,

    /// Text file, or - for standard input; several are joined
    #[arg(short, long, value_name = "FILE", group = "text")]
    file: Vec<PathBuf>,

    /// File whose bytes are taken as they are (also -bf)
    #[arg(long, value_name = "FILE", group = "text")]
    binary_file: Vec<PathBuf>,

    /// The text itself
    #[arg(
        short,
        long,
        value_name = "TEXT",
        group = "text",
        allow_hyphen_values = true
    )]
    prompt: Option<String>,

    /// Read control tokens such as <|im_start|> as tokens, not as plain text
    #[arg(long)]
    parse_special: bool,

    /// Process escapes: \n \r \t \' \" \\ \xHH
    #[arg(short, long)]
    escape: bool,

    /// Leave out the BOS token that the vocabulary adds
    #[arg(long)]
    no_bos: bool,
}

pub fn run(args: &TokenizeArgs, out: &mut dyn Write) -> Result<()> {
    let files = args.file.iter().cloned().map(TextSource::File);
    let binaries = args.binary_file.iter().cloned().map(TextSource::Binary);
    let sources: Vec<_> = files
        .chain(binaries)
        .chain(args.prompt.clone().map(TextSource::Prompt))
        .collect();
    // The text comes first, because its error is the one that explains swapped -m and -f.
    let text = Text::load(&sources, args.escape)?;
    let tokenizer = Tokenizer::from_metadata(&Gguf::open(&args.model)?.metadata)
        .with_context(|| format!("cannot use the vocabulary of {}", args.model.display()))?;
    let whole = text.prefix(usize::MAX)?;
    for warning in text.warnings.iter().chain(&whole.warnings) {
        console::warn(warning);
    }

    let mut ids = tokenizer.encode(&whole.bytes, args.parse_special);
    if !args.no_bos
        && let Some(bos) = tokenizer.bos()
    {
        ids.insert(0, bos);
    }
    let mut out = BufWriter::new(out);
    write!(out, "[")?;
    for (index, id) in ids.iter().enumerate() {
        let separator = if index == 0 { "" } else { ", " };
        write!(out, "{separator}{id}")?;
    }
    writeln!(out, "]")?;
    Ok(out.flush()?)
}
