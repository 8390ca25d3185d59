//! Each reader of outside bytes, followed by what the program does with its result.

#[allow(dead_code, reason = "the readers use a part")]
#[path = "../tokenizer/samples.rs"]
pub mod samples;
#[path = "../support/mod.rs"]
pub mod support;
#[allow(dead_code, reason = "the readers use a part")]
#[path = "../tokenizer/vocabularies.rs"]
mod vocabularies;

use std::io::sink;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, ensure};
use lim_imatrix::engine::{Checkpoints, Identity, Plan};
use lim_imatrix::gguf::Gguf;
use lim_imatrix::imatrix::{Format, Imatrix};
use lim_imatrix::jobs::{Request, State, checkpoint_progress, restore};
use lim_imatrix::kernels::Workspace;
use lim_imatrix::model::Model;
use lim_imatrix::quant::GgmlType;
use lim_imatrix::recipe::{Palette, Planner, Quantizer, Ties, TypePolicy};
use lim_imatrix::report;
use lim_imatrix::stats::{Ranking, Report, Scope};
use lim_imatrix::text::{ChunkOptions, Marker, Text, TextSource, Tokenizer, chunks};
use tempfile::TempDir;

use self::support::in_process;

pub type Reader = fn(&[u8]) -> Result<()>;

pub const ALL: [(&str, Reader); 5] = [
    ("model", model),
    ("imatrix", imatrix),
    ("report", report),
    ("checkpoint", checkpoint),
    ("text", text),
];

/// The model of the stored files.
static MODEL: LazyLock<Model> = LazyLock::new(|| {
    in_process::bind(support::tiny::Tiny::new("mixtral").build().bytes(), 16).unwrap()
});

fn file_with(bytes: &[u8]) -> Result<(TempDir, PathBuf)> {
    let folder = TempDir::new()?;
    let path = folder.path().join("input.checkpoint");
    std::fs::write(&path, bytes)?;
    Ok((folder, path))
}

/// A GGUF header. Weights follow it here, so that no effort goes into changing those.
fn model(header: &[u8]) -> Result<()> {
    let filled_with = |byte: u8| Gguf::from_bytes([header, &vec![byte; 3 << 20]].concat());
    let mut gguf = filled_with(0x3c)?;
    // No other byte makes a table of experts valid.
    if gguf.tensors().iter().any(|each| each.ty == GgmlType::I32) {
        gguf = filled_with(0)?;
    }
    let tokenizer = Tokenizer::from_metadata(&gguf.metadata)?;
    let mut tokens = tokenizer.encode("a <s>é 12".as_bytes(), true);
    tokens.resize(4, 0);
    let model = Model::bind(gguf, &in_process::options(tokens.len()))?;
    ensure!(tokenizer.vocab_len() <= model.vocabulary());
    let request = in_process::request(&model, std::slice::from_ref(&tokens), None);
    run(request, &mut State::new(&request))
}

fn imatrix(bytes: &[u8]) -> Result<()> {
    let (_folder, path) = file_with(bytes)?;
    let mut imatrix = Imatrix::read(&path, 512)?;
    imatrix.merge(&imatrix.clone())?;
    imatrix.provenance.flaws();
    // Most inputs do not fit, which is no fault of the reader.
    let _ = imatrix.clone().fit_to(&MODEL.gguf);
    for format in [Format::Dat, Format::Gguf] {
        imatrix.statistics(format);
        imatrix.write(&path, format)?;
        Imatrix::read(&path, 512).expect("what was written can be read");
    }
    Ok(())
}

fn report(json: &[u8]) -> Result<()> {
    let report = Report::from_json(json)?;
    report::write_html(&report, &mut sink())?;
    report::write_similarity(&report, &mut sink())?;
    report::write_lim_scores(&report, &mut sink())?;
    report::write_weight_scores(&report, &mut sink())?;
    for &by in Ranking::ALL {
        report::write_ranking(
            by,
            &report.rank(by, Scope::Experts).unwrap_or_default(),
            &mut sink(),
        )?;
    }
    for (by, quantizer) in [
        (Ranking::Ffn, Quantizer::Ik),
        (Ranking::Sensitivity, Quantizer::Llama),
    ] {
        let policy = TypePolicy {
            ties: Ties::All,
            ..TypePolicy::new(Palette::standard(quantizer))
        };
        let planner = Planner::new(&report, by, &policy)?;
        let limit = planner
            .feasible()
            .start()
            .midpoint(*planner.feasible().end());
        let recipe = planner.plan(limit)?;
        assert!(recipe.file_bytes <= limit);
        recipe.rules();
    }
    Ok(())
}

/// The header, a line end and the arrays, for the job of the stored checkpoints. The checksum is added here.
fn checkpoint(content: &[u8]) -> Result<()> {
    let header_len = content
        .iter()
        .position(|&byte| byte == b'\n')
        .context("there is no header")?;
    let (header, arrays) = (&content[..header_len], &content[header_len + 1..]);
    let chunks = vec![vec![7; 16]; 2];
    let probes = in_process::probes(&MODEL, &chunks)?;
    // The probes of another set would be dropped unread.
    let opening = format!(r#"{{"probe_set":"{}","#, probes.fingerprint());
    let header = [opening.as_bytes(), header.get(1..).unwrap_or_default()].concat();
    let (_folder, path) = file_with(&support::released::join_checkpoint(&header, arrays))?;

    let request = in_process::request(&MODEL, &chunks, Some(&probes));
    let fitting = plan(&request)?;
    let output = path.with_extension("");
    let mut checkpoints = Checkpoints::beside(
        &output,
        Identity::new(),
        &MODEL.gguf,
        checkpoint_progress,
        None,
    );
    let opened = checkpoints.resume(|content, arrays| {
        restore(content, arrays, &request, &Workspace::default(), &fitting)
    })?;
    run(
        request,
        &mut opened.context("there is no checkpoint")?.content.state,
    )
}

/// A text file, with one more byte at its end that chooses the vocabulary and the flags.
fn text(bytes: &[u8]) -> Result<()> {
    static TOKENIZERS: LazyLock<Vec<Tokenizer>> = LazyLock::new(|| {
        vocabularies::every_kind()
            .iter()
            .map(|(_, keys)| vocabularies::load(keys))
            .collect()
    });
    let (&choice, bytes) = bytes.split_last().context("there is no text")?;
    let tokenizer = &TOKENIZERS[usize::from(choice / 8) % TOKENIZERS.len()];
    let [parse_special, escapes, splits] = [1, 2, 4].map(|bit| choice & bit != 0);
    let whole = tokenizer.encode(bytes, parse_special);
    assert!(
        whole
            .iter()
            .all(|&id| (id as usize) < tokenizer.vocab_len())
    );
    assert!(whole.starts_with(&tokenizer.encode_start(&bytes[..bytes.len() / 2], parse_special)));

    let (_folder, path) = file_with(bytes)?;
    let split_on = splits.then(|| Marker::Kept("\n".into()));
    let options = ChunkOptions {
        chunk_size: 4,
        skip: 1,
        limit: Some(3),
        parse_special,
        split_on,
        memory: 1 << 20,
    };
    chunks(
        tokenizer,
        &Text::load(&[TextSource::File(path)], escapes)?,
        &options,
    )
    .map(drop)
}

fn plan(request: &Request) -> Result<Plan> {
    in_process::plan(&request.needs(0), 1, 256 << 20)
}

/// Runs the chunks that are left.
fn run(request: Request, state: &mut State) -> Result<()> {
    // One thread makes the coverage of an input repeatable.
    static POOL: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
        rayon::ThreadPoolBuilder::new()
            .num_threads(1)
            .build()
            .unwrap()
    });

    let plan = plan(&request)?;
    let workspace = Workspace::default();
    POOL.install(|| {
        in_process::calibrate(&mut in_process::driver(&plan, &workspace), request, state)
    })
    .map_err(|halt| anyhow!("{halt:?}"))
}
