//! Chooses the files of a data set. A folder is read as records, as source code, or as other texts.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use ignore::WalkBuilder;

use super::records::{RecordFile, RecordFormat};
use super::splits::{DatasetCard, Split};
use crate::foreign;
use crate::text::encoding;
use crate::text::encoding::START_BYTES;
use crate::text::source::TextSource;

/// Build files. One at the top of a folder with code makes it a source tree, whatever records it holds.
const MANIFESTS: &str = "package.json Cargo.toml pyproject.toml setup.py go.mod pom.xml build.gradle \
    build.gradle.kts CMakeLists.txt composer.json Gemfile Package.swift";
const CODE_ENDINGS: &str = "c cc cpp cs css cu dart ex go h hpp hs java jl js jsx kt lua m mjs ml php pl py r rb rs \
    scala sh sql svelte swift ts tsx vue zig";
/// Folders of other people's code or of build products, which a tree without a `.gitignore` may have.
const FOREIGN_FOLDERS: &str = "node_modules __pycache__ site-packages __MACOSX";
/// Endings of generated text files.
const GENERATED_ENDINGS: &str = ".lock -lock.yaml go.sum .min.js .min.css .map .svg";
/// The names, without their endings, of files that describe a folder.
const DESCRIPTIONS: &str = "license licence copying notice citation changelog requirements";
const HUB_DESCRIPTIONS: &str = "dataset_info.json dataset_infos.json dataset_dict.json state.json";
/// Bytes of memory for reading a file's first records, to see whether it holds any.
const MEMORY_TO_LOOK: usize = 16 << 20;

pub struct Dataset {
    pub path: PathBuf,
    /// The name that outputs store, without folders.
    pub name: String,
    /// The files to read, sorted by path.
    pub files: Vec<DataFile>,
    /// A message on which of a folder's files were taken.
    pub note: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
pub struct DataFile {
    pub path: PathBuf,
    pub bytes: u64,
    /// Whether it is read as plain text even if it starts like JSON.
    pub is_text: bool,
}

/// Which `.gitignore` files a walk follows.
#[derive(Clone, Copy, PartialEq)]
enum Gitignore {
    None,
    Own,
    /// Those of the repository that the folder lies in.
    Repository,
}

struct Folder<'a> {
    root: PathBuf,
    card: Option<DatasetCard>,
    text_fields: &'a [String],
}

impl Dataset {
    pub fn open(path: &Path, text_fields: &[String]) -> Result<Self> {
        let source = TextSource::File(path.to_owned());
        let mut dataset = Self {
            path: path.to_owned(),
            name: source.name(),
            files: vec![],
            note: None,
            warnings: vec![],
        };
        if source.is_stdin() || !path.metadata()?.is_dir() {
            dataset.files.push(DataFile {
                path: path.to_owned(),
                bytes: path.metadata().map_or(0, |status| status.len()),
                is_text: false,
            });
            return Ok(dataset);
        }
        // A path such as `.` has no name of its own, and a snapshot in Hugging Face's cache has only a hash.
        let whole = path.canonicalize()?;
        let repository = whole
            .parent()
            .filter(|it| it.ends_with("snapshots"))
            .and_then(Path::parent);
        dataset.name = TextSource::File(repository.unwrap_or(&whole).to_owned()).name();

        let root = snapshot_in(path).unwrap_or(path.to_owned());
        let folder = Folder {
            card: DatasetCard::read(&root)?,
            root,
            text_fields,
        };
        // Large data files are often ignored by Git, so `.gitignore` is dropped if it leaves nothing or there is a
        // card.
        let (mut found, mut errors) = folder.walk(Gitignore::Own);
        if folder.card.is_some() || found.iter().all(is_description) {
            (found, errors) = folder.walk(Gitignore::None);
        }
        dataset.warnings = errors;
        let (kind, files) = folder.choose(&found)?;
        let taken: BTreeSet<_> = files.iter().map(|file| &file.path).collect();
        found.retain(|file| !taken.contains(&file.path));
        // The note lists only the first few, so licences and the like go last.
        found.sort_by_key(is_description);
        if files.is_empty() {
            match found.is_empty() {
                true => bail!("the folder holds no file with any content"),
                false => bail!(
                    "the folder holds no records or texts, only {}",
                    folder.list(&found)
                ),
            }
        }
        let mut note = format!("{} gives {kind}: {}", path.display(), folder.list(&files));
        if !found.is_empty() {
            note += &format!("; left out: {}", folder.list(&found));
        }
        dataset.note = Some(note);
        dataset.files = files;
        Ok(dataset)
    }
}

impl Folder<'_> {
    /// Gives the files to read, with a phrase for what they are.
    fn choose(&self, found: &[DataFile]) -> Result<(&'static str, Vec<DataFile>)> {
        let (mut records, mut texts): (Vec<_>, Vec<_>) =
            found.iter().cloned().partition(|file| !file.is_text);
        records.retain(|file| !is_description(file));
        texts.retain(is_readable_text);
        let has_code = self.card.is_none() && texts.iter().any(is_code);
        let has_manifest = MANIFESTS
            .split_whitespace()
            .any(|name| self.root.join(name).exists());
        if has_code && has_manifest {
            return Ok(("its source code", self.source_code(texts)));
        }

        let (mut usable, unusable): (Vec<_>, Vec<_>) = records
            .into_iter()
            .partition(|file| self.holds_records(file, has_code));
        let (plain, mut others): (Vec<_>, Vec<_>) = texts
            .iter()
            .filter(|file| !is_description(file))
            .cloned()
            .partition(|file| has_ending(file, "txt"));
        if self.card.is_some() {
            others.retain(|file| !is_code(file));
        }
        let is_training = |file: &DataFile| {
            let path = self.relative(file);
            path.iter().count() <= 2 && Split::of_path(path) == Split::Training
        };
        if usable.is_empty() {
            // Unusable records are read after all if they are clearly the data, so that the error says what they lack.
            let has_nothing_else = plain.is_empty() && others.is_empty();
            usable = unusable;
            let code_bytes = if has_code { bytes(&others) } else { 0 };
            usable.retain(|file| has_nothing_else || is_training(file) && file.bytes > code_bytes);
        }

        // Scripts beside records only prepare them, while a few records among much code are its test fixtures.
        let are_records_foremost = self.card.is_some()
            || usable.iter().any(is_training)
            || usable.len() >= others.len()
            || bytes(&usable) >= 10 * bytes(&others);
        if !usable.is_empty() && are_records_foremost {
            let is_arrow =
                |file: &DataFile| RecordFormat::of(&file.path) == Some(RecordFormat::Arrow);
            if !usable.iter().all(is_arrow) {
                usable.retain(|file| !is_arrow(file));
            }
            if self.card.is_none() {
                usable.extend(plain);
            }
            return self.training_split("its records", usable);
        }
        let prose = [plain, others].concat();
        // Texts count as splits only if every name has one, since `test` in an article's name means nothing.
        let has_splits = |files: &[DataFile]| {
            let splits: Vec<_> = files.iter().map(|it| self.split_by_name(it)).collect();
            splits.contains(&Split::Training)
                && splits.contains(&Split::HeldOut)
                && !splits.contains(&Split::Unnamed)
        };
        let without_code: Vec<_> = prose.iter().filter(|it| !is_code(it)).cloned().collect();
        if self.card.is_some() || has_splits(&without_code) {
            self.training_split("its texts", without_code)
        } else if has_code {
            Ok(("its source code", self.source_code(texts)))
        } else {
            Ok(("its texts", sorted(prose)))
        }
    }

    fn source_code(&self, mut files: Vec<DataFile>) -> Vec<DataFile> {
        files.retain(|file| {
            let name = name_of(file);
            let is_generated = GENERATED_ENDINGS.split(' ').any(|end| name.ends_with(end));
            let start = start_of(file);
            let is_data = foreign::is_json(&start) || is_binary(&start);
            !is_generated && !is_data && !is_description(file)
        });
        let (tracked, _) = self.walk(Gitignore::Repository);
        let tracked: BTreeSet<_> = tracked.into_iter().map(|file| file.path).collect();
        if files.iter().any(|file| tracked.contains(&file.path)) {
            files.retain(|file| tracked.contains(&file.path));
        }
        files
    }

    fn training_split(
        &self,
        kind: &'static str,
        files: Vec<DataFile>,
    ) -> Result<(&'static str, Vec<DataFile>)> {
        let by_card = |file: &DataFile| self.card.as_ref()?.split_of(self.relative(file));
        // The card may list none of the files, if only a configuration other than the default was downloaded.
        let splits: Vec<_> = match files.iter().any(|file| by_card(file).is_some()) {
            true => files.iter().map(by_card).collect(),
            false => files
                .iter()
                .map(|file| Some(self.split_by_name(file)))
                .collect(),
        };
        let has = |split| splits.contains(&Some(split));
        // A file with `train` in its name excludes the others only if the folder looks like a data set with splits.
        let is_divided = has(Split::HeldOut) || self.root.join("README.md").exists();
        let (kind, wanted): (_, &[_]) = match has(Split::Training) && is_divided {
            true => ("its training split", &[Split::Training]),
            false => (kind, &[Split::Training, Split::Unnamed]),
        };
        let mut taken = vec![];
        for (file, split) in files.iter().zip(&splits) {
            if split.is_some_and(|split| wanted.contains(&split)) {
                taken.push(file.clone());
            }
        }
        if taken.is_empty() && !files.is_empty() {
            bail!(
                "the folder has no training split, only {}; to use a test or validation split, name its file",
                self.list(&files)
            );
        }
        Ok((kind, sorted(taken)))
    }

    /// Whether a file holds records. JSON and CSV may also be settings or figures, so beside code they need a known
    /// field.
    fn holds_records(&self, file: &DataFile, is_beside_code: bool) -> bool {
        if !matches!(
            RecordFormat::of(&file.path),
            Some(RecordFormat::Json | RecordFormat::Table(_))
        ) {
            return true;
        }
        let look = || -> Result<bool> {
            let Some(mut records) = RecordFile::open(&file.path, self.text_fields, MEMORY_TO_LOOK)?
            else {
                return Ok(false);
            };
            let Some(first) = records.next_value()?.transpose()? else {
                return Ok(false);
            };
            Ok(records.choice.knows(&first)
                || !is_beside_code
                    && (first.is_array() || records.next_value()?.is_some())
                    && records.choice.content_of(first).is_ok())
        };
        // A damaged file is kept if it is likely to be data, so that reading it reports the damage.
        look().unwrap_or(!is_beside_code || self.split_by_name(file) == Split::Training)
    }

    /// Lists the files that are neither hidden nor empty, and a warning for each that cannot be reached.
    fn walk(&self, gitignore: Gitignore) -> (Vec<DataFile>, Vec<String>) {
        let is_in_repository = gitignore == Gitignore::Repository;
        let walk = WalkBuilder::new(&self.root)
            // The user's own settings of Git would make the chunks differ between machines.
            .standard_filters(false)
            .hidden(true)
            .git_ignore(gitignore != Gitignore::None)
            .parents(is_in_repository)
            .require_git(is_in_repository)
            // Hugging Face's cache holds links to the files.
            .follow_links(true)
            .filter_entry(|entry| {
                !FOREIGN_FOLDERS
                    .split(' ')
                    .any(|name| entry.file_name() == name)
            })
            .sort_by_file_name(Ord::cmp)
            .build();
        let mut files = vec![];
        let mut warnings = vec![];
        for entry in walk {
            match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
                Ok((status, path)) if status.is_file() && status.len() > 0 => {
                    files.push(DataFile {
                        is_text: RecordFormat::of(&path).is_none(),
                        path,
                        bytes: status.len(),
                    })
                }
                Ok(_) => {}
                Err(error) => warnings.push(format!("left out of the data set: {error}")),
            }
        }
        (files, warnings)
    }

    fn split_by_name(&self, file: &DataFile) -> Split {
        Split::of_path(self.relative(file))
    }

    fn relative<'f>(&self, file: &'f DataFile) -> &'f Path {
        file.path.strip_prefix(&self.root).unwrap_or(&file.path)
    }

    fn list(&self, files: &[DataFile]) -> String {
        const SHOWN: usize = 3;
        let shown = files.iter().take(SHOWN);
        let names: Vec<_> = shown
            .map(|file| self.relative(file).to_string_lossy())
            .collect();
        match files.len().saturating_sub(SHOWN) {
            0 => names.join(", "),
            more => format!("{} and {more} more", names.join(", ")),
        }
    }
}

/// Finds the current snapshot in a repository's folder of Hugging Face's cache.
fn snapshot_in(folder: &Path) -> Option<PathBuf> {
    let snapshots = folder.join("snapshots");
    if !folder.join("blobs").is_dir() {
        return None;
    }
    match fs::read_to_string(folder.join("refs/main")) {
        Ok(commit) => Some(snapshots.join(commit.trim())),
        Err(_) => fs::read_dir(snapshots)
            .ok()?
            .flatten()
            .map(|it| it.path())
            .min(),
    }
}

fn sorted(mut files: Vec<DataFile>) -> Vec<DataFile> {
    files.sort_by(|a, b| a.path.cmp(&b.path));
    files
}

fn bytes(files: &[DataFile]) -> u64 {
    files.iter().map(|file| file.bytes).sum()
}

fn name_of(file: &DataFile) -> String {
    let name = file.path.file_name().unwrap_or_default();
    name.to_string_lossy().to_lowercase()
}

fn has_ending(file: &DataFile, endings: &str) -> bool {
    let own = file.path.extension().unwrap_or_default();
    endings
        .split_whitespace()
        .any(|ending| own.eq_ignore_ascii_case(ending))
}

fn is_code(file: &DataFile) -> bool {
    has_ending(file, CODE_ENDINGS)
}

fn is_description(file: &DataFile) -> bool {
    let name = name_of(file);
    let stem = name.split('.').next().unwrap_or_default();
    let is_variant = ["readme", "license-"]
        .iter()
        .any(|start| stem.starts_with(start));
    let is_named_so = is_variant || DESCRIPTIONS.split(' ').any(|known| stem == known);
    HUB_DESCRIPTIONS.split(' ').any(|known| name == known)
        || file.is_text && !is_code(file) && is_named_so
}

/// A `.txt` file always counts, so that a binary one gives an error instead of being left out.
fn is_readable_text(file: &DataFile) -> bool {
    has_ending(file, "txt") || !is_binary(&start_of(file))
}

fn is_binary(start: &[u8]) -> bool {
    foreign::identify(start).is_some()
        || encoding::check_start(start).is_err()
        || encoding::is_binary(start)
}

/// Ignores errors, which are reported when the file itself is read.
fn start_of(file: &DataFile) -> Vec<u8> {
    let mut start = vec![];
    let _ =
        File::open(&file.path).and_then(|it| it.take(START_BYTES as u64).read_to_end(&mut start));
    start
}
