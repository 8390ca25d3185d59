//! What every page has around its content.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::name::ShownName;

/// The browser is told to run and fetch nothing, whatever the page holds.
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// The title and the mark are within this much of a page's start.
const HEAD_BYTES: u64 = 16 << 10;

/// What a page is about.
pub struct PageSubject<'a> {
    pub title: ShownName<'a>,
    /// The sort of page, in words.
    pub kind: &'static str,
    /// The model's fingerprint.
    pub fingerprint: &'a str,
}

impl PageSubject<'_> {
    /// Whether the file is such a page. One from before pages had a mark is known by its title.
    pub fn has_page_at(&self, path: &Path) -> bool {
        let mut start = vec![];
        let read = File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut start));
        let head = String::from_utf8_lossy(&start);
        let title_without_mark = self.title_element().into_string() + "\n<style>";
        read.is_ok()
            && head.contains(CONTENT_POLICY)
            && (head.contains(&self.mark().into_string()) || head.contains(&title_without_mark))
    }

    fn title_element(&self) -> Markup {
        html! { title { (self.title) ": " (self.kind) } }
    }

    fn mark(&self) -> Markup {
        html! { meta name="lim-imatrix" content={ (self.kind) " of " (ShownName(self.fingerprint)) }; }
    }
}

/// `generator` says which program wrote it.
pub fn page(subject: &PageSubject, generator: &str, content: Markup) -> Markup {
    html! {
        (DOCTYPE) "\n"
        html lang="en" { "\n"
            head { "\n"
                meta charset="utf-8"; "\n"
                meta name="viewport" content="width=device-width, initial-scale=1"; "\n"
                meta http-equiv="Content-Security-Policy" content=(CONTENT_POLICY); "\n"
                (subject.title_element()) "\n"
                (subject.mark()) "\n"
                style { "\n" (PreEscaped(include_str!("page.css"))) } "\n"
            } "\n"
            body { "\n"
                h1 { (subject.title) } "\n"
                (content)
                footer { "Written by " (ShownName(generator)) } "\n"
            } "\n"
        } "\n"
    }
}

/// Lists terms with their values.
pub fn facts(facts: &[(&str, String)]) -> Markup {
    html! {
        dl { "\n"
            @for (term, value) in facts {
                div { dt { (term) } dd { (ShownName(value)) } } "\n"
            }
        } "\n"
    }
}
