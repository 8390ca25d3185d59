//! A stand-in for Hugging Face on loopback: a hub that redirects downloads to a second host name.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub const REPO: &str = "owner/model-GGUF";
const PAGE_LEN: usize = 2;

/// What goes wrong with one download.
#[derive(Clone, Copy)]
pub enum Fault {
    CloseAfter(usize),
    StallAfter(usize),
    IgnoreRange,
    WrongRange,
    FlipByte,
    Status(u16),
    /// A 429 with this header.
    Limited(&'static str),
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub required_token: Option<&'static str>,
    /// A status and body in place of the commit.
    pub revision: Option<(u16, String)>,
    pub endless_pages: bool,
    /// Without this token, the list of files has no checksums.
    pub gate_token: Option<&'static str>,
    /// Headers of 429s, each of which answers one request for the commit.
    pub listing_limits: VecDeque<&'static str>,
    /// The storage refuses to send more than this in one answer.
    pub largest_answer: Option<usize>,
    pub faults: VecDeque<Fault>,
    pub requests: usize,
    /// The offset that each download asked for.
    pub offsets: Vec<usize>,
    pub storage_saw_token: bool,
    stalled: Vec<TcpStream>,
}

pub struct Mock {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

impl Mock {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State {
            commit: "a".repeat(40),
            files,
            ..State::default()
        }));
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A client may hang up.
                let _ = serve(stream, port, &shared);
            }
        });
        Self { port, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: TcpStream, port: u16, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let path = header("GET ")
        .unwrap_or_default()
        .trim_end_matches(" HTTP/1.1");
    let token = header("authorization: Bearer ");
    let state = &mut *state.lock().unwrap();
    state.requests += 1;
    let tree = format!("/api/models/{REPO}/tree/{}", state.commit);

    if let Some(name) = path.strip_prefix("/storage/") {
        state.storage_saw_token |= token.is_some();
        let name = name.replace("%20", " ").replace("%23", "#");
        let (first, last) = header("range: bytes=")
            .and_then(|range| range.split_once('-'))
            .unwrap_or_default();
        let end = last
            .parse()
            .map_or(state.files[&name].len(), |last: usize| last + 1);
        send_file(stream, state, &name, first.parse().unwrap_or(0)..end)
    } else if state
        .required_token
        .is_some_and(|required| token != Some(required))
    {
        send(&mut stream, 401, "", b"")
    } else if let Some(name) = path.strip_prefix(&format!("/{REPO}/resolve/{}/", state.commit)) {
        send(
            &mut stream,
            302,
            &format!("location: http://localhost:{port}/storage/{name}\r\n"),
            b"",
        )
    } else if path == format!("/api/models/{REPO}/revision/main") {
        if let Some(header) = state.listing_limits.pop_front() {
            return send(&mut stream, 429, &format!("{header}\r\n"), b"");
        }
        let (status, body) = state
            .revision
            .clone()
            .unwrap_or((200, json!({"sha": state.commit}).to_string()));
        send(&mut stream, status, "", body.as_bytes())
    } else if let Some(rest) = path.strip_prefix(&format!("{tree}?recursive=true")) {
        let page = rest
            .strip_prefix("&cursor=")
            .map_or(0, |page| page.parse().unwrap());
        let entries = tree_entries(
            state,
            state
                .gate_token
                .is_some_and(|required| token != Some(required)),
        );
        let mut pages = entries.chunks(PAGE_LEN).skip(page);
        let body = json!(pages.next().unwrap_or_default()).to_string();
        let next = format!(
            "http://localhost:{port}{tree}?recursive=true&cursor={}",
            page + 1
        );
        let more = state.endless_pages || pages.next().is_some();
        let link = if more {
            format!("link: <{next}>; rel=\"next\"\r\n")
        } else {
            String::new()
        };
        send(&mut stream, 200, &link, body.as_bytes())
    } else {
        send(&mut stream, 404, "", b"")
    }
}

fn tree_entries(state: &State, is_masked: bool) -> Vec<Value> {
    let files = state.files.iter().map(|(name, bytes)| {
        let (hash, size) = (sha256(bytes), bytes.len());
        let oid = if is_masked {
            "*".repeat(64)
        } else {
            hash.clone()
        };
        let lfs = name
            .ends_with(".gguf")
            .then(|| json!({"oid": oid, "size": size}));
        json!({"type": "file", "path": name, "size": size, "oid": hash[..40], "lfs": lfs})
    });
    [json!({"type": "directory", "path": "BF16"})]
        .into_iter()
        .chain(files)
        .collect()
}

fn send_file(
    mut stream: TcpStream,
    state: &mut State,
    name: &str,
    asked: Range<usize>,
) -> io::Result<()> {
    let Range {
        start: mut offset,
        mut end,
    } = asked;
    state.offsets.push(offset);
    if state
        .largest_answer
        .is_some_and(|largest| end - offset > largest)
    {
        return send(&mut stream, 400, "", b"");
    }
    let mut bytes = state.files[name].clone();
    let mut limit = usize::MAX;
    match state.faults.pop_front() {
        Some(Fault::Status(status)) => return send(&mut stream, status, "", b""),
        Some(Fault::Limited(header)) => {
            return send(&mut stream, 429, &format!("{header}\r\n"), b"");
        }
        Some(Fault::IgnoreRange) => (offset, end) = (0, bytes.len()),
        Some(Fault::WrongRange) => offset += 1,
        Some(Fault::FlipByte) => bytes[offset] ^= 1,
        Some(Fault::CloseAfter(len)) => limit = len,
        Some(Fault::StallAfter(len)) => {
            limit = len;
            state.stalled.push(stream.try_clone()?);
        }
        None => {}
    }
    let range = format!(
        "content-range: bytes {offset}-{}/{}\r\n",
        end - 1,
        bytes.len()
    );
    let (status, headers) = if end - offset < bytes.len() {
        (206, range.as_str())
    } else {
        (200, "")
    };
    let body = &bytes[offset..end];
    send_head(&mut stream, status, headers, body.len())?;
    stream.write_all(&body[..limit.min(body.len())])
}

fn send(stream: &mut TcpStream, status: u16, headers: &str, body: &[u8]) -> io::Result<()> {
    send_head(stream, status, headers, body.len())?;
    stream.write_all(body)
}

fn send_head(stream: &mut TcpStream, status: u16, headers: &str, len: usize) -> io::Result<()> {
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n"
    );
    stream.write_all(head.as_bytes())
}
