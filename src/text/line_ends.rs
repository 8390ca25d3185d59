//! Turns the line ends of Windows and of the classic Mac OS into `\n`.

/// Whether a file that starts like this ends its lines with CR alone. In any other file a lone CR is
/// part of the text, as in the log of a progress bar.
pub fn uses_lone_cr(start: &[u8]) -> bool {
    let returns = start.iter().filter(|&&byte| byte == b'\r').count();
    returns > 1 && !start.contains(&b'\n')
}

/// Works in place, because a text may take hundreds of megabytes.
pub fn unify(text: &mut Vec<u8>, lone_cr_ends_lines: bool) {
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
