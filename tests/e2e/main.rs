//! Tests of the real binary, on models that they write themselves.
//!
//! Those marked `#[ignore]` need more than Rust; `.ci/run` installs it and runs them.

#![cfg_attr(
    windows,
    allow(unused_imports, reason = "some tests are for Unix only")
)]

#[path = "../support/mod.rs"]
mod support;

mod architectures;
mod bad_input;
#[cfg(unix)]
mod browser;
mod chat;
mod command_line;
mod compare;
mod comparing;
mod coverage;
mod datasets;
mod evaluate;
mod examples;
mod f8;
mod fit;
mod fixtures;
mod folders;
mod formats;
mod harness;
mod ik_types;
mod layouts;
mod library;
mod live;
mod llama_cpp;
mod long_context;
mod mixers;
mod outputs;
mod prediction;
mod quality;
mod quantize;
mod rank;
mod real_model;
mod records;
mod refine;
mod scores;
mod sensitivity;
mod signed_sums;
mod split;
mod streams;
mod text;
mod transformers;
mod wide;
#[cfg(windows)]
mod windows;
