//! Wording that several errors and warnings share.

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
