//! Turns a text file's bytes into UTF-8 with `\n` line ends, and finds what is wrong with them.

use std::io::Read;

use anyhow::{Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// Bytes at the start of a file that decide its encoding and line ends. Every read covers them, so that all prefixes of
/// the file are decoded alike.
pub const START_BYTES: usize = 4096;

const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();
/// U+FFFD, which the decoder puts in place of invalid UTF-16.
const REPLACEMENT: &[u8] = "\u{FFFD}".as_bytes();
const NUL_ADVICE: &str = "if it is UTF-32, or UTF-16 without a byte order mark, convert it with \
                          `iconv -f UTF-32 -t UTF-8` or `iconv -f UTF-16LE -t UTF-8`";

pub struct Decoded {
    /// The text. Invalid UTF-8 is kept, for the tokenizer to treat as llama.cpp does.
    pub bytes: Vec<u8>,
    /// Warnings about a file that is still usable, each worded to follow its name.
    pub flaws: Vec<String>,
}

/// Unless `raw` is the whole file, the last few bytes of the result may be wrong.
pub fn decode(raw: &[u8], is_whole: bool) -> Result<Decoded> {
    let start = to_utf8(&raw[..raw.len().min(START_BYTES)])?;
    let mut bytes = to_utf8(raw)?;
    // Other encodings pass through unchanged, apart from the byte order mark.
    let was_utf16 = !raw.ends_with(&bytes);

    drop_leading_marks(&mut bytes);
    unify_line_ends(&mut bytes, uses_lone_cr(&start));

    let mut flaws = vec![];
    let mut is_cut_short = false;
    // A final U+FFFD that the file does not spell out stands for half of a character.
    if was_utf16 && bytes.ends_with(REPLACEMENT) && !spells_final_replacement(raw) {
        bytes.truncate(bytes.len() - REPLACEMENT.len());
        is_cut_short = true;
    }
    if bytes.contains(&0) {
        // The wrong encoding would explain any other flaw too, so this one is reported alone.
        flaws.push(format!("holds NUL characters; {NUL_ADVICE}"));
        return Ok(Decoded { bytes, flaws });
    }
    match str::from_utf8(&bytes) {
        Ok(text) => {
            if was_utf16 && let Some(offset) = text.find(char::REPLACEMENT_CHARACTER) {
                flaws.push(invalid_after(&bytes[..offset], "U+FFFD or invalid UTF-16"));
            }
        }
        Err(error) if error.error_len().is_none() => is_cut_short = true,
        Err(error) => {
            let valid = &bytes[..error.valid_up_to()];
            flaws.push(invalid_after(valid, "invalid UTF-8"));
        }
    }
    if is_cut_short && is_whole {
        flaws.push("ends in the middle of a character; it may have been cut short".to_owned());
    }
    Ok(Decoded { bytes, flaws })
}

/// Refuses a file whose start is full of NULs, because a run on it would waste hours on nonsense.
pub fn check_start(raw_start: &[u8]) -> Result<()> {
    let start = to_utf8(raw_start)?;
    let nuls = start.iter().filter(|&&byte| byte == 0).count();
    // In UTF-16 the spaces alone make more than one byte in twenty a NUL.
    let tolerated = (start.len() / 20).max(1);
    ensure!(nuls <= tolerated, "it is full of NUL bytes; {NUL_ADVICE}");
    Ok(())
}

/// Whether over a tenth of a file's start is control characters or no UTF-8. A text in Latin-1 has less.
pub fn is_binary(raw_start: &[u8]) -> bool {
    let start = to_utf8(raw_start).unwrap_or_default();
    let is_control =
        |byte: &&u8| byte.is_ascii_control() && !byte.is_ascii_whitespace() && **byte != 0x1b;
    let invalid: usize = start.utf8_chunks().map(|run| run.invalid().len()).sum();
    invalid + start.iter().filter(is_control).count() > (start.len() / 10).max(4)
}

/// Decodes UTF-16 that has a byte order mark. Any other bytes pass through, without their mark.
fn to_utf8(raw: &[u8]) -> Result<Vec<u8>> {
    let mut text = Vec::with_capacity(raw.len());
    DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(raw)
        .read_to_end(&mut text)?;
    Ok(text)
}

/// Some tools add a byte order mark to a file that has one, and the decoder drops only the first.
fn drop_leading_marks(text: &mut Vec<u8>) {
    let marks = text
        .chunks(BYTE_ORDER_MARK.len())
        .take_while(|&character| character == BYTE_ORDER_MARK)
        .count();
    text.drain(..marks * BYTE_ORDER_MARK.len());
}

/// Whether the UTF-16 itself ends in U+FFFD, in the byte order that its mark gives.
fn spells_final_replacement(utf16: &[u8]) -> bool {
    utf16.len().is_multiple_of(2)
        && matches!(utf16, [0xFF, .., 0xFD, 0xFF] | [0xFE, .., 0xFF, 0xFD])
}

fn invalid_after(valid: &[u8], what: &str) -> String {
    let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
    format!(
        "has {what}, first in line {line}; if it is in another encoding, convert it with \
         `iconv -t UTF-8`"
    )
}

/// Whether a file that starts like this ends its lines with CR alone. In any other file a lone CR is
/// part of the text, as in the log of a progress bar.
fn uses_lone_cr(start: &[u8]) -> bool {
    let returns = start.iter().filter(|&&byte| byte == b'\r').count();
    returns > 1 && !start.contains(&b'\n')
}

/// Works in place, because a text may take hundreds of megabytes.
fn unify_line_ends(text: &mut Vec<u8>, lone_cr_ends_lines: bool) {
    if !text.contains(&b'\r') {
        return;
    }
    let mut kept = 0;
    for at in 0..text.len() {
        text[kept] = match text[at..] {
            [b'\r', b'\n', ..] => continue,
            [b'\r', ..] if lone_cr_ends_lines => b'\n',
            _ => text[at],
        };
        kept += 1;
    }
    text.truncate(kept);
}
