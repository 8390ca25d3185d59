//! Recognises files that people pass by mistake, so that the error can name the cause.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub const ARROW: &str = "an Arrow file, as `save_to_disk` writes (in Python, \
    `datasets.load_from_disk(FOLDER).to_parquet(\"train.parquet\")` converts the folder of one split)";
const GGML: &str = "a model in the obsolete GGML format";
const GGUF: &str = "a GGUF file";
pub const GZIP: &str = "a gzip file (unpack it with `gunzip`)";
pub const PARQUET: &str = "a Parquet file (give it to --dataset)";
const SAFETENSORS: &str =
    "a safetensors file (llama.cpp's convert_hf_to_gguf.py makes a GGUF from it)";
const ZIP: &str = "a zip archive or a PyTorch checkpoint";
pub const ZSTD: &str = "a zstd file (unpack it with `unzstd`)";

const SIGNATURES: &[(&[u8], &str)] = &[
    (
        b"version https://git-lfs.github.com/spec",
        "a Git LFS pointer (fetch the real file with `git lfs pull`)",
    ),
    (b"\x1f\x8b\x08", GZIP),
    (b"\x28\xb5\x2f\xfd", ZSTD),
    (b"\xfd7zXZ\x00", "an xz file (unpack it with `unxz`)"),
    (b"ARROW1\0", ARROW),
    (b"%PDF-", "a PDF file (`pdftotext` gives its text)"),
    (b"\x89PNG", "a PNG image"),
    (b"\xff\xd8\xff", "a JPEG image"),
    (b"PK\x03\x04", ZIP),
    (b"PAR1\x15", PARQUET),
    (b"tjgg", GGML),
    (b"lmgg", GGML),
];

/// Reads the first `len` bytes of a file, or all of a shorter one.
pub fn read_start(path: &Path, len: u64) -> io::Result<Vec<u8>> {
    let mut start = vec![];
    File::open(path)?.take(len).read_to_end(&mut start)?;
    Ok(start)
}

/// Whether a file that starts with these bytes has one of the formats that models come in.
pub fn may_be_model(start: &[u8]) -> bool {
    identify(start).is_some_and(|kind| [GGML, GGUF, SAFETENSORS, ZIP].contains(&kind))
}

/// Whether a text starts with a JSON object, or with an array of them.
pub fn is_json(text: &[u8]) -> bool {
    let text = text.trim_ascii_start();
    let item = text.strip_prefix(b"[").unwrap_or(text).trim_ascii_start();
    item.strip_prefix(b"{")
        .is_some_and(|fields| fields.trim_ascii_start().starts_with(b"\""))
}

/// Judges a file by its first bytes, and names it in a phrase that fits "it is ...".
pub fn identify(start: &[u8]) -> Option<&'static str> {
    for (signature, kind) in SIGNATURES {
        if start.starts_with(signature) {
            return Some(kind);
        }
    }
    match start {
        [b'G', b'G', b'U', b'F', 1..=3, 0, 0, 0, ..] => Some(GGUF),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            Some("a bzip2 file (unpack it with `bunzip2`)")
        }
        // Safetensors has no signature. It starts with a length far below 4 GiB and a JSON object.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(SAFETENSORS),
        _ => None,
    }
}
