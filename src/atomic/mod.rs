//! Replaces files so that a crash, a full disk or a second writer never leaves half of one.

mod guard;
mod paths;
mod streams;
mod writing;

pub use guard::OutputGuard;
pub use paths::{folder_of, follow_links, resolved};
pub use streams::{Standard, is_stream};
pub use writing::{check_writable, publish, remove_leftovers, replace, sync_folder};
