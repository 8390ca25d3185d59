//! The requests of the Hugging Face API that a download needs.

use std::fmt;
use std::fs;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Body, Proxy};

use super::{Event, Settings};

const MAX_ANSWER_BYTES: u64 = 32 << 20;
/// Of 1,000 files each. A repository may hold 100,000.
const MAX_PAGES: usize = 200;
const LISTING_RETRIES: u32 = 2;
/// The hub counts requests in windows of five minutes. A wait of much more than that is not worth sitting out.
const LONGEST_WAIT: Duration = Duration::from_secs(900);

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    repo: &'a str,
}

/// The files on a repository's main branch.
pub struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum TreeEntry {
    File(RemoteFile),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
pub struct RemoteFile {
    #[serde(rename = "path")]
    pub name: String,
    pub size: u64,
    #[serde(rename = "oid")]
    git_id: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    #[serde(rename = "oid")]
    sha256: String,
}

impl RemoteFile {
    /// Known for large files, which all models are.
    pub fn sha256(&self) -> Option<&str> {
        self.lfs.as_ref().map(|large| large.sha256.as_str())
    }

    /// The file's name among the cache's blobs.
    pub fn id(&self) -> &str {
        self.sha256().unwrap_or(&self.git_id)
    }

    /// A gated repository lists its files to anyone, but shows asterisks for their checksums.
    pub fn is_gated(&self) -> bool {
        self.sha256()
            .is_some_and(|sha256| sha256.bytes().all(|byte| byte == b'*'))
    }

    /// Both the id and the name become paths, which must stay inside the cache. A gated file is never written.
    fn is_safe(&self) -> bool {
        let is_plain = |part: &str| {
            !matches!(part, "" | "." | "..")
                && !part.contains(|c: char| c.is_control() || "\\:".contains(c))
        };
        (is_hash(self.id()) || self.is_gated()) && self.name.split('/').all(is_plain)
    }
}

/// A failure that another attempt may not have.
#[derive(Debug)]
pub struct Transient {
    cause: String,
    /// How long the server has asked us to wait.
    wait: Option<Duration>,
}

impl Transient {
    pub fn new(cause: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            wait: None,
        }
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.cause)
    }
}

impl std::error::Error for Transient {}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repo: &'a str) -> Result<Self> {
        let endpoint = settings.endpoint.parse::<Uri>().ok();
        let endpoint = endpoint.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let endpoint = endpoint
            .context("HF_ENDPOINT is not an address that starts with https:// or http://")?;
        ensure!(
            settings
                .token
                .iter()
                .flat_map(|token| token.bytes())
                .all(|byte| byte.is_ascii_graphic()),
            "the token in HF_TOKEN or from `hf auth login` has characters that no token has"
        );
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
        if let (Some(path), Some("https")) = (&settings.certificates, endpoint.scheme_str()) {
            let roots = read_certificates(path);
            tls = tls.root_certs(
                roots.with_context(|| format!("cannot use SSL_CERT_FILE {}", path.display()))?,
            );
        }
        let is_local = matches!(endpoint.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .user_agent(concat!("lim-imatrix/", env!("CARGO_PKG_VERSION")))
            // Ranges count stored bytes.
            .accept_encoding("identity")
            .http_status_as_error(false)
            // Renamed repositories redirect within the hub. The hosts of large files must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        Ok(Self {
            agent: config.build().into(),
            settings,
            repo,
        })
    }

    /// Waits after this many `failures` in a row, of which this is the last.
    pub fn wait(&self, failure: &Transient, failures: u32, progress: &mut dyn FnMut(Event)) {
        let own_pause = self.settings.pause * (1 << failures.saturating_sub(1));
        if let Some(wait) = failure.wait {
            progress(Event::Note(&format!(
                "{failure}; waiting {} s, as it asks",
                wait.as_secs()
            )));
        }
        // Our own pause comes on top, since the server's figure is rounded.
        std::thread::sleep(failure.wait.unwrap_or_default() + own_pause);
    }

    /// Unless it `is_patient`, gives up when the server asks for a wait.
    pub fn list(&self, is_patient: bool, progress: &mut dyn FnMut(Event)) -> Result<Listing> {
        for failures in 1..=LISTING_RETRIES {
            let outcome = self.list_once();
            match outcome
                .as_ref()
                .err()
                .and_then(|failure| failure.downcast_ref::<Transient>())
            {
                Some(failure) if is_patient || failure.wait.is_none() => {
                    self.wait(failure, failures, progress)
                }
                _ => return outcome,
            }
        }
        self.list_once()
    }

    pub fn explain_gate(&self) -> anyhow::Error {
        let Settings {
            endpoint, token, ..
        } = self.settings;
        let remedy = if token.is_some() {
            "check that the token is that account's"
        } else {
            "set HF_TOKEN"
        };
        anyhow!(
            "the repository is gated; ask for access at {endpoint}/{}, and {remedy}",
            self.repo
        )
    }

    fn list_once(&self) -> Result<Listing> {
        let api = format!("api/models/{}", self.repo);
        let Revision { sha: commit } =
            self.parse(self.get(&format!("{api}/revision/main"), None)?)?;
        ensure!(is_hash(&commit), "the main branch has no valid commit");
        let (mut files, mut query) = (vec![], "recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let page = self.get(&format!("{api}/tree/{commit}?{query}"), None)?;
            let next = query_of_next_page(&page);
            files.extend(
                self.parse::<Vec<TreeEntry>>(page)?
                    .into_iter()
                    .filter_map(|entry| match entry {
                        TreeEntry::File(file) if file.is_safe() => Some(file),
                        _ => None,
                    }),
            );
            let Some(next) = next else {
                return Ok(Listing { commit, files });
            };
            query = next;
        }
        bail!("its list of files does not end after {MAX_PAGES} pages")
    }

    fn parse<T: DeserializeOwned>(&self, response: Response<Body>) -> Result<T> {
        let json = response
            .into_body()
            .into_with_config()
            .limit(MAX_ANSWER_BYTES)
            .read_to_vec();
        serde_json::from_slice(&json.map_err(|error| self.explain(error))?).with_context(|| {
            format!(
                "{} does not answer as Hugging Face does",
                self.settings.endpoint
            )
        })
    }

    /// Asks for the next piece of a file from `offset` on, which must lie inside it. Returns the bytes that the
    /// answer covers, since a server may send them all.
    pub fn open(
        &self,
        commit: &str,
        file: &RemoteFile,
        offset: u64,
    ) -> Result<(Range<u64>, impl Read + use<>)> {
        let wanted = offset
            ..file
                .size
                .min(offset.saturating_add(self.settings.request_bytes));
        let path = format!("{}/resolve/{commit}/{}", self.repo, escape(&file.name));
        let response = self.get(&path, Some(wanted.clone()))?;
        let range = response
            .headers()
            .get("content-range")
            .and_then(|range| range.to_str().ok());
        let is_partial = response.status() == 206;
        ensure!(
            !is_partial
                || range.is_some_and(|range| range.starts_with(&format!("bytes {offset}-"))),
            "the server sent another part of the file than was asked for"
        );
        Ok((
            if is_partial { wanted } else { 0..file.size },
            response.into_body().into_reader(),
        ))
    }

    fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Response<Body>> {
        let Settings {
            endpoint, token, ..
        } = self.settings;
        let mut request = self.agent.get(format!("{endpoint}/{path}"));
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(Range { start, end }) = range {
            request = request.header("range", format!("bytes={start}-{}", end - 1));
        }
        let response = request.call().map_err(|error| self.explain(error))?;
        let answer = format!("{endpoint} answered {}", response.status());
        Err(match response.status().as_u16() {
            200 | 206 => return Ok(response),
            401 | 403 if token.is_some() => {
                anyhow!(
                    "{answer}; check the name, and that the token is valid and has been granted access"
                )
            }
            401 | 403 => {
                anyhow!("{answer}; check the name, and set HF_TOKEN if it is private or gated")
            }
            404 => anyhow!("{answer}; check the name"),
            408 | 429 | 500.. => match requested_wait(&response) {
                Some(wait) if wait > LONGEST_WAIT => {
                    anyhow!("{answer}; try again in {} s", wait.as_secs())
                }
                wait => Transient {
                    cause: answer,
                    wait,
                }
                .into(),
            },
            _ => anyhow!(answer),
        })
    }

    fn explain(&self, error: ureq::Error) -> anyhow::Error {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Timeout};
        let message = format!("no answer from {} ({error})", self.settings.endpoint);
        match error {
            _ if message.contains("certificate") => {
                anyhow!("{message}; SSL_CERT_FILE names the certificates to trust")
            }
            Io(error) if error.kind() == ErrorKind::InvalidData => anyhow!(message),
            Io(_) | Timeout(_) | HostNotFound | ConnectionFailed => Transient::new(message).into(),
            _ => anyhow!(message),
        }
    }
}

/// From a header such as `RateLimit: "api";r=0;t=55`, which says that no requests remain for 55 seconds, or else
/// from `Retry-After`.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    let header = |name: &str| response.headers().get(name)?.to_str().ok();
    let number = |limit: &str, key: &str| {
        limit
            .split(';')
            .find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok())
    };
    let limits = header("ratelimit").unwrap_or_default().split(',');
    let used_up = limits.filter(|limit| number(limit, "r=").unwrap_or(0) == 0);
    let seconds = used_up.filter_map(|limit| number(limit, "t=")).max();
    seconds
        .or_else(|| header("retry-after")?.trim().parse().ok())
        .map(Duration::from_secs)
}

/// Only the query is taken, because a mirror's links may lead to another host.
fn query_of_next_page(page: &Response<Body>) -> Option<String> {
    let mut links = page.headers().get("link")?.to_str().ok()?.split('<');
    let (address, _) = links
        .find(|link| link.contains("rel=\"next\""))?
        .split_once('>')?;
    Some(address.split_once('?')?.1.to_owned())
}

fn read_certificates(path: &Path) -> Result<RootCerts> {
    let mut certificates = vec![];
    for item in parse_pem(&fs::read(path)?) {
        if let PemItem::Certificate(certificate) = item? {
            certificates.push(certificate);
        }
    }
    ensure!(!certificates.is_empty(), "it holds no PEM certificate");
    Ok(RootCerts::new_with_certs(&certificates))
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn escape(name: &str) -> String {
    let escaped = name.bytes().map(|byte| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    });
    escaped.collect()
}
