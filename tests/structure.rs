//! Rules for the shape of `src/`, which keep it readable from the bottom up.
//!
//! Test code is exempt: files named `tests.rs`, and modules under `#[cfg(test)]`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, Item, Pat, Token, UseTree};

/// The top-level modules. Each may use only those before it.
const ORDER: [&str; 17] = [
    "units", "foreign", "atomic", "quant", "gguf", "kernels", "rounding", "text", "model", "stats",
    "imatrix", "engine", "jobs", "recipe", "report", "hub", "cli",
];

/// A path from the root of the crate, such as `["gguf", "value", "Value"]`.
type Segments = Vec<String>;

/// What the rules need to know of one file.
#[derive(Default)]
struct Outline {
    /// The module that the visitor is in, which is the file's own before and after the visit.
    module: Segments,
    /// The modules that the file declares. A path may start with one of their names.
    children: Vec<String>,
    /// The modules that the file declares under `#[cfg(test)]`.
    test_modules: Vec<Segments>,
    /// Every path into this crate that the file mentions.
    paths: Vec<Segments>,
    types: Vec<String>,
    dense_idioms: Vec<String>,
}

/// The outlines of all files, by their paths under `src/`.
type Sources = BTreeMap<String, Outline>;

impl Outline {
    fn new(file: &str, text: &str) -> Self {
        let syntax = syn::parse_file(text).unwrap_or_else(|error| panic!("{file}: {error}"));
        let mut outline = Self::default();
        for name in file.trim_end_matches(".rs").split('/') {
            if !["mod", "lib", "main"].contains(&name) {
                outline.module.push(name.to_owned());
            }
        }
        for item in &syntax.items {
            if let Item::Mod(child) = item {
                outline.children.push(child.ident.to_string());
            }
        }
        outline.visit_file(&syntax);
        outline
    }

    /// Records a path as it is written, unless it leads to another crate or a local name.
    fn add_path(&mut self, written: &[String]) {
        let first = &written[0];
        let is_keyword = ["crate", "super", "self"].contains(&first.as_str());
        if !is_keyword && !self.children.contains(first) {
            return;
        }
        let mut path = self.module.clone();
        for segment in written {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                _ => path.push(segment.clone()),
            }
        }
        self.paths.push(path);
    }

    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_use(&with(&path.ident), &path.tree),
            UseTree::Name(name) => self.add_path(&with(&name.ident)),
            UseTree::Rename(rename) => self.add_path(&with(&rename.ident)),
            UseTree::Glob(_) => self.add_path(prefix),
            UseTree::Group(group) => {
                for item in &group.items {
                    self.add_use(prefix, item);
                }
            }
        }
    }
}

impl Visit<'_> for Outline {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Struct(item) => self.types.push(item.ident.to_string()),
            Item::Enum(item) => self.types.push(item.ident.to_string()),
            Item::Trait(item) => self.types.push(item.ident.to_string()),
            Item::Type(item) => self.types.push(item.ident.to_string()),
            Item::Use(item) => self.add_use(&[], &item.tree),
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.module.push(item.ident.to_string());
        if item.attrs.iter().any(is_cfg_test) {
            self.test_modules.push(self.module.clone());
        } else {
            visit::visit_item_mod(self, item);
        }
        self.module.pop();
    }

    /// `pub(in crate::cli)` holds a path, but imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        // A lone name is a variable or an item in scope, even if a module is named alike.
        if path.segments.len() > 1 {
            let written: Segments = path.segments.iter().map(|s| s.ident.to_string()).collect();
            self.add_path(&written);
        }
        visit::visit_path(self, path);
    }

    /// Reads the arguments of macros that look like those of `format!` or `vec![value; len]`.
    fn visit_macro(&mut self, call: &syn::Macro) {
        if let Ok(arguments) = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated)
        {
            for argument in &arguments {
                self.visit_expr(argument);
            }
        } else if let Ok(statements) = call.parse_body_with(syn::Block::parse_within) {
            for statement in &statements {
                self.visit_stmt(statement);
            }
        }
        visit::visit_macro(self, call);
    }

    fn visit_local(&mut self, local: &syn::Local) {
        let pattern = match &local.pat {
            Pat::Type(typed) => &typed.pat,
            untyped => untyped,
        };
        if let Pat::Tuple(tuple) = pattern
            && let Some(init) = &local.init
            && let Expr::Tuple(_) = *init.expr
        {
            let names: Vec<String> = tuple.elems.iter().map(bound_name).collect();
            self.dense_idioms
                .push(format!("let ({}) = (..)", names.join(", ")));
        }
        visit::visit_local(self, local);
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        if call.method == "then_some"
            && let Some(Expr::Tuple(argument)) = call.args.first()
            && argument.elems.is_empty()
        {
            self.dense_idioms.push("then_some(())".to_owned());
        }
        visit::visit_expr_method_call(self, call);
    }
}

fn is_cfg_test(attribute: &syn::Attribute) -> bool {
    let condition = attribute.parse_args::<syn::Ident>();
    attribute.path().is_ident("cfg") && condition.is_ok_and(|name| name == "test")
}

fn bound_name(pattern: &Pat) -> String {
    match pattern {
        Pat::Ident(binding) => binding.ident.to_string(),
        _ => "_".to_owned(),
    }
}

/// Parses pairs of a path under `src/` and a text, and leaves out the files of test modules.
fn parse(files: &[(impl AsRef<str>, impl AsRef<str>)]) -> Sources {
    let mut sources = Sources::new();
    let mut test_modules = Vec::new();
    for (file, text) in files {
        let outline = Outline::new(file.as_ref(), text.as_ref());
        test_modules.extend(outline.test_modules.clone());
        sources.insert(file.as_ref().to_owned(), outline);
    }
    sources.retain(|file, outline| {
        let in_test_module = test_modules.iter().any(|m| outline.module.starts_with(m));
        !in_test_module && !Path::new(file).ends_with("tests.rs")
    });
    sources
}

fn read_src() -> Sources {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut files = Vec::new();
    let mut folders = vec![String::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).unwrap() {
            let entry = entry.unwrap();
            let name = format!("{folder}{}", entry.file_name().display());
            if entry.path().is_dir() {
                folders.push(name + "/");
            } else if name.ends_with(".rs") {
                files.push((name, fs::read_to_string(entry.path()).unwrap()));
            }
        }
    }
    assert!(!files.is_empty());
    parse(&files)
}

/// The other files that `file` imports. A path counts for the deepest module that it names.
fn imports<'a>(sources: &'a Sources, file: &str) -> BTreeSet<&'a str> {
    let mut imported = BTreeSet::new();
    for path in &sources[file].paths {
        let deepest = sources
            .iter()
            .filter(|(_, outline)| !outline.module.is_empty() && path.starts_with(&outline.module))
            .max_by_key(|(_, outline)| outline.module.len());
        if let Some((other, _)) = deepest
            && other != file
        {
            imported.insert(other.as_str());
        }
    }
    imported
}

/// The shortest chain of imports from `start` back to it, by a breadth-first search.
fn shortest_cycle<'a>(
    graph: &BTreeMap<&'a str, BTreeSet<&'a str>>,
    start: &'a str,
) -> Option<Vec<&'a str>> {
    let mut seen = BTreeSet::new();
    let mut chains = VecDeque::from([vec![start]]);
    while let Some(chain) = chains.pop_front() {
        for &next in &graph[chain[chain.len() - 1]] {
            let longer = [chain.as_slice(), &[next]].concat();
            if next == start {
                return Some(longer);
            }
            if seen.insert(next) {
                chains.push_back(longer);
            }
        }
    }
    None
}

fn import_cycles(sources: &Sources) -> Vec<String> {
    let mut graph = BTreeMap::new();
    for file in sources.keys() {
        graph.insert(file.as_str(), imports(sources, file));
    }
    let mut faults = Vec::new();
    let mut reported = BTreeSet::new();
    for file in sources.keys() {
        if !reported.contains(file.as_str())
            && let Some(cycle) = shortest_cycle(&graph, file)
        {
            faults.push(cycle.join(" -> "));
            reported.extend(cycle);
        }
    }
    faults
}

fn uses_out_of_order(sources: &Sources) -> Vec<String> {
    let mut faults = Vec::new();
    for (file, outline) in sources {
        let Some(top) = outline.module.first() else {
            continue;
        };
        let Some(rank) = ORDER.iter().position(|name| name == top) else {
            faults.push(format!("{file}: {top} has no place in the order"));
            continue;
        };
        let used: BTreeSet<&String> = outline.paths.iter().filter_map(|p| p.first()).collect();
        for name in used {
            if !ORDER[..=rank].contains(&name.as_str()) {
                faults.push(format!("{file}: uses {name}"));
            }
        }
    }
    faults
}

fn shared_type_names(sources: &Sources) -> Vec<String> {
    let mut files_by_name: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (file, outline) in sources {
        for name in &outline.types {
            files_by_name.entry(name).or_default().push(file);
        }
    }
    let mut faults = Vec::new();
    for (name, files) in files_by_name {
        if files.len() > 1 {
            faults.push(format!("{name}: {}", files.join(", ")));
        }
    }
    faults
}

fn dense_idioms(sources: &Sources) -> Vec<String> {
    let mut faults = Vec::new();
    for (file, outline) in sources {
        for idiom in &outline.dense_idioms {
            faults.push(format!("{file}: {idiom}"));
        }
    }
    faults
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

#[test]
fn no_files_import_each_other() {
    assert_none(&import_cycles(&read_src()));
}

#[test]
fn each_module_uses_only_those_before_it() {
    assert_none(&uses_out_of_order(&read_src()));
}

#[test]
fn no_two_types_have_one_name() {
    assert_none(&shared_type_names(&read_src()));
}

#[test]
fn no_tuple_lets_and_no_then_some_for_an_if() {
    assert_none(&dense_idioms(&read_src()));
}

#[test]
fn cycles_are_found_through_re_exports_inline_paths_and_macros() {
    let sources = parse(&[
        ("gguf/mod.rs", "mod a; mod b; pub use a::A;"),
        ("gguf/a.rs", "fn f() { vec![super::b::B; 2]; }"),
        ("gguf/b.rs", "use crate::{gguf::A, quant};"),
        ("quant/mod.rs", "mod c; pub struct Q;"),
        ("quant/c.rs", "use super::Q;"),
    ]);
    assert_eq!(
        import_cycles(&sources),
        ["gguf/a.rs -> gguf/b.rs -> gguf/mod.rs -> gguf/a.rs"]
    );
}

#[test]
fn later_and_unknown_modules_are_found() {
    let sources = parse(&[
        ("gguf/mod.rs", "use crate::quant::Q; use super::cli::Usage;"),
        ("misc/mod.rs", ""),
    ]);
    assert_eq!(
        uses_out_of_order(&sources),
        [
            "gguf/mod.rs: uses cli",
            "misc/mod.rs: misc has no place in the order"
        ]
    );
}

#[test]
fn shared_names_are_found_outside_test_code() {
    let sources = parse(&[
        ("a.rs", "struct Job; trait Step {} #[cfg(test)] mod mock;"),
        ("a/mock.rs", "struct Job;"),
        ("b.rs", "enum Job {} #[cfg(test)] mod t { struct Step; }"),
        ("b/tests.rs", "struct Job;"),
        ("c.rs", "type Step = u8;"),
    ]);
    assert_eq!(
        shared_type_names(&sources),
        ["Job: a.rs, b.rs", "Step: a.rs, c.rs"]
    );
}

#[test]
fn dense_idioms_are_found() {
    let text = "fn f() {
        let (a, mut b) = (1, 2);
        let (head, tail) = list.split_at(a);
        ready.then_some(())?;
        ready.then_some(b)
    }";
    assert_eq!(
        dense_idioms(&parse(&[("a.rs", text)])),
        ["a.rs: let (a, b) = (..)", "a.rs: then_some(())"]
    );
}
