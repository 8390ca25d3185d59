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

fn utf16(text: &str, byte_order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(byte_order).collect()
}

fn utf32(text: &str, byte_order: fn(u32) -> [u8; 4]) -> Vec<u8> {
    text.chars().map(u32::from).flat_map(byte_order).collect()
}

/// One text in each way of saving it that can be read.
fn saved_forms(clean: &str) -> Vec<Vec<u8>> {
    let mut forms = vec![];
    for text in ["\n", "\r\n", "\r"].map(|line_end| clean.replace('\n', line_end)) {
        let marked = format!("\u{FEFF}{text}");
        forms.push(text.into_bytes());
        forms.push(marked.clone().into_bytes());
        forms.push(format!("\u{FEFF}{marked}").into_bytes());
        forms.push(utf16(&marked, u16::to_le_bytes));
        forms.push(utf16(&marked, u16::to_be_bytes));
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
fn marks_and_returns_inside_the_text_are_kept() {
    let cases: [(&[u8], &[u8]); 6] = [
        (b"10%\r20%\r30%\r\ndone\r\n", b"10%\r20%\r30%\ndone"),
        (b"one\rreturn", b"one\rreturn"),
        (b"a\xEF\xBB\xBFb", b"a\xEF\xBB\xBFb"),
        (b"a\xEF\xBF\xBD", b"a\xEF\xBF\xBD"),
        (b"\xEF\xBB\xBF", b""),
        (b"\xFF\xFE", b""),
    ];
    for (file, expected) in cases {
        assert_eq!(read(&[file], false), (expected.to_vec(), vec![]));
    }
}

#[test]
fn a_replacement_character_at_the_end_of_utf16_is_kept() {
    for byte_order in [u16::to_le_bytes, u16::to_be_bytes] {
        let (text, _) = read(&[&utf16("\u{FEFF}end\u{FFFD}", byte_order)], false);
        assert_eq!(text, "end\u{FFFD}".as_bytes());
    }
}

#[test]
fn text_full_of_nuls_is_refused_with_the_way_to_convert_it() {
    for text in [PROSE, "Съешь же ещё этих мягких булок, да выпей чаю.\n"]
    {
        let marked = format!("\u{FEFF}{text}");
        for form in [
            utf16(text, u16::to_le_bytes),
            utf16(text, u16::to_be_bytes),
            utf32(text, u32::to_le_bytes),
            utf32(text, u32::to_be_bytes),
            utf32(&marked, u32::to_le_bytes),
            utf32(&marked, u32::to_be_bytes),
        ] {
            let (folder, text) = files(&[b"fine", &form], false);
            let error = format!("{:#}", text.unwrap_err());
            for words in [
                "1.txt",
                "NUL",
                "UTF-32",
                "UTF-16 without a byte order mark",
                "iconv",
            ] {
                assert!(error.contains(words), "{error}");
            }
            let binary = TextSource::Binary(folder.path().join("1.txt"));
            let raw = Text::load(&[binary], false).unwrap();
            assert!(raw.warnings.is_empty());
            assert_eq!(raw.prefix(usize::MAX).unwrap().bytes, form);
        }
    }
}

#[test]
fn unmarked_utf16_with_few_nuls_gets_the_same_advice_in_one_warning() {
    let japanese =
        "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n".repeat(50);
    let (_, warnings) = read(&[&utf16(&japanese, u16::to_le_bytes)], false);
    assert!(
        matches!(&warnings[..], [only] if only.contains("iconv -f UTF-16LE")),
        "{warnings:?}"
    );
}

#[test]
fn a_flawed_file_is_used_with_one_warning() {
    let cases: [(&[u8], &[u8], &str); 7] = [
        (
            b"\xEF\xBB\xBFcaf\xE9 two",
            b"caf\xE9 two",
            "invalid UTF-8, first in line 1",
        ),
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
