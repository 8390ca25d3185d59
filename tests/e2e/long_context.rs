//! Llama 4's attention beyond its first piece of 8,192 tokens, a length that no key can shorten.
//!
//!     LLAMA_CPP_BIN=DIR cargo test --test e2e -- --ignored long_context::regenerate

use crate::fixtures;
use crate::harness::Folder;
use crate::llama_cpp;
use crate::support::entries::errors;
use crate::support::tiny::{self, Tiny};

const FIXTURE: &str = "llama4-long";
const CHUNK: usize = 8192 + 256;

fn folder() -> Folder {
    let mut model = Tiny::new("llama4").width(32).build();
    model.metadata.set("llama4.context_length", CHUNK as u32);
    let folder = Folder::with(&model);
    // llama.cpp wants the text of two chunks.
    folder.write("text.txt", tiny::text(1, 2 * CHUNK));
    folder
}

fn job() -> String {
    format!("-m model.gguf -f text.txt -c {CHUNK} --chunks 1 --process-output")
}

#[test]
fn llama4_sees_no_key_of_an_earlier_piece() {
    let folder = folder();
    let reference = fixtures::read(FIXTURE, &folder);
    let ours = folder.imatrix(&format!("{} --no-ppl --precision f32", job()));
    let errors = errors(&ours, &reference.entries);
    assert!(errors.worst < 2e-3, "{errors:?}");
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN, and rewrites the fixture"]
fn regenerate() {
    let folder = folder();
    let outcome = llama_cpp::outcome(&folder, &format!("{} -b {CHUNK}", job()));
    fixtures::write(FIXTURE, &folder, &outcome);
}
