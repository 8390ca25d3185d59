//! Rewrites a `llama-imatrix` command line into one that clap reads.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::vec;

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Arg, Command};

use super::table::{self, Meaning, ValueCount};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Normalized {
    /// The arguments for clap, the program's name first.
    pub args: Vec<OsString>,
    /// The flags that were removed because they have no effect, each once and as typed.
    pub ignored: Vec<String>,
    /// The environment variables that were turned into flags.
    pub inherited: Vec<&'static str>,
}

/// Prepares `args`, which start with the program's name, for `command` and its subcommands.
pub fn normalize(args: Vec<OsString>, command: &Command) -> Result<Normalized> {
    normalize_with(args, command, &|variable| std::env::var_os(variable))
}

pub(super) fn normalize_with(
    args: Vec<OsString>,
    command: &Command,
    environment: &dyn Fn(&str) -> Option<OsString>,
) -> Result<Normalized> {
    // Building adds --help and settles how many values each flag takes.
    let mut root = command.clone();
    root.build();
    let mut normalizer = Normalizer {
        command: &root,
        rest: args.into_iter().peekable(),
        seen: vec![],
        out: Normalized::default(),
    };
    normalizer.read_arguments()?;
    let is_main_job = std::ptr::eq(normalizer.command, &root);
    if is_main_job && !normalizer.saw(&["--help", "--version"]) {
        normalizer.inherit(environment)?;
    }
    Ok(normalizer.out)
}

struct Normalizer<'a> {
    /// The command or subcommand that the next argument belongs to.
    command: &'a Command,
    rest: Peekable<vec::IntoIter<OsString>>,
    /// The long names of our own flags so far.
    seen: Vec<String>,
    out: Normalized,
}

impl<'a> Normalizer<'a> {
    fn read_arguments(&mut self) -> Result<()> {
        let program = self.rest.next();
        self.out.args.extend(program);
        while let Some(arg) = self.rest.next() {
            if arg == "--" {
                self.out.args.push(arg);
                self.out.args.extend(&mut self.rest);
            } else if is_flag(&arg) {
                self.flag(&arg)?;
            } else {
                self.command = self.command.find_subcommand(&arg).unwrap_or(self.command);
                self.out.args.push(arg);
            }
        }
        Ok(())
    }

    fn flag(&mut self, arg: &OsStr) -> Result<()> {
        let text = arg.to_string_lossy();
        let (typed, value) = match text.split_once('=') {
            Some((typed, value)) => (typed, Some(value)),
            None => (&*text, None),
        };
        let name = if typed.starts_with("--") {
            typed.replace('_', "-")
        } else {
            typed.to_owned()
        };
        if name == table::DRY_RUN_OR_DOCKER && self.rest.peek().is_some_and(|next| !is_flag(next)) {
            return refuse_if_unsupported("--docker-repo", &name);
        }
        if let Some(flag) = self.own_flag(&name) {
            // Without a `=`, or with the exact name before it, no byte of the value needs to be
            // touched.
            let is_exact = arg.to_str().is_some() || spelling(flag) == typed;
            ensure!(
                is_exact,
                "the value of {name} is not UTF-8: pass it as an argument of its own"
            );
            self.keep(flag, &name, value.map(|value| (arg, value)));
            return Ok(());
        }
        refuse_if_unsupported(&name, &name)?;
        match table::find(&name) {
            Some((_, Meaning::Ignored(_, values))) if self.runs_a_model() => {
                if value.is_none() {
                    self.skip_values(&name, values)?;
                }
                if !self.out.ignored.contains(&name) {
                    self.out.ignored.push(name);
                }
                Ok(())
            }
            _ => Err(self.unknown(&name)),
        }
    }

    /// Passes on one of our own flags. `attached` is the whole argument and its value, if it has a
    /// `=`.
    fn keep(&mut self, flag: &Arg, name: &str, attached: Option<(&OsStr, &str)>) {
        let long = spelling(flag);
        self.seen.push(long.clone());
        let needs_value = flag
            .get_num_args()
            .is_some_and(|count| count.min_values() > 0);
        match attached {
            Some((arg, _)) if arg.to_str().is_none() => self.out.args.push(arg.to_owned()),
            Some((_, value)) => self.out.args.push(joined(&long, value.as_ref())),
            None => match self.rest.next_if(|_| needs_value) {
                // The two are joined, so that clap cannot take the value for a flag.
                Some(value) if is_flag(&value) => self.out.args.push(joined(&long, &value)),
                Some(value) => self.out.args.extend([long.into(), value]),
                // `-h` and `--help` differ.
                None if name.len() == 2 => self.out.args.push(name.into()),
                None => self.out.args.push(long.into()),
            },
        }
    }

    fn skip_values(&mut self, name: &str, values: ValueCount) -> Result<()> {
        match values {
            ValueCount::Zero => {}
            ValueCount::Switch => {
                self.rest
                    .next_if(|next| table::SWITCH_WORDS.iter().any(|word| next == word));
            }
            ValueCount::One => {
                // `-ngl $UNSET --process-output` must not lose the flag that matters.
                let value = self
                    .rest
                    .next()
                    .map(|value| value.to_string_lossy().replace('_', "-"));
                let is_known =
                    |value: &str| self.own_flag(value).is_some() || table::find(value).is_some();
                ensure!(
                    value.is_some_and(|value| !is_known(&value)),
                    "{name} needs a value"
                );
            }
        }
        Ok(())
    }

    /// Adds the flags that llama.cpp's variables stand for, unless the command line settles the
    /// matter.
    fn inherit(&mut self, environment: &dyn Fn(&str) -> Option<OsString>) -> Result<()> {
        // Any flag of one list on the command line overrides the variables of all its flags.
        const RIVALS: [&[&str]; 2] = [
            &[
                "--model",
                "--hf-repo",
                "--hf-file",
                "--model-url",
                "--docker-repo",
            ],
            &["--rope-scale", "--rope-freq-scale"],
        ];
        for &(variable, name) in table::VARIABLES {
            let Some(value) = environment(variable).filter(|value| !value.is_empty()) else {
                continue;
            };
            let has_rival = RIVALS
                .iter()
                .any(|rivals| rivals.contains(&name) && self.saw(rivals));
            if self.saw(&[name]) || has_rival {
                continue;
            }
            refuse_if_unsupported(name, variable)?;
            let Some(flag) = self.own_flag(name) else {
                continue;
            };
            if flag.get_action().takes_values() {
                self.out.args.push(joined(name, &value));
            } else if ["1", "true", "on", "enabled"]
                .iter()
                .any(|word| value == *word)
            {
                self.out.args.push(name.into());
            } else {
                continue;
            }
            self.out.inherited.push(variable);
        }
        Ok(())
    }

    fn saw(&self, names: &[&str]) -> bool {
        self.seen.iter().any(|seen| names.contains(&seen.as_str()))
    }

    /// The peers' flags make sense only where a model is named.
    fn runs_a_model(&self) -> bool {
        self.own_flag("--model").is_some()
    }

    fn own_flag(&self, name: &str) -> Option<&'a Arg> {
        let named = |name: &str| {
            self.command
                .get_arguments()
                .find(|flag| clap_names(flag).any(|known| known == name))
        };
        if let Some(flag) = named(name) {
            return Some(flag);
        }
        match table::find(name)? {
            // The last spelling is the one that clap knows.
            (spellings, Meaning::Spelling) => named(spellings.rsplit('|').next()?),
            _ => None,
        }
    }

    /// Lists every spelling of our own flags. A flag that is refused or has no effect is never
    /// worth suggesting.
    fn suggestible_names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.command.get_arguments().flat_map(clap_names).collect();
        for (spellings, meaning) in table::flags() {
            if matches!(meaning, Meaning::Spelling) {
                let own = spellings
                    .split('|')
                    .filter(|spelling| self.own_flag(spelling).is_some());
                names.extend(own.map(str::to_owned));
            }
        }
        names
    }

    fn unknown(&self, name: &str) -> anyhow::Error {
        let known = self.suggestible_names().into_iter();
        let flag_before_digits = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let meant = match self.own_flag(flag_before_digits) {
            Some(flag) if flag.get_action().takes_values() => Some(format!(
                "{flag_before_digits} {}",
                &name[flag_before_digits.len()..]
            )),
            _ => nearest(name, known),
        };
        let name = name.escape_debug();
        match meant {
            Some(meant) => anyhow!("unknown flag {name} (did you mean {meant}?)"),
            None => anyhow!("unknown flag {name} (--help lists the flags)"),
        }
    }
}

/// Fails if the table refuses the flag `name`, which the user wrote as `typed`.
fn refuse_if_unsupported(name: &str, typed: &str) -> Result<()> {
    match table::find(name) {
        Some((_, Meaning::Refused(reason))) => bail!("{typed} is not supported: {reason}"),
        _ => Ok(()),
    }
}

fn is_flag(arg: &OsStr) -> bool {
    matches!(arg.as_encoded_bytes(), [b'-', _, ..])
}

/// Returns the names that clap knows a flag by, with their dashes, the main long one first.
fn clap_names(flag: &Arg) -> impl Iterator<Item = String> {
    let longs = flag
        .get_long()
        .into_iter()
        .chain(flag.get_all_aliases().unwrap_or_default());
    let shorts = flag
        .get_short()
        .into_iter()
        .chain(flag.get_all_short_aliases().unwrap_or_default());
    longs
        .map(|long| format!("--{long}"))
        .chain(shorts.map(|short| format!("-{short}")))
}

fn spelling(flag: &Arg) -> String {
    clap_names(flag).next().unwrap_or_default()
}

fn joined(name: &str, value: &OsStr) -> OsString {
    [name.as_ref(), value].join(OsStr::new("="))
}

/// Returns the candidate nearest to `typo`, if one is near enough. The first wins a tie.
fn nearest(typo: &str, candidates: impl Iterator<Item = String>) -> Option<String> {
    let typed = typo.trim_start_matches('-');
    // One letter resembles every short flag, and a pasted text resembles none.
    if !(2..=64).contains(&typed.len()) {
        return None;
    }
    let allowed = typed.len().div_ceil(4);
    let edits_to = |candidate: &String| {
        let name = candidate.trim_start_matches('-');
        let edits = strsim::osa_distance(typed, name);
        // An abbreviation is near enough however much it leaves out.
        if typed.len() >= 3 && name.starts_with(typed) {
            edits.min(allowed)
        } else {
            edits
        }
    };
    candidates
        .filter(|candidate| edits_to(candidate) <= allowed)
        .min_by_key(edits_to)
}
