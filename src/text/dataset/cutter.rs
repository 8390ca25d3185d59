//! Turns records into chunks.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::records::Record;
use crate::gguf::Metadata;
use crate::text::chat::{Conversation, ModelTemplates};
use crate::text::documents;
use crate::text::joined::Text;
use crate::text::options::ChunkOptions;
use crate::text::prefixes::too_long;
use crate::text::source::TextSource;
use crate::text::tokenizer::{Extent, Tokenizer};

/// A folder may have the same flaw in thousands of files.
const MOST_WARNINGS: usize = 10;

pub struct RecordCutter<'a> {
    tokenizer: &'a Tokenizer,
    metadata: &'a Metadata,
    options: ChunkOptions,
    template_source: Option<&'a str>,
    /// These are compiled for the first conversation, since a model that is given none needs no template.
    templates: Option<ModelTemplates>,
    skips_bad_records: bool,
    skipped_count: usize,
    first_skipped: Option<anyhow::Error>,
    warnings: Vec<String>,
}

/// A record as the model will see it.
struct RecordText {
    text: String,
    parse_special: bool,
}

impl<'a> RecordCutter<'a> {
    /// `template_source` replaces the chat template in the `metadata`.
    pub fn new(
        tokenizer: &'a Tokenizer,
        metadata: &'a Metadata,
        template_source: Option<&'a str>,
        options: ChunkOptions,
        skips_bad_records: bool,
    ) -> Self {
        Self {
            tokenizer,
            metadata,
            options,
            template_source,
            templates: None,
            skips_bad_records,
            skipped_count: 0,
            first_skipped: None,
            warnings: vec![],
        }
    }

    pub fn cut(&mut self, record: Record) -> Result<Vec<Vec<u32>>> {
        match record {
            Record::TextFile(path) => {
                self.cut_text(&Text::load(&[TextSource::File(path.to_owned())], false)?)
            }
            Record::Fields { place, value } => self.cut_fields(&value, place),
        }
    }

    pub fn cut_text(&mut self, text: &Text) -> Result<Vec<Vec<u32>>> {
        let cut = documents::cut_text(self.tokenizer, text, &self.options)?;
        self.warn(text.warnings.iter().cloned().chain(cut.warnings));
        Ok(cut.chunks)
    }

    fn cut_fields(&mut self, record: &Value, place: String) -> Result<Vec<Vec<u32>>> {
        // A missing or broken template is no record's fault, so it is never skipped.
        if self.templates.is_none() && Conversation::is_in(record) {
            let templates =
                ModelTemplates::new(self.tokenizer, self.metadata, self.template_source);
            self.templates = Some(templates?);
        }
        let RecordText {
            text,
            parse_special,
        } = match self.text_of(record).context(place) {
            Ok(text) => text,
            Err(error) if self.skips_bad_records => {
                self.skipped_count += 1;
                self.first_skipped.get_or_insert(error);
                return Ok(vec![]);
            }
            Err(error) => bail!("{error:#} (--skip-bad-records leaves such records out)"),
        };
        if text.trim().is_empty() {
            return Ok(vec![]);
        }
        let ChunkOptions {
            chunk_size, memory, ..
        } = self.options;
        let ids = self
            .tokenizer
            .encode_within(text.as_bytes(), Extent::Whole, parse_special, memory)
            .map_err(|_| too_long(memory))?;
        Ok(documents::cut_ids(self.tokenizer, &ids, chunk_size).collect())
    }

    fn text_of(&mut self, record: &Value) -> Result<RecordText> {
        if let Some(templates) = &self.templates
            && Conversation::is_in(record)
        {
            let conversation = Conversation::from_record(record)?;
            let template = templates.for_conversation(&conversation);
            let text = template.render(&conversation)?;
            self.warn(template.omissions(&conversation));
            return Ok(RecordText {
                text,
                parse_special: true,
            });
        }
        let text = match &record["text"] {
            Value::String(text) => text,
            Value::Null => bail!(
                "it has no messages, conversations or text{}",
                other_fields(record)
            ),
            _ => bail!("its text is not a string"),
        };
        self.warn(
            self.options
                .warning_about_control_tokens(self.tokenizer, text.as_bytes()),
        );
        Ok(RecordText {
            text: text.clone(),
            parse_special: self.options.parse_special,
        })
    }

    /// Keeps each warning once.
    pub fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            if self.warnings.len() < MOST_WARNINGS && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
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

    pub fn into_warnings(mut self) -> Vec<String> {
        self.warnings.extend(self.skipped_records());
        self.warnings
    }
}

fn other_fields(record: &Value) -> String {
    let fields = record.as_object().into_iter().flatten();
    let filled = fields.filter(|(_, value)| !value.is_null());
    let names: Vec<_> = filled.map(|(name, _)| name.as_str()).take(8).collect();
    match names.is_empty() {
        true => String::new(),
        false => format!(", only {}", names.join(", ")),
    }
}
