//! Text files as people have them.

use std::fs;

use anyhow::Result;
use clap::Parser;
use lim_imatrix::cli::tokenize::{self, TokenizeArgs};
use lim_imatrix::text::{Text, TextSource};
use tempfile::TempDir;

use crate::samples::{PROSE, dice};
use crate::vocabularies::{bpe_with, save};

/// The folder must outlive the text, which reads its files on demand.
pub fn files(contents: &[&[u8]], escapes: bool) -> (TempDir, Result<Text>) {
    let folder = tempfile::tempdir().unwrap();
    let write = |(index, bytes)| {
        let path = folder.path().join(format!("{index}.txt"));
        fs::write(&path, bytes).unwrap();
        TextSource::File(path)
    };
    let sources: Vec<_> = contents.iter().enumerate().map(write).collect();
    (folder, Text::load(&sources, escapes))
}

fn read(contents: &[&[u8]], escapes: bool) -> (Vec<u8>, Vec<String>) {
    let (_folder, text) = files(contents, escapes);
    let text = text.unwrap();
    let whole = text.prefix(usize::MAX).unwrap();
    (whole.bytes, [text.warnings, whole.warnings].concat())
}

/// One text in each way of saving it.
fn saved_forms(clean: &str) -> Vec<Vec<u8>> {
    let mut forms = vec![];
    for text in ["\n", "\r\n", "\r"].map(|line_end| clean.replace('\n', line_end)) {
        let marked = format!("\u{FEFF}{text}");
        for text in [&text, &marked] {
            forms.push(text.as_bytes().to_vec());
            forms.push(text.encode_utf16().flat_map(u16::to_le_bytes).collect());
            forms.push(text.encode_utf16().flat_map(u16::to_be_bytes).collect());
        }
        forms.push(
            marked
                .chars()
                .map(u32::from)
                .flat_map(u32::to_le_bytes)
                .collect(),
        );
        forms.push(
            marked
                .chars()
                .map(u32::from)
                .flat_map(u32::to_be_bytes)
                .collect(),
        );
    }
    forms
}

#[test]
fn the_way_a_file_was_saved_makes_no_difference() {
    let expected = PROSE.strip_suffix('\n').unwrap().as_bytes();
    for (index, form) in saved_forms(PROSE).iter().enumerate() {
        assert_eq!(
            read(&[form], false),
            (expected.to_vec(), vec![]),
            "form {index}"
        );
    }
}

#[test]
fn every_prefix_starts_the_whole_text_and_warns_of_nothing() {
    let mut roll = dice(1);
    for form in saved_forms(&"a🚢\\x41\n\\\\n中".repeat(400)) {
        let (_folder, text) = files(&[&form, &form], true);
        let text = text.unwrap();
        let whole = text.prefix(usize::MAX).unwrap().bytes;
        for len in (0..20)
            .map(|_| roll(2 * form.len()))
            .chain(form.len() - 2..form.len() + 3)
        {
            let prefix = text.prefix(len).unwrap();
            assert!(
                whole.starts_with(&prefix.bytes) && prefix.warnings.is_empty(),
                "{len} bytes"
            );
            assert_eq!(prefix.is_whole, prefix.bytes == whole);
        }
    }
}

#[test]
fn a_flawed_file_is_used_with_one_warning() {
    let cases: [(&[u8], &[u8], &str); 6] = [
        (
            b"one\ncaf\xE9 two",
            b"one\ncaf\xE9 two",
            "invalid UTF-8, first in line 2",
        ),
        (
            b"one \xE4\xB8",
            b"one \xE4\xB8",
            "ends in the middle of a character",
        ),
        (
            b"\xFF\xFEa\0\x3D\xD8",
            b"a",
            "ends in the middle of a character",
        ),
        (
            b"\xFF\xFE\x3D\xD8a\0",
            b"\xEF\xBF\xBDa",
            "invalid UTF-16, first in line 1",
        ),
        (b"one\0two", b"one\0two", "holds NUL characters"),
        (b"", b"", "is empty"),
    ];
    for (file, expected, warning) in cases {
        let (bytes, warnings) = read(&[file], false);
        assert_eq!(bytes, expected);
        assert!(
            matches!(&warnings[..], [only] if only.contains(warning)),
            "{warnings:?}"
        );
    }
}

#[test]
fn files_are_joined_by_a_line_end_and_named_without_their_folder() {
    assert_eq!(
        read(&[b"a\n", b"\xEF\xBB\xBFb", b"c\n\n"], false).0,
        b"a\nb\nc\n"
    );
    assert_eq!(
        files(&[b"a", b"b"], false).1.unwrap().names,
        ["0.txt", "1.txt"]
    );
}

#[test]
fn escapes_are_read_on_request() {
    let text = br#"\n\r\t\'\"\\n\x41\xZZ\q\"#;
    assert_eq!(read(&[text], false).0, text);
    assert_eq!(read(&[text], true).0, b"\n\r\t'\"\\nA\\xZZ\\q\\");
}

#[test]
fn a_file_that_is_not_text_is_named() {
    let cases: [(&[u8], &str); 5] = [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
            "Git LFS pointer",
        ),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"PAR1\x15\x04", "Parquet"),
        (b"\x1F\x8B\x08\0", "gzip"),
        (b"GGUF\x03\0\0\0", "the model goes after -m"),
    ];
    for (file, cause) in cases {
        let error = format!("{:#}", files(&[b"fine", file], false).1.unwrap_err());
        assert!(error.contains("1.txt") && error.contains(cause), "{error}");
    }
    assert_eq!(read(&[b"GGUF is a format"], false).0, b"GGUF is a format");
}

#[test]
fn the_tokenize_command_prints_a_list_of_ids() {
    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: TokenizeArgs,
    }
    let folder = tempfile::tempdir().unwrap();
    let [model, text] =
        ["model", "text"].map(|name| folder.path().join(name).display().to_string());
    save(&bpe_with("llama-bpe", &[], &[]), model.as_ref());
    fs::write(&text, "a\r\n").unwrap();
    let run = |words: &[&str]| {
        let mut out = vec![];
        let line = Line::parse_from([&["tokenize", "-m", &model], words].concat());
        tokenize::run(&line.args, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    };
    assert_eq!(run(&["-f", &text]), "[1, 106]\n");
    assert_eq!(run(&["--binary-file", &text]), "[1, 106, 22, 19]\n");
    assert_eq!(
        run(&["-p", r"</s>\n", "-e", "--parse-special", "--no-bos"]),
        "[2, 19]\n"
    );
}
