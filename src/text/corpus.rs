//! A job's calibration data, the chunks that are cut from it, and samples of those.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::chat::{self, AnswerMarks, ModelTemplates};
use super::chunking::{ChunkOptions, chunks};
use super::dataset::{Dataset, RecordOptions};
use super::mixture::Mixture;
use super::reader::Text;
use super::source::TextSource;
use super::tokenizer::Tokenizer;
use crate::gguf::Metadata;

#[derive(Clone, Copy, Default)]
pub struct DataRequest<'a> {
    pub sources: &'a [TextSource],
    pub escapes: bool,
    pub datasets: &'a [PathBuf],
    pub text_fields: &'a [String],
    pub template_file: Option<&'a Path>,
    pub skips_bad_records: bool,
}

pub struct CalibrationData {
    /// The plain text, which has no sources if only data sets were given.
    pub text: Text,
    pub(super) datasets: Vec<Dataset>,
    pub(super) record_options: RecordOptions,
    /// All files that are read, which no output may replace.
    pub paths: Vec<PathBuf>,
}

impl CalibrationData {
    /// Finds the files. Records are read only as far as needed to recognise a file's format.
    pub fn load(request: &DataRequest) -> Result<Self> {
        let text = Text::load(request.sources, request.escapes)?;
        let names = request.text_fields.iter();
        let text_fields: Vec<_> = names.map(|name| name.trim().to_lowercase()).collect();
        let mut datasets = vec![];
        for path in request.datasets {
            let dataset = Dataset::open(path, &text_fields)
                .with_context(|| format!("cannot read the data set {}", path.display()))?;
            datasets.push(dataset);
        }
        let texts = request.sources.iter().filter_map(TextSource::path);
        let files = datasets.iter().flat_map(|dataset| &dataset.files);
        let files = files.map(|file| file.path.as_path());
        let paths = texts.chain(files).chain(request.template_file);
        Ok(Self {
            text,
            paths: paths.map(Path::to_owned).collect(),
            datasets,
            record_options: RecordOptions {
                text_fields,
                template: request.template_file.map(chat::read_template).transpose()?,
                skips_bad_records: request.skips_bad_records,
            },
        })
    }

    /// Finds how the template that renders the conversations marks an answer.
    pub fn answer_marks(
        &self,
        tokenizer: &Tokenizer,
        metadata: &Metadata,
        memory: usize,
    ) -> Result<AnswerMarks> {
        let source = self.record_options.template.as_deref();
        let templates = ModelTemplates::new(tokenizer, metadata, source, memory)?;
        AnswerMarks::new(&templates, tokenizer, metadata)
    }

    pub fn has_datasets(&self) -> bool {
        !self.datasets.is_empty()
    }
}

#[derive(Clone, Default)]
pub struct Corpus {
    pub chunks: Vec<Vec<u32>>,
    pub chunk_size: usize,
    /// Chunks of the text that were skipped before the job's first.
    pub skipped: usize,
    /// The text's first chunk, even if it is skipped.
    pub opening: Vec<u32>,
    pub bos: Option<u32>,
    pub vocabulary_len: usize,
    pub warnings: Vec<String>,
    /// Messages on which files and fields were chosen.
    pub notes: Vec<String>,
    /// Whether the chunks are mixed from data sets, so that each belongs to exactly one portion.
    pub is_mixed: bool,
    pub portions: Vec<Portion>,
}

/// The part of a corpus that comes from one source or data set.
#[derive(Clone)]
pub struct Portion {
    pub name: String,
    /// Indices of the chunks that hold some of its tokens.
    pub chunks: Vec<usize>,
}

impl Corpus {
    pub fn cut(
        data: &CalibrationData,
        tokenizer: &Tokenizer,
        metadata: &Metadata,
        options: &ChunkOptions,
    ) -> Result<Self> {
        let mut corpus = Self {
            chunk_size: options.chunk_size,
            skipped: options.skip,
            bos: tokenizer.bos(),
            vocabulary_len: tokenizer.vocab_len(),
            is_mixed: data.has_datasets(),
            ..Self::default()
        };
        if corpus.is_mixed {
            corpus.fill_from_mixture(Mixture::new(data, tokenizer, metadata, options)?, options)?;
        } else {
            corpus.fill_from_text(&data.text, tokenizer, options)?;
        }
        if corpus.is_mixed || options.split_on.is_some() {
            let warning = options.warning_about_few_tokens(&corpus.chunks);
            corpus.warnings.extend(warning);
        }
        Ok(corpus)
    }

    fn fill_from_text(
        &mut self,
        text: &Text,
        tokenizer: &Tokenizer,
        options: &ChunkOptions,
    ) -> Result<()> {
        let cut = chunks(tokenizer, text, options)?;
        self.chunks = cut.chunks;
        self.opening = cut.opening;
        self.warnings = [&text.warnings[..], &cut.warnings].concat();
        for (name, chunks) in text.names.iter().zip(cut.chunks_by_source) {
            self.portions.push(Portion {
                name: name.clone(),
                chunks: chunks.collect(),
            });
        }
        Ok(())
    }

    fn fill_from_mixture(&mut self, mut mixture: Mixture, options: &ChunkOptions) -> Result<()> {
        let taken = mixture.take_wanted(options)?;
        options.check_skip(taken.len())?;
        self.opening = taken[0].1.clone();
        for name in mixture.names() {
            self.portions.push(Portion {
                name: name.to_owned(),
                chunks: vec![],
            });
        }
        for (portion, chunk) in taken.into_iter().skip(options.skip) {
            self.portions[portion].chunks.push(self.chunks.len());
            self.chunks.push(chunk);
        }
        let remarks = mixture.finish()?;
        self.notes = remarks.notes;
        self.warnings = remarks.warnings;
        self.warnings.extend(options.shortfall(self.chunks.len()));
        for Portion { name, chunks } in &self.portions {
            if chunks.is_empty() {
                self.warnings
                    .push(format!("the chunks hold no token of {name}"));
            }
        }
        Ok(())
    }

    /// Copies all chunks but those at these ascending positions.
    pub fn without(&self, left_out: &[usize]) -> Self {
        let mut rest = self.clone();
        let kept = (0..)
            .zip(rest.chunks)
            .filter(|(chunk, _)| left_out.binary_search(chunk).is_err());
        rest.chunks = kept.map(|(_, ids)| ids).collect();
        for portion in &mut rest.portions {
            let moved = |chunk: &usize| Some(chunk - left_out.binary_search(chunk).err()?);
            portion.chunks = portion.chunks.iter().filter_map(moved).collect();
        }
        rest
    }

    /// Copies the chunks at these positions.
    pub fn only(&self, kept: &[usize]) -> Self {
        self.without(&Vec::from_iter(
            (0..self.chunks.len()).filter(|chunk| !kept.contains(chunk)),
        ))
    }

    /// Names the sources that these chunks hold tokens of.
    pub fn names_in(&self, chunks: impl Iterator<Item = usize>) -> Vec<String> {
        let chunks: BTreeSet<_> = chunks.collect();
        let overlaps = |portion: &&Portion| portion.chunks.iter().any(|own| chunks.contains(own));
        let portions = self.portions.iter().filter(overlaps);
        portions.map(|portion| portion.name.clone()).collect()
    }
}

/// A chunk, or a part of one, that may be drawn.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// The position of its chunk in the corpus.
    pub chunk: usize,
    pub tokens: usize,
}

/// The candidates of one text or data set.
#[derive(Clone, Default)]
struct Stratum {
    /// Indices into the list of all candidates.
    members: Vec<usize>,
    tokens: usize,
    draws: usize,
}

impl Corpus {
    /// Draws a stratified sample of up to `count` candidates, and returns their indices in ascending order.
    ///
    /// Each text or data set gets one draw, the largest first, and the rest in proportion to its tokens. Its draws are
    /// evenly spaced. Even spacing over the whole corpus could hit only one data set, because their chunks alternate.
    pub fn sample(&self, candidates: &[Candidate], count: usize) -> Vec<usize> {
        let mut portion_of = vec![0; self.chunks.len()];
        for (index, portion) in self.portions.iter().enumerate() {
            for &chunk in &portion.chunks {
                portion_of[chunk] = index;
            }
        }
        let mut strata = vec![Stratum::default(); self.portions.len().max(1)];
        for (index, candidate) in candidates.iter().enumerate() {
            let stratum = &mut strata[portion_of[candidate.chunk]];
            stratum.members.push(index);
            stratum.tokens += candidate.tokens;
        }

        for _ in 0..count {
            let open = strata.iter_mut().filter(|it| it.draws < it.members.len());
            // Sainte-Laguë apportionment, once each stratum has one draw.
            let next = open.max_by_key(|it| (it.draws == 0, it.tokens / (2 * it.draws + 1)));
            let Some(stratum) = next else { break };
            stratum.draws += 1;
        }
        let mut drawn = vec![];
        for Stratum { members, draws, .. } in strata {
            let middle_of_share = |draw| members[(2 * draw + 1) * members.len() / (2 * draws)];
            drawn.extend((0..draws).map(middle_of_share));
        }
        drawn.sort_unstable();
        drawn
    }
}
