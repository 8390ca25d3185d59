//! Where a path leads, through links and to files that may not exist yet.

use std::path::{Path, PathBuf};

/// Linux takes a longer chain of links for a loop.
const MAX_LINKS: usize = 40;

/// Yields the path, and then each one that the link before it names.
pub fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let next = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS)
}

/// Unlike `canonicalize`, this also follows a link to a file that is yet to be written.
pub fn follow_links(path: &Path) -> PathBuf {
    links(path).last().unwrap_or_default()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Gives the same result for any way to spell a path, also of a file that does not exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let path = follow_links(path);
    if let Ok(existing) = path.canonicalize() {
        return existing;
    }
    if let Ok(folder) = folder_of(&path).canonicalize()
        && let Some(name) = path.file_name()
    {
        return folder.join(name);
    }
    path
}
