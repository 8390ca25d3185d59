//! Finds the flag that a typo was meant to be.

/// The candidate nearest to `typo`, if one is near enough. The first wins a tie.
pub fn nearest(typo: &str, candidates: impl Iterator<Item = String>) -> Option<String> {
    let typed = typo.trim_start_matches('-').as_bytes();
    // One letter resembles every short flag, and a pasted text resembles none.
    if !(2..=64).contains(&typed.len()) {
        return None;
    }
    let allowed = typed.len().div_ceil(4);
    let scored = candidates.map(|candidate| {
        let name = candidate.trim_start_matches('-').as_bytes();
        let edits = distance(typed, name);
        let is_abbreviated = typed.len() >= 3 && name.starts_with(typed);
        (
            if is_abbreviated {
                edits.min(allowed)
            } else {
                edits
            },
            candidate,
        )
    });
    scored
        .filter(|&(edits, _)| edits <= allowed)
        .min_by_key(|&(edits, _)| edits)
        .map(|(_, name)| name)
}

/// The fewest insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
fn distance(a: &[u8], b: &[u8]) -> usize {
    let mut edits: Vec<Vec<usize>> = (0..=a.len()).map(|i| (i..=i + b.len()).collect()).collect();
    for i in 1..=a.len() {
        for j in 1..=b.len() {
            let replaced = edits[i - 1][j - 1] + usize::from(a[i - 1] != b[j - 1]);
            edits[i][j] = replaced.min(edits[i - 1][j] + 1).min(edits[i][j - 1] + 1);
            if i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1] {
                edits[i][j] = edits[i][j].min(edits[i - 2][j - 2] + 1);
            }
        }
    }
    edits[a.len()][b.len()]
}
