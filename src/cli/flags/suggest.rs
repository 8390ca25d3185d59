//! Finds the flag that a typo was meant to be.

/// Returns the candidate nearest to `typo`, if one is near enough. The first wins a tie.
pub fn nearest(typo: &str, candidates: impl Iterator<Item = String>) -> Option<String> {
    let typed = typo.trim_start_matches('-');
    // One letter resembles every short flag, and a pasted text resembles none.
    if !(2..=64).contains(&typed.len()) {
        return None;
    }
    let allowed = typed.len().div_ceil(4);
    let edits_to = |candidate: &String| {
        let name = candidate.trim_start_matches('-');
        let edits = strsim::osa_distance(typed, name);
        // An abbreviation is near enough however much it leaves out.
        if typed.len() >= 3 && name.starts_with(typed) {
            edits.min(allowed)
        } else {
            edits
        }
    };
    candidates
        .filter(|candidate| edits_to(candidate) <= allowed)
        .min_by_key(edits_to)
}
