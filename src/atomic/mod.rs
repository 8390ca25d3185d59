//! Replaces files so that a crash, a full disk or a second writer never leaves half of one.

mod destination;
mod paths;
mod streams;
mod writing;

pub use paths::{folder_of, follow_links, is_same_file};
pub use streams::{Standard, is_device, is_stream};
pub use writing::{check_writable, replace};
