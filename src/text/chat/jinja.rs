//! Jinja, set up as `transformers` sets it up for chat templates.

use std::fmt::Write;

use chrono::NaiveDate;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;

use super::limits::{self, StepLimit};
use super::tojson::tojson;

/// An environment holds one template, under this name.
pub const TEMPLATE_NAME: &str = "the chat template";
/// Some templates write today's date. A job must get the same chunks on any day, to be resumed or shared out.
const TODAY: NaiveDate = NaiveDate::from_ymd_opt(2026, 1, 1).unwrap();

pub fn compile(source: &str, steps: StepLimit) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_debug(false);
    environment.add_filter("tojson", tojson);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_sequence);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // Jinja2 reads any line end in a template as `\n`.
    let source = without_generation_tags(source).replace("\r\n", "\n");
    let source = limits::impose(&mut environment, &source, steps)?;
    environment.add_template_owned(TEMPLATE_NAME, source)?;
    Ok(environment)
}

/// `{% generation %}` marks the assistant's words for training, and writes its content as it is.
fn without_generation_tags(source: &str) -> String {
    let tag = |name: &str| {
        Regex::new(&format!(r"(\{{%[-+]?\s*){name}(\s*[-+]?%\}})")).expect("the pattern is valid")
    };
    let opened = tag("generation").replace_all(source, "${1}if true${2}");
    tag("endgeneration")
        .replace_all(&opened, "${1}endif${2}")
        .into_owned()
}

/// Python cannot iterate over `None`, and templates use this test to see whether there are tools.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// To Jinja2, a sequence is anything that has a length and items.
fn is_sequence(value: &Value) -> bool {
    use ValueKind::{Map, Seq, String, Undefined};
    matches!(value.kind(), Seq | String | Map | Undefined)
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut date = String::new();
    write!(
        date,
        "{}",
        TODAY.and_time(Default::default()).format(format)
    )
    .map_err(|_| Error::new(ErrorKind::InvalidOperation, "the date's format is invalid"))?;
    Ok(date)
}
