//! Reports as single pages, without scripts or outside files.
//!
//! `maud` escapes whatever a template is given. The templates end each element with a line end, so
//! that two pages can be compared line by line.

mod axis;
mod depth;
mod evaluation;
mod experts;
mod frame;
mod heat;
mod name;
mod page;
mod plot;
mod sensitivity;
mod svg;

pub use evaluation::{is_evaluation_page_of, write_evaluation_html};
pub use page::{is_page_of, write_html};
