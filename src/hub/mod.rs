//! Fetches models from Hugging Face into the cache that its own client and llama.cpp use.

mod agent;
mod cache;
mod choose;
mod client;
mod download;
mod listing;
mod settings;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::cache::Cache;
use self::choose::Chooser;
use self::client::Client;
use self::listing::Listing;
pub use self::settings::Settings;

/// Progress of a fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// One line of text, such as the reason for a wait.
    Note(&'a str),
    /// Bytes of one file on disk. `done` starts above 0 on resuming, and may fall after a failure.
    Bytes {
        file: &'a str,
        done: u64,
        total: u64,
    },
}

type OnEvent<'a> = &'a mut dyn FnMut(Event);

/// Fetches the GGUF model that `REPO[:QUANT]` names, or `file` in `REPO`. Returns its first shard.
pub fn fetch_model(
    spec: &str,
    file: Option<&str>,
    offline: bool,
    progress: OnEvent,
) -> Result<PathBuf> {
    let mut settings = Settings::from_env()?;
    settings.offline |= offline;
    settings.fetch_model(spec, file, progress)
}

impl Settings {
    /// Does what [`fetch_model`] does, with these settings in place of the environment's.
    pub fn fetch_model(
        &self,
        spec: &str,
        file: Option<&str>,
        progress: OnEvent,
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
        progress: OnEvent,
    ) -> Result<Vec<PathBuf>> {
        let choose = |names: &[&str]| files.iter().map(|it| choose::named(names, it)).collect();
        self.fetch(repo, &choose, progress)
    }

    fn fetch(&self, repo: &str, choose: Chooser, progress: OnEvent) -> Result<Vec<PathBuf>> {
        check_repo_name(repo)?;
        let cache = Cache::of_repo(&self.cache, repo);
        if self.offline {
            cache
                .find(choose)
                .with_context(|| format!("cannot take {repo} from {}", self.cache.display()))
        } else {
            self.fetch_online(repo, &cache, choose, progress)
                .with_context(|| format!("cannot fetch {repo}"))
        }
    }

    fn fetch_online(
        &self,
        repo: &str,
        cache: &Cache,
        choose: Chooser,
        progress: OnEvent,
    ) -> Result<Vec<PathBuf>> {
        let client = Client::new(self, repo)?;
        let cached = cache.find(choose).ok();
        // With a cached copy at hand, a rate limit is not worth waiting out.
        let Listing { commit, files } = match client.list(cached.is_none(), progress) {
            Ok(listing) => listing,
            Err(failure) => return fall_back(cached, repo, failure, progress),
        };
        let names: Vec<_> = files.iter().map(|file| file.name.as_str()).collect();
        let chosen = choose(&names)?;
        if chosen.iter().any(|&index| files[index].is_gated()) {
            return fall_back(cached, repo, client.explain_gate(), progress);
        }

        let mut paths = vec![];
        for index in chosen {
            let file = &files[index];
            let path = download::fetch(&client, cache, &commit, file, progress)
                .with_context(|| file.name.clone())?;
            paths.push(path);
        }
        // This comes last, so that a broken download never hides an older, whole copy.
        cache.set_current(&commit);
        Ok(paths)
    }
}

/// Turns the hub's failure into a note if the files are in the cache.
fn fall_back(
    cached: Option<Vec<PathBuf>>,
    repo: &str,
    failure: anyhow::Error,
    progress: OnEvent,
) -> Result<Vec<PathBuf>> {
    let Some(paths) = cached else {
        return Err(failure);
    };
    let note = format!("using the cached copy of {repo}, because: {failure:#}");
    progress(Event::Note(&note));
    Ok(paths)
}

/// The name goes into addresses and folder names.
fn check_repo_name(repo: &str) -> Result<()> {
    let is_letter = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_plain = |part: &str| {
        part.starts_with(is_letter) && part.chars().all(|c| is_letter(c) || ".-".contains(c))
    };
    ensure!(
        repo.split_once('/')
            .is_some_and(|(owner, name)| is_plain(owner) && is_plain(name)),
        "{repo:?} is not a Hugging Face repository: expected OWNER/NAME or OWNER/NAME:QUANT"
    );
    Ok(())
}
