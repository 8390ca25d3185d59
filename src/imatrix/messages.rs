//! Wording that several errors and warnings share.

use std::fmt::Display;

pub const DIFFERENT_MODELS: &str = "they come from different models";
const NAMES_IN_MESSAGE: usize = 3;

/// Lists tensors, briefly enough for a message.
pub fn abridged(names: &[&str]) -> String {
    match names.split_at_checked(NAMES_IN_MESSAGE) {
        Some((shown, rest)) if rest.len() > 1 => {
            format!("{} and {} more tensors", shown.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

/// Shows the control characters in a name as escapes, so that it stays on its line and commands no terminal.
pub fn printable(name: impl Display) -> String {
    let mut shown = String::new();
    for character in name.to_string().chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
