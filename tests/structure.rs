//! The order of the top folders of `src/`, which keeps the source readable from the bottom up.

use std::fs;
use std::path::Path;

use regex::Regex;
use walkdir::WalkDir;

/// The top-level modules. Each may use only those before it.
const ORDER: [&str; 19] = [
    "system", "units", "foreign", "atomic", "quant", "gguf", "kernels", "rounding", "text",
    "model", "stats", "imatrix", "engine", "jobs", "recipe", "report", "hub", "pipeline", "cli",
];

/// What is out of order in the file at `path` under `src/`. Test code, which ends a file, is exempt.
fn faults(path: &str, text: &str) -> Vec<String> {
    let place = |name: &str| ORDER.iter().position(|&module| module == name);
    let module = path.split(['/', '.']).next().unwrap();
    let Some(own_place) = place(module) else {
        return vec![format!("{path}: {module} has no place in the order")];
    };
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let paths = Regex::new(r"\bcrate::(\w+|\{[^;]*)").unwrap();
    paths
        .captures_iter(code)
        .flat_map(|found| {
            let names = found.get(1).unwrap().as_str();
            names.split(|c: char| !c.is_alphanumeric() && c != '_')
        })
        .filter(|&used| place(used) > Some(own_place))
        .map(|used| format!("{path}: uses {used}"))
        .collect()
}

#[test]
fn each_module_uses_only_those_before_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut found = Vec::new();
    for entry in WalkDir::new(&src) {
        let file = entry.unwrap().into_path();
        let path = file.strip_prefix(&src).unwrap().to_str().unwrap();
        let path = path.replace('\\', "/");
        let is_test = path.ends_with("tests.rs") || path.contains("/tests/");
        if path.ends_with(".rs") && !is_test && !["lib.rs", "main.rs"].contains(&&*path) {
            found.extend(faults(&path, &fs::read_to_string(&file).unwrap()));
        }
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn later_and_unknown_modules_are_found() {
    let text = "use crate::quant::Q; use crate::{units, hub::Repo}; fn f() { crate::cli::main() }";
    assert_eq!(
        faults("gguf/mod.rs", text),
        ["gguf/mod.rs: uses hub", "gguf/mod.rs: uses cli"]
    );
    assert_eq!(
        faults("misc.rs", ""),
        ["misc.rs: misc has no place in the order"]
    );
}
