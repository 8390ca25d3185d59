//! Parsers for the values of flags. clap puts the flag and the value in front of their errors.

use anyhow::{Context, Result, bail, ensure};

use crate::gguf::Value;
use crate::pipeline::MAX_CHUNK_LENGTH;

const MAX_THREADS: i64 = 4096;

/// An `Option` that a value parser fills, for flags where llama.cpp writes "not set" as 0 or -1.
/// The alias keeps clap from reading it as "the flag is absent".
pub type Unsettable<T> = Option<T>;

fn whole_number(text: &str) -> Result<i64> {
    text.parse().context("expected a whole number")
}

fn finite_number(text: &str) -> Result<f32> {
    text.parse()
        .ok()
        .filter(|number: &f32| number.is_finite())
        .context("expected a number")
}

pub fn threads(text: &str) -> Result<usize> {
    let threads = whole_number(text)?;
    ensure!(threads <= MAX_THREADS, "the limit is {MAX_THREADS} threads");
    Ok(threads.max(0) as usize)
}

pub fn chunk_length(text: &str) -> Result<Option<usize>> {
    match usize::try_from(whole_number(text)?) {
        Ok(0) => Ok(None),
        Ok(tokens @ ..=MAX_CHUNK_LENGTH) => Ok(Some(tokens)),
        _ => bail!("expected 0 to {MAX_CHUNK_LENGTH} tokens, such as 512"),
    }
}

pub fn chunk_limit(text: &str) -> Result<Option<usize>> {
    let chunks = whole_number(text)?;
    ensure!(chunks != 0, "expected at least 1, or -1 for all chunks");
    Ok(chunks.try_into().ok())
}

pub fn probe_effort(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|effort| (0.01..=1000.0).contains(effort))
        .context("expected 0.01 to 1000, such as 0.25 or 4")
}

pub fn seconds(text: &str) -> Result<f64> {
    // The upper bound keeps the value within what a `Duration` holds.
    text.parse()
        .ok()
        .filter(|seconds| (0.0..=1e9).contains(seconds))
        .context("expected 0 to 1e9 seconds")
}

/// Parses `I/N`, with `1 <= I <= N`.
pub fn shard(text: &str) -> Result<(usize, usize)> {
    const EXPECTED: &str =
        "expected I/N, such as 1/3; a further file of the model goes after --ple";
    let number = |text: &str| text.parse::<u32>().ok().context(EXPECTED);
    let (index, count) = text.split_once('/').context(EXPECTED)?;
    let index = number(index)? as usize;
    let count = number(count)? as usize;
    ensure!((1..=count).contains(&index), "shards count from 1 to N");
    Ok((index, count))
}

pub fn unset_if_zero(text: &str) -> Result<Option<f32>> {
    let number = finite_number(text)?;
    ensure!(
        number == 0.0 || number >= f32::MIN_POSITIVE,
        "expected a positive number, or 0 for the model's"
    );
    Ok(if number == 0.0 { None } else { Some(number) })
}

pub fn unset_if_zero_tokens(text: &str) -> Result<Option<usize>> {
    let tokens: u32 = text
        .parse()
        .context("expected a number of tokens, or 0 for the model's")?;
    Ok(if tokens == 0 {
        None
    } else {
        Some(tokens as usize)
    })
}

pub fn unset_if_negative(text: &str) -> Result<Option<f32>> {
    let number = finite_number(text)?;
    Ok(if number < 0.0 { None } else { Some(number) })
}

/// Parses `KEY=TYPE:VALUE`.
pub fn key_override(text: &str) -> Result<(String, Value)> {
    const EXPECTED: &str =
        "expected KEY=TYPE:VALUE, such as tokenizer.ggml.add_bos_token=bool:false";
    let (key, rest) = text.split_once('=').context(EXPECTED)?;
    let (kind, value) = rest.split_once(':').context(EXPECTED)?;
    ensure!(!key.is_empty(), EXPECTED);
    let value = match kind {
        "int" => Value::I64(whole_number(value)?),
        "float" => Value::F32(finite_number(value)?),
        "bool" => Value::Bool(value.parse().context("a bool is true or false")?),
        "str" => value.into(),
        _ => bail!("the type must be int, float, bool or str"),
    };
    Ok((key.to_owned(), value))
}
