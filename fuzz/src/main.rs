//! Coverage-guided fuzzing of the reader that `READER` names. CONTRIBUTING.md has the commands.
#![no_main]

#[path = "../../tests/fuzz/readers.rs"]
mod readers;

use std::sync::LazyLock;

static READ: LazyLock<readers::Reader> = LazyLock::new(|| {
    let name = std::env::var("READER").unwrap_or_default();
    let found = readers::ALL.iter().find(|reader| reader.0 == name);
    found
        .unwrap_or_else(|| {
            panic!(
                "set READER to one of {:?}",
                readers::ALL.map(|reader| reader.0)
            )
        })
        .1
});

// An error is a good answer to bad input. Only a panic, a hang or a large allocation is a finding.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(READ(bytes)));
