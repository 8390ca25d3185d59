//! The forms and formats of records, their limits, and how short ones are packed.

use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::write::GzEncoder;
use lim_imatrix::gguf::Gguf;
use lim_imatrix::text::{CalibrationData, ChunkOptions, Corpus, DataRequest, Tokenizer};
use serde_json::json;

use crate::datasets::{text_records, texts, tokenize};
use crate::harness::{Folder, check_each};

/// The texts that `tests/data/datasets/generate.py` stores.
const TEXTS: [&str; 2] = ["One, two.", "A \"second\"\ntext."];
const WITH_TEMPLATE: &str = "--chat-template-file t.jinja";

fn folder_with_stored_files() -> Folder {
    let folder = Folder::new("llama");
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/datasets");
    for file in fs::read_dir(stored).unwrap().map(Result::unwrap) {
        if file.path().is_file() {
            fs::copy(file.path(), folder.path("").join(file.file_name())).unwrap();
        }
    }
    folder.write(
        "t.jinja",
        "{% for m in messages %}[{{ m.role[0] }}]{{ m.thinking }}{{ m.content }}\
         {% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}",
    );
    folder
}

pub fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(vec![], Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// Spells the chunks of a job without their BOS. Each has room for 8 bytes.
pub fn chunks_of(folder: &Folder, dataset: &str, limit: Option<usize>) -> Vec<String> {
    let data = CalibrationData::load(&DataRequest {
        sources: &[],
        escapes: false,
        datasets: &[folder.path(dataset)],
        text_fields: &[],
        template_file: Some(folder.path("t.jinja").as_path()).filter(|path| path.exists()),
        skips_bad_records: false,
    });
    let options = ChunkOptions {
        chunk_size: 9,
        skip: 0,
        limit,
        parse_special: true,
        split_on: None,
        memory: 1 << 30,
    };
    let metadata = &Gguf::open(&folder.path("model.gguf")).unwrap().metadata;
    let tokenizer = Tokenizer::from_metadata(metadata).unwrap();
    let corpus = Corpus::cut(&data.unwrap(), &tokenizer, metadata, &options).unwrap();
    let spell = |&id: &u32| id.checked_sub(3).map_or('$', |byte| char::from(byte as u8));
    let chunks = corpus.chunks.iter();
    chunks
        .map(|ids| ids[1..].iter().map(spell).collect())
        .collect()
}

#[test]
fn every_format_gives_the_same_texts() {
    let folder = folder_with_stored_files();
    let lines = text_records(&TEXTS);
    let quoted = "\"A \"\"second\"\"\r\ntext.\"";
    let [first, second] = TEXTS.map(|text| json!({"Content": text, "title": "no"}));
    let files: [(&str, Vec<u8>); 11] = [
        ("strings.json", json!(TEXTS).to_string().into()),
        (
            "strings.jsonl",
            format!("{}\n{}", json!(TEXTS[0]), json!(TEXTS[1])).into(),
        ),
        ("indented.json", format!("{first:#}\n{second:#}").into()),
        (
            "set.jsonl.gz",
            [
                gzip(&text_records(&TEXTS[..1])),
                gzip(&text_records(&TEXTS[1..])),
            ]
            .concat(),
        ),
        (
            "set.jsonl.zst",
            zstd::encode_all(lines.as_bytes(), 0).unwrap(),
        ),
        (
            "nan.jsonl",
            lines
                .replace('}', ", \"a\": NaN, \"b\": [-Infinity, \"\\ud83d\"]}")
                .into(),
        ),
        (
            "set.csv",
            format!("id,text\n1,\"One, two.\"\n2,{quoted}\n").into(),
        ),
        (
            "pandas.csv",
            format!(",review,stars\n0,\"One, two.\",5\n1,{quoted},4\n").into(),
        ),
        (
            "excel.csv",
            format!("\u{feff}ID; Text\r\n1;One, two.\r\n;\r\n2;{quoted}\r\n").into(),
        ),
        (
            "set.tsv",
            format!("text\tby\nOne, two.\tme\n{quoted}\tyou").into(),
        ),
        (
            "set.csv.gz",
            gzip(&format!("text\n\"One, two.\"\n{quoted}")),
        ),
    ];
    for (name, bytes) in &files {
        folder.write(name, bytes);
    }
    let stored = [
        "lz4.parquet",
        "brotli.parquet",
        "bytes.parquet",
        "sole.parquet",
    ];
    check_each(
        files.map(|(name, _)| name).into_iter().chain(stored),
        |name| {
            assert_eq!(texts(&folder, &format!("--dataset {name}")), TEXTS);
        },
    );
    tokenize(&folder, "--dataset sole.parquet").says(&["note", "only text field, sentence"]);

    let packed = gzip(&lines);
    folder.write("cut.jsonl.gz", &packed[..packed.len() - 12]);
    folder.refuses(
        "-m model.gguf --dataset cut.jsonl.gz --skip-bad-records",
        &["cut.jsonl.gz"],
    );
}

#[test]
fn calls_have_only_their_own_arguments() {
    let folder = folder_with_stored_files();
    check_each(["filled.jsonl", "json.parquet"], |name| {
        assert_eq!(
            texts(&folder, &format!("--dataset {name} {WITH_TEMPLATE}")),
            [r#"[a]{"city": "Oslo"}"#, r#"[a]{"ticker": "X"}"#]
        );
    });
}

#[test]
fn each_form_of_a_record_gives_all_its_parts() {
    let folder = folder_with_stored_files();
    let question = json!({"role": "user", "content": "Q"});
    let answer = json!({"role": "assistant", "content": "A"});
    let cases = [
        (
            json!({"instruction": "Q", "input": "", "output": "A"}),
            "[u]Q[a]A",
        ),
        (
            json!({"instruction": "Q", "context": "C", "response": "A"}),
            "[u]Q\nC[a]A",
        ),
        (
            json!({"system": "S", "history": [["q", "a"]], "instruction": "Q", "reasoning": "R", "output": "A"}),
            "[s]S[u]q[a]a[u]Q[a]RA",
        ),
        (json!({"prompt": "Q", "completion": "A"}), "[u]Q[a]A"),
        (
            json!({"prompt": [question], "completion": [answer]}),
            "[u]Q[a]A",
        ),
        (
            json!({"prompt": "Q", "chosen": [question, answer], "rejected": []}),
            "[u]Q[a]A",
        ),
        (json!({"dialog": [question, answer], "id": "x"}), "[u]Q[a]A"),
        (json!({"messages": [question], "response": "A"}), "[u]Q[a]A"),
        (json!([question, answer]), "[u]Q[a]A"),
        (json!([[question, answer]]), "[u]Q[a]A"),
        (json!({"instruction": "Q", "output": "A", "text": "T"}), "T"),
    ];
    check_each(cases, |(record, text)| {
        folder.write("set.jsonl", record.to_string());
        let flags = format!("--dataset set.jsonl {WITH_TEMPLATE}");
        assert_eq!(texts(&folder, &flags), [*text]);
    });

    // The model has no template of its own.
    folder.write("set.jsonl", r#"{"prompt": "Q", "completion": "A"}"#);
    assert_eq!(texts(&folder, "--dataset set.jsonl"), ["Q\nA"]);
}

#[test]
fn a_text_field_is_named_where_there_are_several() {
    let folder = Folder::new("llama");
    folder.write("set.csv", "Question,answer\nQ,A\n");
    folder.write("other.jsonl", text_records(&["T"]));
    folder.write("titled.csv", "Report,\ntext,by\nT,me\n");
    folder.refuses("-m model.gguf --dataset titled.csv", &["unnamed column 2"]);
    let job = "-m model.gguf --dataset set.csv";
    folder.refuses(job, &["line 2", "question, answer", "--text-field"]);
    assert_eq!(
        texts(&folder, "--dataset set.csv --text-field answer"),
        ["A"]
    );
    let both = "--dataset set.csv --dataset other.jsonl --text-field Question --text-field answer";
    assert_eq!(texts(&folder, both), ["Q\nA", "T"]);
    folder.refuses(
        "-m model.gguf --dataset other.jsonl --text-field txet",
        &["--text-field names txet"],
    );
}

#[test]
fn a_bad_line_is_skipped_and_costs_no_other() {
    let folder = Folder::new("llama");
    let lines: [&[u8]; 9] = [
        br#"{"text": "cut"#,
        br#"{"text": "cut\"#,
        br#"{"messages": [{"role": "user"},"#,
        b"{\"text\": \"caf\xe9\"}",
        b"{'text': 'Python'}",
        br#"{"error": "rate limit"}"#,
        b"null",
        b"[INFO] done",
        b"Traceback (most recent call last):",
    ];
    let [first, last] = ["first", "last"].map(|text| text_records(&[text]));
    check_each(lines, |line| {
        folder.write(
            "set.jsonl",
            [first.as_bytes(), line, b"\n", last.as_bytes()].concat(),
        );
        folder.refuses(
            "-m model.gguf --dataset set.jsonl",
            &["line 2", "--skip-bad-records"],
        );
        assert_eq!(
            texts(&folder, "--dataset set.jsonl --skip-bad-records"),
            ["first", "last"]
        );
    });
    folder.write("set.csv", "id,text\n1,first\n2,a,b\n3,last\n");
    let flags = "--dataset set.csv --skip-bad-records";
    assert_eq!(texts(&folder, flags), ["first", "last"]);
    tokenize(&folder, flags).says(&["left out: 1", "line 3", "3 cells"]);
}

#[test]
fn short_texts_are_packed_and_conversations_are_not() {
    let folder = folder_with_stored_files();
    let chat = json!({"messages": [{"role": "user", "content": "Q"}]});
    let before = text_records(&["ab", "", "cd\n", "efgh", "0123456789"]);
    let after = text_records(&["</s>Q", "ij", "k"]);
    folder.write("set.jsonl", format!("{before}{chat}\n{after}"));
    assert_eq!(
        chunks_of(&folder, "set.jsonl", None),
        ["ab\ncd\nef", "01234567", "[u]Q", "$Q", "gh\n89\nij", "k"]
    );
}

#[test]
fn a_job_on_far_too_few_tokens_says_so() {
    let folder = folder_with_stored_files();
    let plan = |flags: &str| {
        folder
            .run(&format!("-m model.gguf -c 64 --dry-run {flags}"))
            .succeeded()
    };
    folder.write("short.txt", "seven.");
    plan("--dataset short.txt").says(&["warning", "only 7 tokens"]);
    folder.write(
        "chats.jsonl",
        r#"{"prompt": "Q", "completion": "A"}"#.repeat(50),
    );
    plan(&format!(
        "--dataset chats.jsonl --chunks 40 {WITH_TEMPLATE}"
    ))
    .says(&["only 360 tokens", "raise --chunks"]);
    assert_eq!(plan("--dataset text.txt").stderr, "");
}

#[test]
fn a_record_past_a_limit_is_refused() {
    let folder = folder_with_stored_files();
    let chat = |count| {
        json!({"messages": vec![json!({"role": "user", "content": "a"}); count]}).to_string()
    };
    folder.write("long.jsonl", chat(10_001));
    folder.write("longer.jsonl", chat(200_000));
    folder.write(
        "bomb.jsonl.gz",
        gzip(&text_records(&[&"a".repeat(20 << 20)])),
    );
    folder.write("open.csv", format!("text\n\"{}", "a\n".repeat(10 << 20)));
    let job = format!("-m model.gguf --chunks 2 {WITH_TEMPLATE} --dataset");
    folder.refuses(
        &format!("{job} long.jsonl"),
        &["10001 messages", "limit is 10000"],
    );
    check_each(
        ["longer.jsonl", "bomb.jsonl.gz", "open.csv", "huge.parquet"],
        |name| {
            // Skipping it would make the chunks depend on the memory.
            let flags = "--memory-limit 128MiB --skip-bad-records";
            folder.refuses(
                &format!("{job} {name} {flags}"),
                &[name, "raise --memory-limit"],
            );
        },
    );
}

#[test]
fn a_template_that_never_ends_is_not_tried_on_every_record() {
    let folder = Folder::new("llama");
    folder.write(
        "set.jsonl",
        r#"{"prompt": "Q", "completion": "A"}"#.repeat(1000),
    );
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    check_each(["messages", "messages[0].content == 'Q'"], |test| {
        folder.write(
            "t.jinja",
            format!("{{% if {test} %}}{endless}{{% endif %}}"),
        );
        let job = format!("-m model.gguf --dataset set.jsonl --skip-bad-records {WITH_TEMPLATE}");
        folder.refuses(&job, &["does not end"]);
    });
}

#[test]
fn a_sentencepiece_vocabulary_without_keys_has_its_usual_eos() {
    let folder = Folder::new("llama");
    folder.write(
        "t.jinja",
        "{{ bos_token + messages[0].content + eos_token }}",
    );
    folder.write("set.jsonl", r#"{"prompt": "Q", "completion": "A"}"#);
    let run = tokenize(&folder, &format!("--dataset set.jsonl {WITH_TEMPLATE}"));
    assert_eq!(run.succeeded().stdout, "[1, 84, 2]\n");
}
