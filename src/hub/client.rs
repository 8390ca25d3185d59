//! The requests of the Hugging Face API that a download needs, and which failures to retry.

use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use backon::{BlockingRetryable, ExponentialBuilder};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::{Agent, Body};

use super::listing::{Listing, RemoteFile, Revision, TreeEntry, is_hash};
use super::{Event, OnEvent, Settings, agent};

const ENCODED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const MAX_ANSWER_BYTES: u64 = 32 << 20;
/// A page lists 1,000 files, and a repository may hold 100,000.
const MAX_PAGES: usize = 200;
const LISTING_RETRIES: usize = 2;
/// The hub's rate limit has windows of five minutes, so a much longer wait is an error.
const LONGEST_WAIT: Duration = Duration::from_secs(900);

pub struct Client<'a> {
    agent: Agent,
    pub settings: &'a Settings,
    repo: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repo: &'a str) -> Result<Self> {
        let agent = agent::build(settings)?;
        if let Some(token) = &settings.token {
            ensure!(
                token.bytes().all(|byte| byte.is_ascii_graphic()),
                "the token in HF_TOKEN or from `hf auth login` has characters that no token has"
            );
        }
        Ok(Self {
            agent,
            settings,
            repo,
        })
    }

    /// Lists the main branch. Without `may_wait`, it gives up when the server asks for a wait.
    pub fn list(&self, may_wait: bool, progress: OnEvent) -> Result<Listing> {
        let attempt = || self.list_once();
        attempt
            .retry(pauses(self.settings.pause, LISTING_RETRIES))
            .when(|failure| match failure.downcast_ref::<Transient>() {
                Some(failure) => may_wait || failure.requested_wait.is_none(),
                None => false,
            })
            .notify(|failure, _| {
                if let Some(failure) = failure.downcast_ref::<Transient>() {
                    failure.wait_as_requested(progress);
                }
            })
            .call()
    }

    pub fn explain_gate(&self) -> anyhow::Error {
        let remedy = if self.settings.token.is_some() {
            "check that the token is that account's"
        } else {
            "set HF_TOKEN"
        };
        let address = format!("{}/{}", self.settings.endpoint, self.repo);
        anyhow!("the repository is gated; ask for access at {address}, and {remedy}")
    }

    fn list_once(&self) -> Result<Listing> {
        let api = format!("api/models/{}", self.repo);
        let answer = self.get(&format!("{api}/revision/main"), None)?;
        let commit = self.parse::<Revision>(answer)?.sha;
        ensure!(is_hash(&commit), "the main branch has no valid commit");
        let mut files = vec![];
        let mut query = "recursive=true".to_owned();
        for _ in 0..MAX_PAGES {
            let page = self.get(&format!("{api}/tree/{commit}?{query}"), None)?;
            let next = query_of_next_page(&page);
            for entry in self.parse::<Vec<TreeEntry>>(page)? {
                if let TreeEntry::File(file) = entry
                    && file.is_safe()
                {
                    files.push(file);
                }
            }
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
            .read_to_vec()
            .map_err(|error| self.explain_failure(error))?;
        let endpoint = &self.settings.endpoint;
        serde_json::from_slice(&json)
            .with_context(|| format!("{endpoint} does not answer as Hugging Face does"))
    }

    /// Requests the next piece of a file from `offset`, which must lie inside it. Also returns the
    /// byte range of the answer, which is the whole file if the server ignores ranges.
    pub fn open(
        &self,
        commit: &str,
        file: &RemoteFile,
        offset: u64,
    ) -> Result<(Range<u64>, impl Read + use<>)> {
        let end = offset
            .saturating_add(self.settings.request_bytes)
            .min(file.size);
        let name = utf8_percent_encode(&file.name, ENCODED_IN_PATHS);
        let path = format!("{}/resolve/{commit}/{name}", self.repo);
        let response = self.get(&path, Some(offset..end))?;
        let covered = if response.status() == 206 {
            let range = header(&response, "content-range").unwrap_or_default();
            ensure!(
                range.starts_with(&format!("bytes {offset}-")),
                "the server sent another part of the file than was asked for"
            );
            offset..end
        } else {
            0..file.size
        };
        Ok((covered, response.into_body().into_reader()))
    }

    fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Response<Body>> {
        let mut request = self.agent.get(format!("{}/{path}", self.settings.endpoint));
        if let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(Range { start, end }) = range {
            request = request.header("range", format!("bytes={start}-{}", end - 1));
        }
        let response = request
            .call()
            .map_err(|error| self.explain_failure(error))?;
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            _ => Err(self.explain_status(&response)),
        }
    }

    fn explain_status(&self, response: &Response<Body>) -> anyhow::Error {
        let answer = format!("{} answered {}", self.settings.endpoint, response.status());
        match response.status().as_u16() {
            401 | 403 if self.settings.token.is_some() => anyhow!(
                "{answer}; check the name, and that the token is valid and has been granted access"
            ),
            401 | 403 => {
                anyhow!("{answer}; check the name, and set HF_TOKEN if it is private or gated")
            }
            404 => anyhow!("{answer}; check the name"),
            408 | 429 | 500.. => match requested_wait(response) {
                Some(wait) if wait > LONGEST_WAIT => {
                    anyhow!("{answer}; try again in {} s", wait.as_secs())
                }
                requested_wait => anyhow::Error::new(Transient {
                    cause: answer,
                    requested_wait,
                }),
            },
            _ => anyhow!(answer),
        }
    }

    fn explain_failure(&self, error: ureq::Error) -> anyhow::Error {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Timeout};
        let message = format!("no answer from {} ({error})", self.settings.endpoint);
        if is_bad_certificate(&error) {
            return anyhow!("{message}; SSL_CERT_FILE names the certificates to trust");
        }
        match error {
            // A server that does not speak the protocol will not speak it the next time either.
            Io(error) if error.kind() == ErrorKind::InvalidData => anyhow!(message),
            Io(_) | Timeout(_) | HostNotFound | ConnectionFailed => Transient::new(message).into(),
            _ => anyhow!(message),
        }
    }
}

fn is_bad_certificate(error: &ureq::Error) -> bool {
    let tls_error = match error {
        ureq::Error::Rustls(error) => Some(error),
        // A failed handshake arrives wrapped in the error of the read or write that began it.
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    matches!(tls_error, Some(rustls::Error::InvalidCertificate(_)))
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// Reads a header such as `RateLimit: "api";r=0;t=55`, which says that no requests remain for 55
/// seconds, or else `Retry-After`.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    let number = |limit: &str, key: &str| {
        limit
            .split(';')
            .find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok())
    };
    let limits = header(response, "ratelimit").unwrap_or_default().split(',');
    let used_up = limits.filter(|limit| number(limit, "r=").unwrap_or(0) == 0);
    let seconds = match used_up.filter_map(|limit| number(limit, "t=")).max() {
        Some(seconds) => seconds,
        None => header(response, "retry-after")?.trim().parse().ok()?,
    };
    Some(Duration::from_secs(seconds))
}

/// Only the query is taken, because a mirror's links may lead to another host.
fn query_of_next_page(page: &Response<Body>) -> Option<String> {
    let mut links = header(page, "link")?.split('<');
    let (address, _) = links
        .find(|link| link.contains("rel=\"next\""))?
        .split_once('>')?;
    let (_, query) = address.split_once('?')?;
    Some(query.to_owned())
}

/// A failure that is worth a retry.
#[derive(Debug)]
pub struct Transient {
    pub cause: String,
    pub requested_wait: Option<Duration>,
}

impl Transient {
    pub fn new(cause: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            requested_wait: None,
        }
    }

    /// Sleeps for `requested_wait`. Callers add their own pause, since the server rounds its
    /// figure.
    pub fn wait_as_requested(&self, progress: OnEvent) {
        if let Some(wait) = self.requested_wait {
            let note = format!("{self}; waiting {} s, as it asks", wait.as_secs());
            progress(Event::Note(&note));
            thread::sleep(wait);
        }
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.cause)
    }
}

impl std::error::Error for Transient {}

/// Exponential backoff: one pause before each retry, each twice as long as the last.
pub fn pauses(first: Duration, retries: usize) -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_times(retries)
}

#[cfg(test)]
mod tests {
    use std::io;

    use rustls::CertificateError::UnknownIssuer;

    use super::*;

    #[test]
    fn only_a_bad_certificate_is_called_one() {
        let untrusted = rustls::Error::InvalidCertificate(UnknownIssuer);
        let in_handshake = io::Error::new(ErrorKind::InvalidData, untrusted.clone());
        assert!(is_bad_certificate(&in_handshake.into()));
        assert!(is_bad_certificate(&untrusted.into()));
        assert!(!is_bad_certificate(&io::Error::other("certificate").into()));
    }

    #[test]
    fn a_file_name_keeps_only_its_folders_and_plain_characters_in_an_address() {
        let encoded = utf8_percent_encode("a/é #?%+-_.~", ENCODED_IN_PATHS);
        assert_eq!(encoded.to_string(), "a/%C3%A9%20%23%3F%25%2B-_.~");
    }
}
