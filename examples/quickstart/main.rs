//! From nothing to an importance matrix: `cargo run --release --example quickstart`.
//!
//! Downloads a small model (260 MiB), converts it to GGUF and runs the main job on `calibration.txt`.

mod convert;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use lim_imatrix::hub::{Event, Settings};

const OWNER: &str = "HuggingFaceTB";
const NAME: &str = "SmolLM2-135M-Instruct";

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let folder = in_project("target/quickstart");
    let model = folder.join(format!("{NAME}-BF16.gguf"));
    if !model.exists() {
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        eprintln!("Fetching {OWNER}/{NAME}");
        let sources = download()?;
        eprintln!("Converting it to {}", model.display());
        convert::convert(NAME, &sources, &model)?;
    }

    let (text, output) = (
        in_project("examples/quickstart/calibration.txt"),
        folder.join("imatrix.dat"),
    );
    let command = [
        Path::new("lim-imatrix"),
        "-m".as_ref(),
        &model,
        "-f".as_ref(),
        &text,
        "-o".as_ref(),
        &output,
        "--layer-similarity".as_ref(),
    ];
    let status = lim_imatrix::cli::main(command.map(|word| word.as_os_str().to_owned()));
    if status == ExitCode::SUCCESS {
        eprintln!(
            "\nAfter `cargo install --path .`, this command does the same. Give it your own model and text:\n\n    {}",
            command.map(shell_word).join(" ")
        );
    }
    Ok(status)
}

fn download() -> Result<[PathBuf; 4]> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let mut show = |event: Event| match event {
        Event::Note(note) => bar.suspend(|| eprintln!("{note}")),
        Event::Bytes { file, done, total } => {
            bar.set_message(file.to_owned());
            bar.set_length(total);
            bar.set_position(done);
        }
    };
    let paths =
        Settings::from_env()?.fetch_files(&format!("{OWNER}/{NAME}"), &convert::SOURCES, &mut show);
    bar.finish_and_clear();
    Ok(paths?.try_into().expect("one path for each file"))
}

/// Relative to the current folder where that is possible, to keep the printed command short.
fn in_project(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    let relative = env::current_dir()
        .ok()
        .and_then(|here| path.strip_prefix(here).ok());
    relative.unwrap_or(&path).to_owned()
}

fn shell_word(path: &Path) -> String {
    let word = path.to_string_lossy();
    let is_plain = word
        .chars()
        .all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
