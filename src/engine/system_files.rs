//! Reads the named values in Linux's files under `/proc` and `/sys`.

use std::fs;
use std::path::Path;

/// Reads the word that follows the word `name`.
pub fn read_field(file: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut from_name = text.split_whitespace().skip_while(|&word| word != name);
    from_name.nth(1).map(str::to_owned)
}

pub fn read_number(file: &Path, name: &str) -> Option<usize> {
    read_field(file, name)?.parse().ok()
}

/// Makes a folder that stands for the root of a system with these files.
#[cfg(test)]
pub fn root_with(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}
