//! How names from a model or a report appear on the page.

use std::fmt::Write;

use maud::Render;

/// A name comes from someone else's file. A plain string would be as safe on the page, but this
/// also shows control characters, and spells the characters of markup as released pages do.
pub struct ShownName<'a>(pub &'a str);

impl Render for ShownName<'_> {
    fn render_to(&self, page: &mut String) {
        for character in self.0.chars() {
            match character {
                '<' | '>' | '&' | '"' | '\'' => {
                    // Writing to a string cannot fail.
                    let _ = write!(page, "&#{};", u32::from(character));
                }
                _ if character.is_control() => page.push(char::REPLACEMENT_CHARACTER),
                _ => page.push(character),
            }
        }
    }
}
