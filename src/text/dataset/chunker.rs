//! Turns records into chunks, and collects notes and warnings about them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::fields::RecordContent;
use super::folder::DataFile;
use super::records::RecordFile;
use crate::gguf::Metadata;
use crate::text::chat::{ModelTemplates, Omissions, StepLimit};
use crate::text::chunking::ChunkOptions;
use crate::text::documents;
use crate::text::reader::Text;
use crate::text::source::TextSource;
use crate::text::tokenizer::Tokenizer;

/// Notes, or warnings, per run. A folder may have the same flaw in thousands of files.
const MAX_REMARKS: usize = 10;
/// The value of `endless_runs` at which a template is given up.
const MAX_ENDLESS_RUNS: isize = 3;

/// How the records of data sets are read.
pub struct RecordOptions {
    /// The names of `--text-field`, in lower case.
    pub text_fields: Vec<String>,
    /// The source of a chat template that replaces the model's.
    pub template: Option<String>,
    pub skips_bad_records: bool,
}

pub struct RecordChunker<'a> {
    tokenizer: &'a Tokenizer,
    metadata: &'a Metadata,
    options: ChunkOptions,
    record_options: &'a RecordOptions,
    /// The chat templates, compiled at the first conversation, since other data need none.
    templates: Option<ModelTemplates>,
    /// Renderings that ran out of fuel, minus those that succeeded.
    endless_runs: isize,
    /// The names of `--text-field` that some record had.
    seen_fields: BTreeSet<String>,
    omissions: Omissions,
    skipped_count: usize,
    first_skipped: Option<anyhow::Error>,
    remarks: Remarks,
}

/// Messages for the user about the data.
#[derive(Default)]
pub struct Remarks {
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Default)]
pub struct RecordChunks {
    pub chunks: Vec<Vec<u32>>,
    /// Whether a short chunk may be packed together with other texts.
    pub is_packed: bool,
    pub has_line_end: bool,
}

impl<'a> RecordChunker<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        metadata: &'a Metadata,
        options: ChunkOptions,
        record_options: &'a RecordOptions,
    ) -> Self {
        Self {
            tokenizer,
            metadata,
            options,
            record_options,
            templates: None,
            endless_runs: 0,
            seen_fields: BTreeSet::new(),
            omissions: Omissions::default(),
            skipped_count: 0,
            first_skipped: None,
            remarks: Remarks::default(),
        }
    }

    pub fn chunk_size(&self) -> usize {
        self.options.chunk_size
    }

    /// Whether each record is one chunk of any length, as `tokenize` prints them.
    pub fn keeps_records_whole(&self) -> bool {
        self.options.chunk_size == usize::MAX
    }

    pub fn with_bos(&self, ids: &[u32]) -> Vec<u32> {
        [self.tokenizer.bos().as_slice(), ids].concat()
    }

    pub fn line_end(&self) -> Option<u32> {
        // SentencePiece may put a space in front.
        self.tokenizer.encode(b"\n", false).pop()
    }

    /// Opens a file of records, or gives `None` for a plain text.
    pub fn open(&self, file: &DataFile) -> Result<Option<RecordFile<'a>>> {
        match file.is_text {
            true => Ok(None),
            false => RecordFile::open(
                &file.path,
                &self.record_options.text_fields,
                self.options.memory,
            ),
        }
    }

    /// Cuts at least `limit` chunks of a text file, if it has them. With `first_chunk`, they start there and wrap around.
    pub fn cut_file(
        &mut self,
        path: &Path,
        limit: usize,
        first_chunk: Option<usize>,
    ) -> Result<RecordChunks> {
        let text = Text::load(&[TextSource::File(path.to_owned())], false)?;
        let mut options = self.options_for(limit);
        if first_chunk.is_some() {
            options.limit = None;
        }
        let mut chunks = self.cut_text(&text, &options)?;
        let first = first_chunk.unwrap_or(0) % chunks.len().max(1);
        chunks.rotate_left(first);
        Ok(RecordChunks {
            is_packed: options.split_on.is_none() && self.is_packed(&chunks),
            has_line_end: false,
            chunks,
        })
    }

    /// Cuts up to `limit` chunks of a file's next record. Its omissions are counted only if it `is_new`, and not read
    /// again.
    pub fn cut_next(
        &mut self,
        file: &mut RecordFile,
        limit: usize,
        is_new: bool,
    ) -> Result<Option<RecordChunks>> {
        let Some(record) = file.next_value()? else {
            return Ok(None);
        };
        if let Some(sole) = &file.choice.sole {
            add_once(
                &mut self.remarks.notes,
                format!("records are read from their only text field, {sole}"),
            );
        }
        if let Ok(record) = &record {
            self.seen_fields
                .extend(file.choice.named_in(record).cloned());
        }
        let content = match record.and_then(|record| file.choice.content_of(record)) {
            Ok(content) => content,
            Err(error) => return self.skip(error.context(file.place())),
        };
        let conversation = match content {
            RecordContent::Text(text) => return self.cut_string(text, false, limit).map(Some),
            RecordContent::Exchange(exchange) if !self.has_template() => {
                let note =
                    "the model has no chat template, so prompts and answers are read as plain text";
                add_once(&mut self.remarks.notes, note.into());
                return self
                    .cut_string(exchange.plain_text(), false, limit)
                    .map(Some);
            }
            RecordContent::Conversation(conversation) | RecordContent::Exchange(conversation) => {
                conversation
            }
        };
        // A missing or broken template is no record's fault, so it is never skipped.
        let templates = match &mut self.templates {
            Some(templates) => templates,
            none => {
                let source = self.record_options.template.as_deref();
                none.insert(ModelTemplates::new(
                    self.tokenizer,
                    self.metadata,
                    source,
                    self.options.memory,
                )?)
            }
        };
        let template = templates.for_conversation(&conversation);
        let text = match template.render(&conversation).with_context(|| file.place()) {
            Ok(rendered) if is_new => {
                self.endless_runs -= 1;
                self.omissions.add(rendered.omissions);
                rendered.text
            }
            Ok(rendered) => rendered.text,
            Err(error) => {
                let steps = error.downcast_ref::<StepLimit>();
                self.endless_runs += isize::from(steps.is_some());
                // Which records are skipped must not depend on the memory.
                let lacks_memory = steps.is_some_and(|steps| steps.is_set_by_memory());
                if lacks_memory || self.endless_runs >= MAX_ENDLESS_RUNS {
                    return Err(error);
                }
                return self.skip(error);
            }
        };
        self.cut_string(text, true, limit).map(Some)
    }

    fn has_template(&self) -> bool {
        self.record_options.template.is_some() || ModelTemplates::is_in(self.metadata)
    }

    fn skip(&mut self, error: anyhow::Error) -> Result<Option<RecordChunks>> {
        if !self.record_options.skips_bad_records {
            bail!("{error:#} (--skip-bad-records leaves such records out)");
        }
        self.skipped_count += 1;
        self.first_skipped.get_or_insert(error);
        Ok(Some(RecordChunks::default()))
    }

    fn cut_string(
        &mut self,
        text: String,
        is_conversation: bool,
        limit: usize,
    ) -> Result<RecordChunks> {
        if text.trim().is_empty() {
            return Ok(RecordChunks::default());
        }
        let options = ChunkOptions {
            parse_special: is_conversation || self.options.parse_special,
            split_on: None,
            ..self.options_for(limit)
        };
        let has_line_end = text.ends_with('\n');
        let text = Text::load(&[TextSource::Prompt(text)], false)?;
        let chunks = self.cut_text(&text, &options)?;
        Ok(RecordChunks {
            is_packed: !is_conversation && self.is_packed(&chunks),
            has_line_end,
            chunks,
        })
    }

    /// A text that opens with a control token is a conversation that has been through a template already.
    fn is_packed(&self, chunks: &[Vec<u32>]) -> bool {
        let bos_len = usize::from(self.tokenizer.bos().is_some());
        let first = chunks.first().and_then(|chunk| chunk.get(bos_len));
        let is_rendered =
            self.options.parse_special && first.is_some_and(|&id| self.tokenizer.is_control(id));
        !is_rendered && !self.keeps_records_whole()
    }

    fn options_for(&self, limit: usize) -> ChunkOptions {
        ChunkOptions {
            skip: 0,
            limit: Some(limit.min(self.options.wanted())),
            ..self.options.clone()
        }
    }

    pub fn cut_text(&mut self, text: &Text, options: &ChunkOptions) -> Result<Vec<Vec<u32>>> {
        let cut = documents::cut_text(self.tokenizer, text, options)?;
        self.warn(text.warnings.iter().cloned().chain(cut.warnings));
        Ok(cut.chunks)
    }

    pub fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            add_once(&mut self.remarks.warnings, warning);
        }
    }

    /// Says how many records were left out, and why the first was.
    pub fn skipped_records(&self) -> Option<String> {
        let first = self.first_skipped.as_ref()?;
        Some(format!(
            "bad records left out: {}; the first is {first:#}",
            self.skipped_count
        ))
    }

    /// Fails if no record had one of the `--text-field` names, which is then probably misspelt.
    pub fn finish(mut self) -> Result<Remarks> {
        let mut fields = self.record_options.text_fields.iter();
        if let Some(unseen) = fields.find(|&name| !self.seen_fields.contains(name)) {
            bail!("--text-field names {unseen}, but no record that was read has such a field");
        }
        self.remarks.warnings.extend(self.omissions.warnings());
        self.remarks.warnings.extend(self.skipped_records());
        Ok(self.remarks)
    }
}

fn add_once(remarks: &mut Vec<String>, remark: String) {
    if remarks.len() < MAX_REMARKS && !remarks.contains(&remark) {
        remarks.push(remark);
    }
}
