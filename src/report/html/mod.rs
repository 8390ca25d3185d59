//! The report as one page, without scripts or outside files.
//!
//! `maud` escapes whatever a template is given. The templates end each element with a line end, so
//! that two pages can be compared line by line.

mod axis;
mod depth;
mod experts;
mod heat;
mod name;
mod page;
mod plot;
mod sensitivity;
mod svg;

pub use page::write_html;
