//! What every page has around its content.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::name::ShownName;

/// The browser is told to run and fetch nothing, whatever the page holds.
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// `kind` says what sort of page it is, and `generator` which program wrote it.
pub fn page(title: &ShownName, kind: &str, generator: &str, content: Markup) -> Markup {
    html! {
        (DOCTYPE) "\n"
        html lang="en" { "\n"
            head { "\n"
                meta charset="utf-8"; "\n"
                meta name="viewport" content="width=device-width, initial-scale=1"; "\n"
                meta http-equiv="Content-Security-Policy" content=(CONTENT_POLICY); "\n"
                title { (title) ": " (kind) } "\n"
                style { "\n" (PreEscaped(include_str!("page.css"))) } "\n"
            } "\n"
            body { "\n"
                h1 { (title) } "\n"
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
