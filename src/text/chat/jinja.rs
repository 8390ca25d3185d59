//! Jinja, set up as `transformers` sets it up for chat templates, with limits on what a template may cost.
//!
//! MiniJinja's fuel bounds time and memory, but not the stack, on which it recurses through long expressions and nested
//! values. The further checks here stop a template that has gone wrong; they are no sandbox.

use std::fmt::{self, Write};

use chrono::NaiveDate;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::tojson::tojson;
use crate::text::regex;

/// The name of an environment's only template.
pub const TEMPLATE_NAME: &str = "the chat template";
/// The date for templates that write one. It is fixed, so that resumed and sharded jobs get the same chunks.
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
    let source = impose_limits(&mut environment, &source, steps)?;
    environment.add_template_owned(TEMPLATE_NAME, source)?;
    Ok(environment)
}

/// Turns `{% generation %}`, which only marks the assistant's tokens for training, into `{% if true %}`.
fn without_generation_tags(source: &str) -> String {
    let tag = |name: &str| regex(&format!(r"(\{{%[-+]?\s*){name}(\s*[-+]?%\}})"));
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
    Err(invalid(message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut date = String::new();
    let midnight = TODAY.and_time(Default::default());
    write!(date, "{}", midnight.format(format))
        .map_err(|_| invalid("the date's format is invalid"))?;
    Ok(date)
}

// Real templates stay far below each of these three.
pub const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_TAGS: usize = 5000;
/// Bytes of one tag, without its strings and spaces.
const MAX_TAG_BYTES: usize = 2000;

const MAX_STEPS: usize = 5_000_000;
/// Bytes per step of fuel: a step can allocate 64 bytes, which may be copied once.
const MEMORY_PER_STEP: usize = 128;
/// JSON is read to a depth of 128, and a template may wrap that in a few more levels.
const MAX_DEPTH: usize = 160;
const MAX_ITEMS: usize = 100_000;
/// Items of a namespace that are checked. The check runs at every assignment, so it must be short.
const CHECKED_ITEMS: usize = 500;

/// The fuel for rendering one conversation. As the context of an error, it marks that the fuel ran out.
#[derive(Clone, Copy, Debug)]
pub struct StepLimit(usize);

impl StepLimit {
    pub fn within(memory: usize) -> Self {
        Self(MAX_STEPS.min(memory / MEMORY_PER_STEP))
    }

    pub fn is_set_by_memory(self) -> bool {
        self.0 < MAX_STEPS
    }
}

impl fmt::Display for StepLimit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "the chat template does not end within {} steps",
            self.0
        )?;
        if self.is_set_by_memory() {
            out.write_str(", and more need a higher --memory-limit")?;
        }
        Ok(())
    }
}

/// Sets the limits, and returns the source with a check after each assignment to a namespace, since only those can nest
/// a value deeper in each round of a loop.
fn impose_limits(
    environment: &mut Environment,
    source: &str,
    steps: StepLimit,
) -> Result<String, Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(invalid("it is larger than 1 MiB"));
    }
    environment.set_fuel(Some(steps.0 as u64));
    environment.add_function("__check", check_namespace);

    let string = r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"#;
    // Comments and raw blocks are matched too, so that nothing in them passes for a tag.
    let raw = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?endraw";
    let inside = format!(r#"(?:{string}|[^"'])*?"#);
    let tags = regex(&format!(
        r"(?s)\{{#.*?#\}}|{raw}|(\{{%{inside}%\}}|\{{\{{{inside}\}}\}})"
    ));
    let filling = regex(&format!(r"(?s){string}|\s+"));
    let assignment = regex(r"(?s)^(\{%[-+]?\s*set\s+(\w+)\.\w+\s*=.*?)([-+]?%\})$");

    let mut checked = String::new();
    let mut done = 0;
    for (count, tag) in (1..).zip(tags.captures_iter(source).filter_map(|found| found.get(1))) {
        if count > MAX_TAGS {
            return Err(invalid(format!("it has over {MAX_TAGS} tags")));
        }
        if filling.replace_all(tag.as_str(), "").len() > MAX_TAG_BYTES {
            return Err(invalid(format!(
                "one of its tags has over {MAX_TAG_BYTES} bytes of code"
            )));
        }
        checked += &source[done..tag.start()];
        checked += &assignment.replace(tag.as_str(), "${1}%}{% do __check(${2}) ${3}");
        done = tag.end();
    }
    Ok(checked + &source[done..])
}

fn check_namespace(namespace: Value) -> Result<(), Error> {
    let mut unseen = vec![(namespace, 0)];
    for _ in 0..CHECKED_ITEMS {
        let Some((value, depth)) = unseen.pop() else {
            break;
        };
        if depth > MAX_DEPTH {
            return Err(invalid(format!(
                "a variable is nested over {MAX_DEPTH} levels deep"
            )));
        }
        let is_map = value.kind() == ValueKind::Map;
        // An iterator without a length can be read only once.
        if value.as_str().is_none()
            && let Some(len) = value.len()
        {
            // Lists are joined lazily, which costs no fuel until one is huge.
            if len > MAX_ITEMS {
                return Err(invalid(format!("a list has over {MAX_ITEMS} items")));
            }
            for key in value.try_iter()?.take(CHECKED_ITEMS - unseen.len()) {
                let item = if is_map { value.get_item(&key)? } else { key };
                unseen.push((item, depth + 1));
            }
        }
    }
    Ok(())
}

pub fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}
