//! A scratch folder to run the binary in, and what a run left behind.

use std::fmt::{self, Debug, Display};
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use tempfile::TempDir;

use crate::support::entries::{self, Entries};
use crate::support::tiny::{self, Model, Tiny};

pub const BINARY: &str = env!("CARGO_BIN_EXE_lim-imatrix");

/// The usual inputs, for chunks of 64 tokens.
pub const JOB: &str = "-m model.gguf -f text.txt -c 64";

pub const NULL_DEVICE: &str = if cfg!(windows) { "NUL" } else { "/dev/null" };

/// Holds `model.gguf`, and a `text.txt` of four chunks and a bit.
pub struct Folder(TempDir);

impl Folder {
    pub fn new(case: &str) -> Self {
        Self::with(&Tiny::new(case).build())
    }

    pub fn with(model: &Model) -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("model.gguf", model.bytes());
        folder.write("text.txt", Self::text());
        folder
    }

    pub fn text() -> String {
        tiny::text(1, 4 * 64 + 10)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn entries(&self, name: &str) -> Entries {
        entries::read(&self.path(name))
    }

    /// The names of all files, sorted.
    pub fn files(&self) -> Vec<String> {
        let files = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> = files
            .map(|file| file.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// Any program, in this folder and without the user's settings for llama.cpp. Spaces separate `args`.
    pub fn program(&self, program: impl Into<PathBuf>, args: &str) -> Command {
        let mut command = Command::new(program.into());
        command
            .current_dir(self.0.path())
            .args(args.split_whitespace());
        for (variable, _) in std::env::vars_os() {
            if variable.as_encoded_bytes().starts_with(b"LLAMA_") {
                command.env_remove(variable);
            }
        }
        command
    }

    pub fn command(&self, args: &str) -> assert_cmd::Command {
        let mut command = assert_cmd::Command::from_std(self.program(BINARY, args));
        command.timeout(Duration::from_secs(300));
        command
    }

    pub fn run(&self, args: &str) -> Run {
        Run::of(args, self.command(args).output().unwrap())
    }

    /// Runs the main job on the usual inputs, which must succeed.
    #[track_caller]
    pub fn job(&self, flags: &str) -> Run {
        self.run(&format!("{JOB} {flags}")).succeeded()
    }

    /// The entries from a run that must succeed.
    #[track_caller]
    pub fn imatrix(&self, args: &str) -> Entries {
        self.run(&format!("{args} -o scratch.gguf --force"))
            .succeeded();
        self.entries("scratch.gguf")
    }

    /// Checks that a run is refused with one line that holds all of `causes`, before it has any result, and
    /// that it leaves an earlier output and the rest of the folder alone.
    #[track_caller]
    pub fn refuses(&self, args: &str, causes: &[&str]) {
        let output = || fs::read(self.path("imatrix.dat")).ok();
        let before = (self.files(), output());
        self.run(args).failed(1, causes);
        assert!((self.files(), output()) == before, "{args}");
    }
}

pub struct Run {
    args: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(args: &str, output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        Self {
            args: args.to_owned(),
            code: output.status.code(),
            stdout,
            stderr,
        }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self}");
        self
    }

    /// Checks for the exit code, no result, and one line that holds all of `causes`.
    #[track_caller]
    pub fn failed(&self, code: i32, causes: &[&str]) {
        assert_eq!(self.code, Some(code), "{self}");
        assert!(
            self.stdout.is_empty() && self.stderr.lines().count() == 1,
            "expected one line: {self}"
        );
        assert!(self.stderr.starts_with("error: "), "{self}");
        self.says(causes);
    }

    /// Checks that exactly one line of stderr holds all of `words`, in any case.
    #[track_caller]
    pub fn says(&self, words: &[&str]) {
        let holds_all = |line: &&str| words.iter().all(|word| line.contains(&word.to_lowercase()));
        let lines = self.stderr.to_lowercase().lines().filter(holds_all).count();
        assert_eq!(lines, 1, "lines that hold {words:?}: {self}");
    }

    #[track_caller]
    pub fn perplexity(&self) -> f64 {
        let rest = self
            .stdout
            .split_once("Final estimate: PPL = ")
            .map(|(_, rest)| rest);
        let number = rest.and_then(|rest| rest.split(' ').next()?.parse().ok());
        number.unwrap_or_else(|| panic!("there is no perplexity: {self}"))
    }
}

impl Display for Run {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            args,
            code,
            stdout,
            stderr,
        } = self;
        write!(
            out,
            "`{args}` ended with {code:?}\n-- stdout\n{stdout}\n-- stderr\n{stderr}"
        )
    }
}

/// Gives the paths in a text the separator that the system prints.
pub fn native(text: &str) -> String {
    text.replace('/', std::path::MAIN_SEPARATOR_STR)
}

/// Runs `check` on every item, so that one failure does not hide the others.
#[track_caller]
pub fn check_each<T: Debug>(items: impl IntoIterator<Item = T>, check: impl Fn(&T)) {
    let items: Vec<_> = items.into_iter().collect();
    assert!(!items.is_empty());
    let fails = |item: &&T| {
        println!("checking {item:?}");
        catch_unwind(AssertUnwindSafe(|| check(item))).is_err()
    };
    let failed: Vec<_> = items.iter().filter(fails).collect();
    assert!(failed.is_empty(), "failed for {failed:?}");
}

/// The same entries, up to the rounding of a file format.
#[track_caller]
pub fn assert_same(found: &Entries, expected: &Entries) {
    assert!(
        found.keys().eq(expected.keys()),
        "{:?} against {:?}",
        found.keys(),
        expected.keys()
    );
    let errors = entries::errors(found, expected);
    assert!(errors.worst < 1e-6, "{errors:?}");
}

#[track_caller]
pub fn assert_differs(found: &Entries, other: &Entries) {
    let errors = entries::errors(found, other);
    assert!(errors.worst > 1e-2, "{errors:?}");
}
