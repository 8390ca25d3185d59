//! Flags that name the calibration text and cut it into chunks.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::values::{self, Unsettable};
use crate::cli::Usage;
use crate::text::{ChunkOptions, DataRequest, Marker, TextSource};

#[derive(Args, Clone, Debug)]
pub struct TextFlags {
    #[command(flatten)]
    pub data: DataFlags,
    /// Tokens in a chunk; 0 is the model's training length
    #[arg(short, long, value_name = "N", default_value = "512", value_parser = values::chunk_length)]
    pub ctx_size: Unsettable<usize>,
    /// Use at most N chunks; -1 is all
    #[arg(long, value_name = "N", default_value = "-1", value_parser = values::chunk_limit)]
    pub chunks: Unsettable<usize>,
    /// Skip the first N chunks
    #[arg(
        long = "chunk",
        alias = "from-chunk",
        value_name = "N",
        default_value_t = 0
    )]
    pub from_chunk: usize,
}

/// What is read, and how it becomes tokens.
#[derive(Args, Clone, Debug)]
pub struct DataFlags {
    #[command(flatten)]
    sources: TextSources,
    /// Conversations or texts: JSON Lines, JSON, CSV, Parquet, or a folder. Several are mixed evenly
    #[arg(long = "dataset", value_name = "PATH")]
    datasets: Vec<PathBuf>,
    /// The field of the records that holds the text or the messages. Several are joined
    #[arg(long = "text-field", value_name = "NAME", requires = "datasets")]
    text_fields: Vec<String>,
    /// A Jinja template for the conversations, in place of the model's
    #[arg(
        long,
        value_name = "FILE",
        requires = "datasets",
        hide_short_help = true
    )]
    chat_template_file: Option<PathBuf>,
    /// Leave out a record that cannot be read or that the template refuses, and go on
    #[arg(long, requires = "datasets", hide_short_help = true)]
    skip_bad_records: bool,
    /// Start a new chunk at each document that STRING marks
    #[arg(long, value_name = "STRING", value_parser = NonEmptyStringValueParser::new())]
    split_on: Option<String>,
    /// Split as --split-on does, and drop STRING
    #[arg(long, value_name = "STRING", value_parser = NonEmptyStringValueParser::new())]
    #[arg(conflicts_with = "split_on", hide_short_help = true)]
    separator: Option<String>,
    /// Read control tokens such as <|im_start|> as tokens, not as text
    #[arg(long)]
    parse_special: bool,
    /// Read \n, \r, \t, \', \", \\ and \xHH in the text as escapes
    #[arg(short, long, overrides_with = "no_escape", hide_short_help = true)]
    escape: bool,
    /// Leave backslashes as they are (the default)
    #[arg(long, hide_short_help = true)]
    no_escape: bool,
}

impl TextFlags {
    /// Returns the chunk size that another program's `.dat` file is taken to have, where no model
    /// settles `-c 0`.
    pub fn chunk_size_of_dat(&self) -> u32 {
        self.ctx_size.unwrap_or(512) as u32
    }
}

impl DataFlags {
    /// The parts of the text are in the order of the command line.
    pub fn request(&self) -> Result<DataRequest<'_>, Usage> {
        if self.is_empty() {
            return Err(Usage(
                "there is no text; name a file with -f or --dataset".into(),
            ));
        }
        Ok(DataRequest {
            sources: &self.sources.0,
            escapes: self.escape,
            datasets: &self.datasets,
            text_fields: &self.text_fields,
            template_file: self.chat_template_file.as_deref(),
            skips_bad_records: self.skip_bad_records,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.sources.0.is_empty() && self.datasets.is_empty()
    }

    /// The options that tokenize all of the data, and cut it only where a document starts.
    pub fn unchunked(&self) -> ChunkOptions {
        let dropped = self.separator.clone().map(Marker::Dropped);
        ChunkOptions {
            chunk_size: usize::MAX,
            skip: 0,
            limit: None,
            parse_special: self.parse_special,
            split_on: self.split_on.clone().map(Marker::Kept).or(dropped),
            memory: usize::MAX,
        }
    }
}

/// The values of `-f`, `-bf` and `-p`. The parser is not derived, because the derived form loses the order
/// between different flags.
#[derive(Clone, Debug)]
pub struct TextSources(pub Vec<TextSource>);

impl Args for TextSources {
    fn augment_args(command: Command) -> Command {
        let files = |name: &'static str| {
            let flag = Arg::new(name).long(name).value_name("FILE");
            flag.value_parser(value_parser!(PathBuf))
                .action(ArgAction::Append)
        };
        let prompt = Arg::new("prompt")
            .short('p')
            .long("prompt")
            .value_name("TEXT");
        command.args([
            files("file")
                .short('f')
                .help("The text; - is standard input. Several are joined in order"),
            files("binary-file")
                .help("The same, with the bytes taken as they are")
                .hide_short_help(true),
            prompt
                .value_parser(value_parser!(OsString))
                .help("The text itself")
                .hide_short_help(true),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TextSources {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |id| {
            let places = matches.indices_of(id).into_iter().flatten();
            places.zip(matches.get_raw(id).into_iter().flatten())
        };
        let mut sources = vec![];
        for (place, path) in given("file") {
            sources.push((place, TextSource::File(path.into())));
        }
        for (place, path) in given("binary-file") {
            sources.push((place, TextSource::Binary(path.into())));
        }
        for (place, text) in given("prompt") {
            sources.push((place, TextSource::Prompt(text.to_string_lossy().into())));
        }
        sources.sort_by_key(|&(place, _)| place);
        Ok(Self(
            sources.into_iter().map(|(_, source)| source).collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
