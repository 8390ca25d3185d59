//! Finds the wanted files in the cache or on the hub, and downloads those that are missing.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::cache::Cache;
use super::choose::{self, Chooser};
use super::client::Client;
use super::download;
use super::event::Event;
use super::settings::Settings;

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
    /// Does what [`fetch_model`] does, with these settings in place of the environment's.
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
        let choose = |names: &[&str]| {
            files
                .iter()
                .map(|file| choose::named(names, file))
                .collect()
        };
        self.fetch(repo, &choose, progress)
    }

    fn fetch(
        &self,
        repo: &str,
        choose: Chooser,
        progress: &mut dyn FnMut(Event),
    ) -> Result<Vec<PathBuf>> {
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
        progress: &mut dyn FnMut(Event),
    ) -> Result<Vec<PathBuf>> {
        let client = Client::new(self, repo)?;
        let cached = cache.find(choose).ok();
        // A cached copy is better than a wait.
        let is_patient = cached.is_none();
        let listing = match client.list(is_patient, progress) {
            Ok(listing) => listing,
            Err(failure) => return fall_back(cached, repo, failure, progress),
        };

        let names: Vec<_> = listing
            .files
            .iter()
            .map(|file| file.name.as_str())
            .collect();
        let chosen = choose(&names)?;
        if chosen.iter().any(|&index| listing.files[index].is_gated()) {
            return fall_back(cached, repo, client.explain_gate(), progress);
        }

        let mut paths = vec![];
        for index in chosen {
            let file = &listing.files[index];
            let path = download::fetch(&client, cache, &listing.commit, file, progress)
                .with_context(|| file.name.clone())?;
            paths.push(path);
        }
        // This comes last, so that a broken download never hides an older, whole copy.
        cache.set_current(&listing.commit);
        Ok(paths)
    }
}

/// Turns the hub's failure into a note if the files are in the cache.
fn fall_back(
    cached: Option<Vec<PathBuf>>,
    repo: &str,
    failure: anyhow::Error,
    progress: &mut dyn FnMut(Event),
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
