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
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, anyhow, ensure};
use lim_imatrix::calibrate::*;
use lim_imatrix::gguf::Gguf;
use lim_imatrix::imatrix::{Format, Imatrix};
use lim_imatrix::kernels::{Arithmetic, Kernel};
use lim_imatrix::model::{Engine, Model, ModelOptions};
use lim_imatrix::quant::is_quantizable;
use lim_imatrix::recipe::{Palette, Quantizer, Ties, rules};
use lim_imatrix::report::{self, Ranking, Report, Scope};
use lim_imatrix::text::{ChunkOptions, Text, TextSource, Tokenizer, chunks};
use tempfile::TempDir;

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
    let gguf = Gguf::from_bytes(support::tiny::Tiny::new("mixtral").build().bytes()).unwrap();
    Model::bind(
        gguf,
        &ModelOptions {
            context: 16,
            ..Default::default()
        },
    )
    .unwrap()
});

fn file_with(bytes: &[u8]) -> Result<(TempDir, PathBuf)> {
    let folder = TempDir::new()?;
    let path = folder.path().join("input.checkpoint");
    std::fs::write(&path, bytes)?;
    Ok((folder, path))
}

/// A GGUF header. Weights follow it here, so that no effort goes into changing those.
fn model(header: &[u8]) -> Result<()> {
    static WEIGHTS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0x3c; 1 << 20]);
    let gguf = Gguf::from_bytes([header, &WEIGHTS].concat())?;
    let tokenizer = Tokenizer::from_metadata(&gguf.metadata)?;
    let mut tokens = tokenizer.encode("a <s>é 12".as_bytes(), true);
    tokens.resize(4, 0);
    let model = Model::bind(
        gguf,
        &ModelOptions {
            context: tokens.len(),
            ..Default::default()
        },
    )?;
    ensure!(tokenizer.vocab_len() <= model.vocabulary());
    let job = job(&model, std::slice::from_ref(&tokens), None);
    run(&job, &mut State::new(&job))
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
        let planner = report.planner(by, &Palette::standard(quantizer), Ties::All)?;
        let limit = planner
            .feasible()
            .start()
            .midpoint(*planner.feasible().end());
        let recipe = planner.plan(limit)?;
        assert!(recipe.file_bytes <= limit);
        rules(&recipe.choices, quantizer);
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
    let (_folder, path) = file_with(&support::released::join_checkpoint(header, arrays))?;

    let chunks = vec![vec![7; 16]; 2];
    let probes = ProbeSet::new(&MODEL, &chunks, Some(1), 1, (0, 1), |tensor| {
        is_quantizable(&tensor.name, &tensor.shape)
    })?;
    let job = job(&MODEL, &chunks, Some(&probes));
    let mut checkpoints = Checkpoints::beside(&path.with_extension(""), Identity::new(), None);
    run(
        &job,
        &mut checkpoints
            .resume(&job, &plan(&job)?)?
            .context("there is no checkpoint")?
            .state,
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
    let split_on = splits.then(|| "\n".into());
    let options = ChunkOptions {
        chunk_size: 4,
        skip: 1,
        limit: Some(3),
        parse_special,
        split_on,
    };
    chunks(
        tokenizer,
        &Text::load(&[TextSource::File(path)], escapes)?,
        &options,
    )
    .map(drop)
}

fn job<'a>(model: &'a Model, chunks: &'a [Vec<u32>], probes: Option<&'a ProbeSet>) -> Job<'a> {
    Job {
        model,
        chunks,
        perplexity: true,
        similarity: true,
        input_cosines: true,
        probes,
        skips_bad_chunks: true,
    }
}

fn plan(job: &Job) -> Result<Plan> {
    Plan::new(
        &Needs::of_job(job, 0),
        None,
        Memory {
            available: 256 << 20,
            resident: 0,
            peak_resident: 0,
        },
        1,
    )
}

/// Runs the chunks that are left.
fn run(job: &Job, state: &mut State) -> Result<()> {
    struct Silent;
    impl Listener for Silent {
        fn advance(&self, _: f64) {}
        fn wave_done(&mut self, _: &Totals) {}
        fn warn(&self, _: &str) {}
        fn setback(&self, _: Setback) {}
        fn expect(&self, _: f64) {}
    }
    // One thread makes the coverage of an input repeatable.
    static POOL: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
        rayon::ThreadPoolBuilder::new()
            .num_threads(1)
            .build()
            .unwrap()
    });

    let (plan, kernel, stop) = (&plan(job)?, Kernel::available()[0], &AtomicBool::new(false));
    let engine = Engine {
        kernel,
        arithmetic: Arithmetic::I16,
        batch_rows: plan.batch_rows,
        stop,
    };
    POOL.install(|| {
        Runner {
            job,
            plan,
            engine,
            checkpoints: None,
            listener: &mut Silent,
        }
        .run_chunks(state)
    })
    .map_err(|halt| anyhow!("{halt:?}"))
}
