//! Fetches models from Hugging Face into the cache that its own client and llama.cpp use.

mod cache;
mod choose;
mod client;
mod download;
mod settings;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

pub use settings::Settings;

use cache::Cache;
use client::Client;

/// What a fetch has to tell the user while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// One line, such as the reason for a wait.
    Note(&'a str),
    /// Bytes of one file on disk so far. A resumed download starts above 0, and a failed one may go back.
    Bytes {
        file: &'a str,
        done: u64,
        total: u64,
    },
}

/// Fetches the GGUF model that `REPO[:QUANT]` names, or `file` in `REPO`. Returns its first shard.
pub fn fetch_model(
    spec: &str,
    file: Option<&str>,
    offline: bool,
    progress: &mut dyn FnMut(Event),
) -> Result<PathBuf> {
    let mut settings = Settings::from_env()?;
    settings.offline |= offline;
    settings.fetch_model(spec, file, progress)
}

impl Settings {
    /// See [`fetch_model`].
    pub fn fetch_model(
        &self,
        spec: &str,
        file: Option<&str>,
        progress: &mut dyn FnMut(Event),
    ) -> Result<PathBuf> {
        let (repo, quant) = spec.split_once(':').unwrap_or((spec, ""));
        let paths = self.fetch(repo, &|names| choose::model(names, quant, file), progress)?;
        if quant.is_empty() && file.is_none() {
            let name = paths[0].file_name().unwrap_or_default().display();
            progress(Event::Note(&format!(
                "chose {name}; name another as in -hf {repo}:BF16"
            )));
        }
        Ok(paths[0].clone())
    }

    /// Fetches files of one commit, and returns their paths in the same order.
    pub fn fetch_files(
        &self,
        repo: &str,
        files: &[&str],
        progress: &mut dyn FnMut(Event),
    ) -> Result<Vec<PathBuf>> {
        self.fetch(
            repo,
            &|names| {
                files
                    .iter()
                    .map(|file| choose::named(names, file))
                    .collect()
            },
            progress,
        )
    }

    fn fetch(
        &self,
        repo: &str,
        choose: Choice,
        progress: &mut dyn FnMut(Event),
    ) -> Result<Vec<PathBuf>> {
        check_repo_name(repo)?;
        let cache = Cache::of_repo(&self.cache, repo);
        if self.offline {
            let found = cache.find(choose);
            return found
                .with_context(|| format!("cannot take {repo} from {}", self.cache.display()));
        }
        let mut attempt = || {
            let client = Client::new(self, repo)?;
            let cached = cache.find(choose);
            let list_and_choose = |progress: &mut dyn FnMut(Event)| {
                let listing = client.list(cached.is_err(), progress)?;
                let names: Vec<_> = listing
                    .files
                    .iter()
                    .map(|file| file.name.as_str())
                    .collect();
                let chosen = choose(&names);
                if chosen
                    .iter()
                    .flatten()
                    .any(|&index| listing.files[index].is_gated())
                {
                    return Err(client.explain_gate());
                }
                Ok((listing, chosen))
            };
            let (listing, chosen) = match list_and_choose(progress) {
                Ok(found) => found,
                Err(failure) => {
                    let Ok(paths) = cached else { bail!(failure) };
                    progress(Event::Note(&format!(
                        "using the cached copy of {repo}, because: {failure:#}"
                    )));
                    return Ok(paths);
                }
            };
            let mut paths = vec![];
            for index in chosen? {
                let file = &listing.files[index];
                let fetched = download::fetch(&client, &cache, &listing.commit, file, progress);
                paths.push(fetched.with_context(|| file.name.clone())?);
            }
            // Last, so that a broken download never hides an older, whole copy.
            cache.set_current(&listing.commit);
            Ok(paths)
        };
        attempt().with_context(|| format!("cannot fetch {repo}"))
    }
}

/// Picks positions in a list of file names.
type Choice<'a> = &'a dyn Fn(&[&str]) -> Result<Vec<usize>>;

/// The name goes into addresses and folder names.
fn check_repo_name(repo: &str) -> Result<()> {
    let is_plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    ensure!(
        repo.split_once('/')
            .is_some_and(|(owner, name)| is_plain(owner) && is_plain(name)),
        "{repo:?} is not a Hugging Face repository: expected OWNER/NAME or OWNER/NAME:QUANT"
    );
    Ok(())
}
