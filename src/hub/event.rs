//! What a fetch has to tell the user while it runs.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// A note is one line, such as the reason for a wait.
    Note(&'a str),
    /// This much of one file is on disk. A resumed download starts above 0, and a failed one may go
    /// back.
    Bytes {
        file: &'a str,
        done: u64,
        total: u64,
    },
}
