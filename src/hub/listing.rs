//! A repository's commit and files, as the hub lists them.

use serde::Deserialize;

/// The files on a repository's main branch.
pub struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Deserialize)]
pub struct Revision {
    pub sha: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum TreeEntry {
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
    /// The hub gives a checksum only for large files, which all models are.
    pub fn sha256(&self) -> Option<&str> {
        self.lfs.as_ref().map(|large| large.sha256.as_str())
    }

    /// The name of the file's blob in the cache.
    pub fn id(&self) -> &str {
        self.sha256().unwrap_or(&self.git_id)
    }

    /// A gated repository lists its files to anyone, but shows asterisks for their checksums.
    pub fn is_gated(&self) -> bool {
        self.sha256()
            .is_some_and(|sha256| sha256.bytes().all(|byte| byte == b'*'))
    }

    /// Whether the id and the name, as paths, stay inside the cache. A gated file is never written.
    pub fn is_safe(&self) -> bool {
        let is_plain = |part: &str| {
            !matches!(part, "" | "." | "..")
                && !part.contains(|c: char| c.is_control() || "\\:".contains(c))
        };
        (is_hash(self.id()) || self.is_gated()) && self.name.split('/').all(is_plain)
    }
}

pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
