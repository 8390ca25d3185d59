//! Compares ids with those of `llama-tokenize`, found in the folder `LLAMA_CPP_BIN`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use lim_imatrix::gguf::{Gguf, Metadata};
use lim_imatrix::text::Tokenizer;
use xxhash_rust::xxh3::xxh3_64;

use crate::samples::{PROSE, jumble};
use crate::vocabularies::{
    NEWER_PRE_TOKENIZERS, PRE_TOKENIZERS, bpe, bpe_with, byte_id, latest_kinds, load, named,
    older_kinds, save, with_pre,
};

/// Digests of the ids that `llama-tokenize` b9222 gives for `hard_text` with each of `older_kinds`. Where a rule
/// has been corrected since, they are those of its former version.
const RECORDED: &str = "\
    spm:45fc183a phi3:f4d9a4d1 unprefixed:a90eed41 gemma4:f082dad7 default:f9e8b0d7 gpt-2:7768e11b \
    smollm:dfebc3df falcon:3039cbb1 llama-bpe:11aacba2 dbrx:091ea544 qwen2:139e16d4 qwen35:60ac134b \
    deepseek-llm:b1baa22a deepseek-coder:56419494 deepseek-v3:6e5346fb tekken:c4b4065e gpt-4o:8fd46f36 \
    kimi-k2:27078f4c seed-coder:46a80264 bloom:6d9c1c7d viking:cc412fe1";

/// The same for b10572 and `harder_text`, with each of `NEWER_PRE_TOKENIZERS`.
const RECORDED_NEWER: &str = "\
    afmoe:6da8e417 chameleon:6a829a2b cohere2moe:813bcec6 exaone-moe:82bb0726 jais-2:6bd52066 \
    laguna:121b974f llada-moe:80117e84 mellum2:89c7e8bb minicpm5:dbb5e8eb sarvam-moe:51c8960a \
    superbpe:5541db34 talkie:db605929 tiny_aya:813bcec6 youtu:6ed0e9c5";

/// The same for the library in llama-cpp-python 0.3.38, with each of `latest_kinds`. The text is `harder_text`, and
/// then each of `OPENINGS`.
const RECORDED_LATEST: &str = "\
    domyn-edge:53769308 domyn-small:e856be8e flint:a4ea2b3d glm4:e3910ff3 glm5:e3910ff3 gpt-4o:bfff30b3 hy_v4:e99e9ba0 \
    inkling2:e672b75b k2-horizon:d0851e39 pixtral:842fd598 spark2_5:e477db24 tekken:842fd598 tekken-num3:d5cb83c0 \
    ufakzeka:e843d3a3 spm-first:3b6f101c bpe-first:afbdeeb0";
const OPENINGS: [&str; 3] = [" the", "▁the", "<|im_start|>the"];

/// Returns the tokenizer as it was before any correction of its rule.
fn uncorrected(metadata: &Metadata) -> Tokenizer {
    Tokenizer::former(metadata)
        .unwrap()
        .unwrap_or_else(|| load(metadata))
}

fn with_bos(tokenizer: &Tokenizer, text: &[u8], parse_special: bool) -> Vec<u32> {
    let ids = tokenizer.encode(text, parse_special);
    tokenizer.bos().into_iter().chain(ids).collect()
}

fn digest(ids: &[u32]) -> String {
    let bytes: Vec<_> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    format!("{:08x}", xxh3_64(&bytes) as u32)
}

fn llama_tokenize(model: &Path, text: &[u8], parse_special: bool) -> Vec<u32> {
    let folder =
        env::var_os("LLAMA_CPP_BIN").expect("LLAMA_CPP_BIN names the folder of llama-tokenize");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let output = Command::new(Path::new(&folder).join("llama-tokenize"))
        .args(["--ids", "--no-escape", "--log-disable"])
        .args((!parse_special).then_some("--no-parse-special"))
        .args([Path::new("-m"), model, Path::new("-f"), file.path()])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{model:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Describes the first difference, if there is one.
fn compare(model: &Path, parse_special: bool) -> Option<String> {
    let metadata = Gguf::open(model).unwrap().metadata;
    let text = &hard_text_for(&metadata);
    let ours = with_bos(&uncorrected(&metadata), text, parse_special);
    let theirs = llama_tokenize(model, text, parse_special);
    let at = (0..ours.len().max(theirs.len())).find(|&at| ours.get(at) != theirs.get(at))?;
    let tokens: Vec<_> = metadata
        .array("tokenizer.ggml.tokens")
        .ok()??
        .strings()?
        .collect();
    let show = |ids: &[u32]| -> Vec<_> {
        let near = ids.iter().skip(at.saturating_sub(4)).take(10);
        near.map(|&id| String::from_utf8_lossy(tokens[id as usize]))
            .collect()
    };
    Some(format!(
        "{model:?}, token {at}: {:?}, but llama.cpp has {:?}",
        show(&ours),
        show(&theirs)
    ))
}

fn hard_text() -> Vec<u8> {
    let mut text = (PROSE.to_owned() + &jumble(7, 20_000)).into_bytes();
    for run in ["a", " ", "\n", "7", "=", "中", " \n"] {
        text.extend(run.repeat(301).bytes().chain(*b"x"));
    }
    text.extend(b"caf\xE9 au lait \x80\xBF \xFF \xE4\xB8 cut \xF0\x9F\x99");
    text
}

/// Adds what only the newer rules tell apart.
fn harder_text() -> Vec<u8> {
    let mut text =
        "aIMGIMGABZb IMGIMGABCDEZ <sentinel:12>a ㄅㄆa ㄱa ｶﾅa ไทย๑๒3๔5 ກາ ⼀a ﹏a —a ".to_owned();
    for len in (1..20).chain([511, 513, 1100]) {
        text += &format!("a{}b{} ", " ".repeat(len), "7".repeat(len));
    }
    [text.into_bytes(), hard_text()].concat()
}

/// b9222 does not count `~` as a symbol, which llama.cpp has since corrected. Only DeepSeek-V3's rule shows it.
fn hard_text_for(metadata: &Metadata) -> Vec<u8> {
    let mut text = hard_text();
    if Tokenizer::former(metadata).unwrap().is_some() {
        text.retain(|&byte| byte != b'~');
    }
    text
}

fn assert_same_ids(models: &[PathBuf], modes: &[bool]) {
    assert!(!models.is_empty(), "there is no vocabulary to compare");
    let runs = models
        .iter()
        .flat_map(|model| modes.iter().map(move |&mode| (model, mode)));
    let differences: Vec<_> = runs
        .filter_map(|(model, mode)| compare(model, mode))
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn ids_are_the_recorded_ones() {
    let text = hard_text();
    let digests = older_kinds().into_iter().map(|(name, metadata)| {
        let ids = with_bos(&uncorrected(&metadata), &text, true);
        format!("{name}:{}", digest(&ids))
    });
    assert_eq!(digests.collect::<Vec<_>>().join(" "), RECORDED);
}

#[test]
fn ids_of_the_newer_rules_are_the_recorded_ones() {
    let text = harder_text();
    let digests = named(NEWER_PRE_TOKENIZERS)
        .into_iter()
        .map(|(name, metadata)| {
            let ids = with_bos(&uncorrected(&metadata), &text, true);
            format!("{name}:{}", digest(&ids))
        });
    assert_eq!(digests.collect::<Vec<_>>().join(" "), RECORDED_NEWER);
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN of b10572"]
fn the_newer_recorded_ids_are_those_of_llama_cpp() {
    let text = harder_text();
    let model = tempfile::NamedTempFile::new().unwrap();
    let digests = named(NEWER_PRE_TOKENIZERS)
        .into_iter()
        .map(|(name, metadata)| {
            save(&metadata, model.path());
            let ids = llama_tokenize(model.path(), &text, true);
            format!("{name}:{}", digest(&ids))
        });
    assert_eq!(digests.collect::<Vec<_>>().join(" "), RECORDED_NEWER);
}

fn latest_digests(ids_of: impl Fn(&Metadata, &[u8]) -> Vec<u32>) -> String {
    let texts = [vec![harder_text()], OPENINGS.map(Vec::from).to_vec()].concat();
    let digests = latest_kinds().into_iter().map(|(name, metadata)| {
        let ids = Vec::from_iter(texts.iter().flat_map(|text| ids_of(&metadata, text)));
        format!("{name}:{}", digest(&ids))
    });
    digests.collect::<Vec<_>>().join(" ")
}

#[test]
fn ids_of_the_latest_rules_are_the_recorded_ones() {
    let digests = latest_digests(|metadata, text| with_bos(&load(metadata), text, true));
    assert_eq!(digests, RECORDED_LATEST);
}

#[test]
#[ignore = "needs LLAMA_CPP_PYTHON"]
fn the_latest_recorded_ids_are_those_of_the_library() {
    const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/llama_library/main.py");
    let python = env::var_os("LLAMA_CPP_PYTHON")
        .expect("LLAMA_CPP_PYTHON names a Python with llama-cpp-python");
    let folder = tempfile::tempdir().unwrap();
    let files = ["model.gguf", "text.txt"].map(|name| folder.path().join(name));
    let digests = latest_digests(|metadata, text| {
        save(metadata, &files[0]);
        fs::write(&files[1], text).unwrap();
        let output = Command::new(&python)
            .args(["-B", SCRIPT, "tokenize"])
            .args(&files)
            .output()
            .unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    });
    assert_eq!(digests, RECORDED_LATEST);
}

#[test]
fn a_tilde_is_a_symbol_as_in_llama_cpp_since_afd439df1() {
    for name in ["deepseek-v3", "hunyuan-dense", "joyai-llm"] {
        // This digest is of the ids from `llama-tokenize` 3af988fab.
        assert_eq!(
            digest(&load(&bpe(name)).encode(&hard_text(), true)),
            "61c45b80",
            "{name}"
        );
        let spaced = load(&bpe_with(name, &["Ġ ~".into()], &[]));
        assert_eq!(
            spaced.encode(b"a ~5", false),
            [byte_id(b'a'), byte_id(255) + 1, byte_id(b'5')]
        );
    }
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn the_recorded_ids_are_those_of_llama_cpp() {
    let (text, model) = (hard_text(), tempfile::NamedTempFile::new().unwrap());
    let digests = older_kinds().into_iter().map(|(name, metadata)| {
        save(&metadata, model.path());
        format!(
            "{name}:{}",
            digest(&llama_tokenize(model.path(), &text, true))
        )
    });
    assert_eq!(digests.collect::<Vec<_>>().join(" "), RECORDED);
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn every_kind_and_pre_tokenizer_name_gives_the_same_ids() {
    let folder = tempfile::tempdir().unwrap();
    let write = |(name, metadata): (&str, _)| {
        let path = folder.path().join(format!("{name}.gguf"));
        save(&metadata, &path);
        path
    };
    assert_same_ids(
        &older_kinds().into_iter().map(write).collect::<Vec<_>>(),
        &[false, true],
    );
    let base = bpe("default");
    let aliases = PRE_TOKENIZERS
        .iter()
        .flat_map(|names| names.split(' ').skip(1));
    assert_same_ids(
        &aliases
            .map(|name| write((name, with_pre(&base, name))))
            .collect::<Vec<_>>(),
        &[false],
    );
}

#[test]
#[ignore = "needs LLAMA_CPP_BIN and LIM_TEST_VOCABS"]
fn real_vocabularies_give_the_same_ids() {
    let list =
        env::var_os("LIM_TEST_VOCABS").expect("LIM_TEST_VOCABS lists GGUF files or their folders");
    let mut models = vec![];
    for path in env::split_paths(&list) {
        match fs::read_dir(&path) {
            Ok(entries) => {
                models.extend((entries.map(|entry| entry.unwrap().path())).filter(|path| {
                    path.extension()
                        .is_some_and(|extension| extension == "gguf")
                }))
            }
            Err(_) => models.push(path),
        }
    }
    assert_same_ids(&models, &[false, true]);
}
