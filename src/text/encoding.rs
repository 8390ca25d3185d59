//! Undoes how a text file was saved: byte order mark, UTF-16 or UTF-32, line ends.

use byteorder::{BigEndian, ByteOrder, LittleEndian};

/// How much of a file decides its encoding, so that every longer prefix is read in the same way.
pub const SNIFFED_BYTES: usize = 4096;

/// Something wrong with a file that does not keep it from being used.
pub enum Flaw {
    Invalid { encoding: &'static str, line: usize },
    CutShort,
    Nul,
}

/// Gives UTF-8 with `\n` line ends. Invalid UTF-8 stays, for the tokenizer to treat as llama.cpp does.
/// Unless `raw` is the `whole` file, the last few bytes of the result may be wrong.
pub fn decode(raw: Vec<u8>, whole: bool) -> (Vec<u8>, Vec<Flaw>) {
    let (start, ..) = to_utf8(raw[..raw.len().min(SNIFFED_BYTES)].to_vec());
    let count = |wanted| start.iter().filter(|&&byte| byte == wanted).count();
    let lone_cr_ends_lines = count(b'\n') == 0 && count(b'\r') > 1;
    let (mut text, invalid, cut_short) = to_utf8(raw);
    let mut flaws = vec![];
    if let Some((encoding, offset)) = invalid {
        let line = 1 + text[..offset].iter().filter(|&&byte| byte == b'\n').count();
        flaws.push(Flaw::Invalid { encoding, line });
    }
    if cut_short && whole {
        flaws.push(Flaw::CutShort);
    }
    if text.contains(&0) {
        flaws.push(Flaw::Nul);
    }
    let marks = text
        .chunks(3)
        .take_while(|&bytes| bytes == "\u{FEFF}".as_bytes())
        .count();
    text.drain(..3 * marks);
    (unify_line_ends(text, lone_cr_ends_lines), flaws)
}

/// The text, the encoding and offset of its first invalid character, and whether the last one is cut short.
type Decoded = (Vec<u8>, Option<(&'static str, usize)>, bool);

fn to_utf8(raw: Vec<u8>) -> Decoded {
    let start = &raw[..raw.len().min(SNIFFED_BYTES)];
    match start {
        [0xFF, 0xFE, 0, 0, ..] => from_utf32::<LittleEndian>(&raw),
        [0, 0, 0xFE, 0xFF, ..] => from_utf32::<BigEndian>(&raw),
        [0xFF, 0xFE, ..] => from_utf16::<LittleEndian>(&raw),
        [0xFE, 0xFF, ..] => from_utf16::<BigEndian>(&raw),
        _ if is_unmarked_utf16(start, 1) => from_utf16::<LittleEndian>(&raw),
        _ if is_unmarked_utf16(start, 0) => from_utf16::<BigEndian>(&raw),
        _ => from_utf8(raw),
    }
}

/// Spaces and ASCII letters have a zero high byte, which UTF-8 text never holds.
fn is_unmarked_utf16(start: &[u8], high: usize) -> bool {
    let zeros = |offset: usize| {
        start
            .chunks_exact(2)
            .filter(|unit| unit[offset] == 0)
            .count()
    };
    zeros(high) > (start.len() / 20).max(1) && zeros(high) > 8 * zeros(1 - high)
}

fn from_utf8(raw: Vec<u8>) -> Decoded {
    let error = str::from_utf8(&raw).err();
    let invalid = error.filter(|error| error.error_len().is_some());
    (
        raw,
        invalid.map(|error| ("UTF-8", error.valid_up_to())),
        error.is_some() && invalid.is_none(),
    )
}

fn from_utf16<Order: ByteOrder>(raw: &[u8]) -> Decoded {
    let mut units = &raw[..raw.len() & !1];
    if units
        .rchunks(2)
        .next()
        .is_some_and(|last| (0xD800..0xDC00).contains(&Order::read_u16(last)))
    {
        units = &units[..units.len() - 2];
    }
    let characters = char::decode_utf16(units.chunks_exact(2).map(Order::read_u16));
    collect(
        "UTF-16",
        characters.map(Result::ok),
        units.len() < raw.len(),
    )
}

fn from_utf32<Order: ByteOrder>(raw: &[u8]) -> Decoded {
    let characters = raw.chunks_exact(4).map(Order::read_u32).map(char::from_u32);
    collect("UTF-32", characters, !raw.len().is_multiple_of(4))
}

fn collect(
    encoding: &'static str,
    characters: impl Iterator<Item = Option<char>>,
    cut_short: bool,
) -> Decoded {
    let (mut text, mut invalid) = (String::new(), None);
    for character in characters {
        if character.is_none() {
            invalid.get_or_insert((encoding, text.len()));
        }
        text.push(character.unwrap_or(char::REPLACEMENT_CHARACTER));
    }
    (text.into_bytes(), invalid, cut_short)
}

fn unify_line_ends(mut text: Vec<u8>, lone_cr_ends_lines: bool) -> Vec<u8> {
    if !text.contains(&b'\r') {
        return text;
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
    text
}
