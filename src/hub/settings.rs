//! The environment variables of Hugging Face's own client and of llama.cpp.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

/// Not `Debug`, because it holds the token.
#[derive(Clone)]
pub struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    /// A PEM file of the certificates to trust in place of the built-in ones.
    pub certificates: Option<PathBuf>,
    pub offline: bool,
    /// The longest wait for a connection, a read or a write.
    pub timeout: Duration,
    /// The pause before the first retry. It doubles for each further one.
    pub pause: Duration,
    /// The most bytes per request, because the hub refuses to send a huge file in one piece.
    pub request_bytes: u64,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| env::var_os(name), env::home_dir())
    }

    fn from_variables(
        variable: impl Fn(&str) -> Option<OsString>,
        home: Option<PathBuf>,
    ) -> Result<Self> {
        // Hugging Face's client expands `~` and `$NAME`, so people write them where no shell does.
        let expand = |value: OsString| {
            shellexpand::path::full_with_context_no_errors(&value, || home.clone(), &variable)
                .into_owned()
        };
        let path = |name: &str| variable(name).filter(|value| !value.is_empty()).map(expand);
        let trimmed = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let text = |name: &str| trimmed(&variable(name)?.to_string_lossy());

        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(home.as_ref()?.join(".cache")));
        let hf_home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let in_hf_home = |name| Some(hf_home.as_ref()?.join(name));
        let cache = path("LLAMA_CACHE")
            .or_else(|| path("HF_HUB_CACHE"))
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| in_hf_home("hub"))
            .context("there is no home folder; set HF_HOME")?;
        let endpoint = text("MODEL_ENDPOINT")
            .or_else(|| text("HF_ENDPOINT"))
            .unwrap_or_else(|| "https://huggingface.co".to_owned());
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| in_hf_home("token"))?;
            trimmed(&fs::read_to_string(file).ok()?)
        };
        let token = text("HF_TOKEN")
            .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(saved_token);
        let is_on = |value: Option<String>| {
            let word = value.unwrap_or_default().to_lowercase();
            matches!(word.as_str(), "1" | "true" | "yes" | "on")
        };
        // People set these to raise Hugging Face's default of 10 s, so they only raise ours.
        let timeout = ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"]
            .into_iter()
            .filter_map(|name| text(name)?.parse().ok())
            .fold(60, u32::max);
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.filter(|_| !is_on(text("HF_HUB_DISABLE_IMPLICIT_TOKEN"))),
            cache,
            certificates: ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
                .into_iter()
                .find_map(path),
            offline: is_on(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"))),
            timeout: Duration::from_secs(timeout.into()),
            pause: Duration::from_secs(1),
            request_bytes: 1 << 30,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn variables_rank_as_in_the_other_clients() {
        let home = tempfile::tempdir().unwrap();
        let with = |pairs: &[(&str, &str)]| {
            let variable = |name: &str| Some(pairs.iter().find(|pair| pair.0 == name)?.1.into());
            Settings::from_variables(variable, Some(home.path().into())).unwrap()
        };
        let plain = with(&[("HF_HOME", ""), ("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0")]);
        assert_eq!(plain.cache, home.path().join(".cache/huggingface/hub"));
        assert_eq!(
            (&*plain.endpoint, plain.token, plain.offline),
            ("https://huggingface.co", None, false)
        );

        let caches = [
            ("LLAMA_CACHE", "a"),
            ("HF_HUB_CACHE", "b"),
            ("HF_HOME", "c"),
            ("XDG_CACHE_HOME", "d"),
        ];
        for (skipped, expected) in ["a", "b", "c/hub", "d/huggingface/hub"].iter().enumerate() {
            assert_eq!(with(&caches[skipped..]).cache, Path::new(expected));
        }

        assert_eq!(with(&[("HF_HOME", "~/x")]).cache, home.path().join("x/hub"));
        assert_eq!(
            with(&[("HF_HUB_CACHE", "$DATA/$UNSET"), ("DATA", "/d")]).cache,
            Path::new("/d/$UNSET")
        );

        fs::create_dir_all(&plain.cache).unwrap();
        fs::write(plain.cache.with_file_name("token"), "saved\n").unwrap();
        assert_eq!(with(&[]).token.unwrap(), "saved");
        let set = with(&[
            ("HF_TOKEN", "given"),
            ("HF_ENDPOINT", "http://localhost:1/"),
            ("HF_HUB_OFFLINE", "True"),
            ("SSL_CERT_FILE", "ca.pem"),
        ]);
        assert_eq!(
            (&*set.endpoint, &*set.token.unwrap(), set.offline),
            ("http://localhost:1", "given", true)
        );
        assert_eq!(set.certificates.unwrap(), Path::new("ca.pem"));

        assert_eq!(with(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
        let older = with(&[
            ("HUGGING_FACE_HUB_TOKEN", "old"),
            ("TRANSFORMERS_OFFLINE", "1"),
            ("REQUESTS_CA_BUNDLE", "ca.pem"),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "300"),
        ]);
        assert_eq!(
            (
                &*older.token.unwrap(),
                older.offline,
                older.timeout.as_secs()
            ),
            ("old", true, 300)
        );
        assert_eq!(older.certificates.unwrap(), Path::new("ca.pem"));
    }
}
