//! Backslash escapes, as llama.cpp's `-e` reads them.

pub fn unescape(mut text: &[u8]) -> Vec<u8> {
    let hex = |digit: u8| char::from(digit).to_digit(16);
    let mut plain = Vec::with_capacity(text.len());
    while let Some(&first) = text.first() {
        let (byte, len) = match *text {
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', quoted @ (b'\'' | b'"' | b'\\'), ..] => (quoted, 2),
            [b'\\', b'x', high, low, ..] => match hex(high).zip(hex(low)) {
                Some((high, low)) => ((high * 16 + low) as u8, 4),
                None => (first, 1),
            },
            _ => (first, 1),
        };
        plain.push(byte);
        text = &text[len..];
    }
    plain
}
