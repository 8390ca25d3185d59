//! The program's name and version, as help, the manual page and reports give them.

pub const NAME: &str = env!("CARGO_PKG_NAME");
pub const NAME_AND_VERSION: &str = concat!(env!("CARGO_PKG_NAME"), " ", env!("CARGO_PKG_VERSION"));
