//! `--dataset` and `--separator`: calibration data as people hold it.

use std::fs;

use serde_json::{Value, json};

use crate::chat::{data, data_path, rendered_by_jinja2};
use crate::harness::{Folder, JOB, Run, check_each};
use crate::support::entries;
use crate::support::tiny::Tiny;

const BOS: u32 = 1;
const SPACE: u32 = 259;
const PLAN: &str = "-m model.gguf -c 64 --dry-run";

/// The model has the stored template, and `chats.jsonl` the stored conversations.
pub fn folder_with_chats() -> Folder {
    let mut model = Tiny::new("llama").build();
    model
        .metadata
        .set("tokenizer.chat_template", data("template.jinja").as_str());
    model.metadata.set("tokenizer.ggml.bos_token_id", BOS);
    model.metadata.set("tokenizer.ggml.eos_token_id", 2_u32);
    let folder = Folder::with(&model);
    folder.write("chats.jsonl", data("conversations.jsonl"));
    folder
}

pub fn tokenize(folder: &Folder, flags: &str) -> Run {
    folder.run(&format!("tokenize -m model.gguf {flags}"))
}

fn ids(folder: &Folder, flags: &str) -> Vec<Vec<u32>> {
    let run = tokenize(folder, flags).succeeded();
    run.stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Spells each line of ids, which in the tiny vocabulary are bytes, without its BOS.
pub fn texts(folder: &Folder, flags: &str) -> Vec<String> {
    let spell = |ids: Vec<u32>| {
        ids[1..]
            .iter()
            .map(|&id| {
                if id == SPACE {
                    ' '
                } else {
                    char::from((id - 3) as u8)
                }
            })
            .collect()
    };
    ids(folder, flags).into_iter().map(spell).collect()
}

pub fn text_records(texts: &[&str]) -> String {
    texts
        .iter()
        .map(|text| json!({"text": text}).to_string() + "\n")
        .collect()
}

#[test]
fn a_conversation_is_its_rendered_text_with_control_tokens_and_one_bos() {
    let folder = folder_with_chats();
    let ours = ids(&folder, "--dataset chats.jsonl");
    let rendered = rendered_by_jinja2();
    assert_eq!(ours.len(), rendered.len());
    for (ours, text) in ours.iter().zip(rendered) {
        folder.write("rendered.txt", text);
        assert_eq!(
            *ours,
            ids(&folder, "-bf rendered.txt --parse-special --no-bos")[0]
        );
        assert!(ours[0] == BOS && !ours[1..].contains(&BOS));
    }
}

#[test]
fn every_format_and_way_to_save_it_gives_the_same_ids() {
    let folder = folder_with_chats();
    let stored = data("conversations.jsonl");
    // The Parquet files hold these records, as pyarrow wrote them.
    let lines: Vec<_> = stored.lines().take(6).collect();
    let records: Vec<Value> = lines
        .iter()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let windows = format!("\u{feff}{}", lines.join("\r\n\r\n"));
    folder.write("plain.jsonl", lines.join("\n"));
    folder.write(
        "array.json",
        serde_json::to_string_pretty(&records).unwrap(),
    );
    folder.write(
        "joined.txt",
        format!("{}\n\u{feff}{}", lines[0], lines[1..].join("\n")),
    );
    folder.write(
        "utf16",
        Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes)),
    );
    folder.write("windows.jsonl", windows);
    for name in ["snappy.parquet", "zstd.parquet", "gzip.parquet"] {
        fs::copy(data_path(name), folder.path(name)).unwrap();
    }
    fs::create_dir_all(folder.path("hub/data")).unwrap();
    folder.write("hub/data/train-1.jsonl", lines[2..].join("\n"));
    folder.write("hub/data/train-0.json", json!(records[..2]).to_string());
    for name in ["README.md", ".gitattributes", "dataset_infos.json"] {
        folder.write(&format!("hub/{name}"), "{\"about\": \"the records\"}");
    }

    let expected = tokenize(&folder, "--dataset plain.jsonl")
        .succeeded()
        .stdout;
    assert_eq!(expected.lines().count(), 6);
    let names =
        "array.json joined.txt utf16 windows.jsonl snappy.parquet zstd.parquet gzip.parquet hub";
    check_each(names.split(' '), |name| {
        let run = tokenize(&folder, &format!("--dataset {name}")).succeeded();
        assert!(run.stdout == expected, "{run}");
        // The template keeps only the last turn's reasoning.
        run.says(&["warning"]);
        run.says(&["leaves out the reasoning: 2 of 3"]);
    });
    let mut piped = folder.command("tokenize -m model.gguf --dataset -");
    piped
        .write_stdin(lines.join("\n"))
        .assert()
        .success()
        .stdout(expected);
}

#[test]
fn each_text_of_a_folder_is_a_record_and_unread_files_are_named() {
    let folder = Folder::new("llama");
    fs::create_dir(folder.path("set")).unwrap();
    for (name, text) in [
        ("b.py", "two\r\nlines\r\n"),
        ("a.txt", "one#more\n"),
        ("empty", ""),
        (".hidden", "no"),
    ] {
        folder.write(&format!("set/{name}"), text);
    }
    assert_eq!(texts(&folder, "--dataset set"), ["one#more", "two\nlines"]);
    assert_eq!(
        texts(&folder, "--dataset set --separator #"),
        ["one", "more", "two\nlines"]
    );

    folder.write("set/c.jsonl", text_records(&["three", "\n", "four"]));
    assert_eq!(
        texts(&folder, "--dataset set"),
        ["one#more", "three", "four"]
    );
    tokenize(&folder, "--dataset set").says(&["note", "left out: b.py"]);
}

#[test]
fn data_sets_take_turns_by_their_tokens() {
    let folder = Folder::new("llama");
    folder.write(
        "long.jsonl",
        text_records(&["AAAAAAAA", "BBBBBBBB", "CCCCCCCC"]),
    );
    folder.write("short.jsonl", text_records(&["aa", "bb", "cc", "dd"]));
    assert_eq!(
        texts(
            &folder,
            "--dataset long.jsonl --dataset short.jsonl -p text"
        ),
        [
            "AAAAAAAA", "aa", "text", "bb", "cc", "BBBBBBBB", "dd", "CCCCCCCC"
        ]
    );
}

#[test]
fn a_job_runs_on_the_chunks_that_its_plan_shows() {
    let folder = Folder::new("llama");
    // Each of these records is a full chunk and a short one, since conversations are not packed.
    let chat = |text: String| json!({"messages": [{"role": "user", "content": text}]}).to_string();
    folder.write("long.jsonl", chat("x".repeat(70)).repeat(3));
    folder.write("short.jsonl", chat("y".repeat(31)).repeat(9));
    folder.write("t.jinja", "{{ messages[0].content }}");
    let job = "-m model.gguf -c 64 --dataset long.jsonl --dataset short.jsonl --chat-template-file t.jinja --chunks 5 -o out.gguf";
    let run = folder.run(job).succeeded();
    run.says(&["data set: long.jsonl, 72 tokens in 2 chunks"]);
    run.says(&["data set: short.jsonl, 96 tokens in 3 chunks"]);
    assert_eq!(
        entries::counts(&folder.path("out.gguf"))["blk.0.ffn_up.weight"],
        [168.0]
    );
    let shown = folder.run("compare out.gguf out.gguf").succeeded().stdout;
    assert!(
        shown.contains("5 chunks of long.jsonl, short.jsonl"),
        "{shown}"
    );

    // Shards and skipped chunks cut the same mixture.
    let whole = folder.entries("out.gguf");
    folder
        .run(&format!("{job} --chunks 2 -o first.gguf"))
        .succeeded();
    folder
        .run(&format!("{job} --chunk 2 --chunks 3 --in-file first.gguf"))
        .succeeded();
    crate::harness::assert_same(&folder.entries("out.gguf"), &whole);
}

#[test]
fn only_the_start_of_a_huge_data_set_is_read() {
    let folder = Folder::new("llama");
    let record = json!({"text": "a record"}).to_string();
    for (name, start) in [
        ("huge.jsonl", format!("{record}\n")),
        ("huge.json", format!("{record},")),
    ] {
        let opening = if name == "huge.json" { "[" } else { "" };
        folder.write(name, opening.to_owned() + &start.repeat(1000));
        // The rest is a hole of NULs, which would be an error.
        let file = fs::File::options().append(true).open(folder.path(name));
        file.unwrap().set_len(1 << 30).unwrap();
        let run = folder
            .run(&format!("{PLAN} --dataset {name} --chunks 8"))
            .succeeded();
        assert!(run.stdout.contains("512 tokens in 8 chunks"), "{run}");
    }
}

#[test]
fn a_bad_record_gets_its_file_line_and_cause() {
    let folder = folder_with_chats();
    let good = text_records(&["fine"]);
    let message = |message: Value| json!({"messages": [message]}).to_string();
    let cases = [
        (r#"{"text": "cut"#.to_owned(), "invalid JSON"),
        ("7".into(), "a JSON object"),
        ("fine".into(), "invalid JSON"),
        (
            r#"{"prompt": "a", "answer": "b"}"#.into(),
            "only prompt, answer; --text-field",
        ),
        (r#"{"text": 7}"#.into(), "its text is not a string"),
        (r#"{"messages": []}"#.into(), "empty"),
        (r#"{"messages": "hello"}"#.into(), "not a list"),
        (message("hello".into()), "message 1: it is not an object"),
        (
            message(json!({"content": "a"})),
            "message 1: it has no role",
        ),
        (
            message(json!({"role": "user"})),
            "message 1: it has no content",
        ),
        (
            message(json!({"role": "user", "content": [{"type": "image"}]})),
            "part of type \"image\"",
        ),
        (
            message(json!({"role": "assistant", "tool_calls": [{"function": 3}]})),
            "call without a name",
        ),
        (
            message(json!({"role": "cook", "content": "a"})),
            "There is no role cook (line 20 of the template)",
        ),
    ];
    check_each(cases, |(record, cause)| {
        folder.write("bad.jsonl", format!("{good}\n{record}\n{good}"));
        folder.refuses(
            "-m model.gguf --dataset bad.jsonl",
            &["bad.jsonl, line 3", cause],
        );
    });

    folder.write("bad.jsonl", format!("{good}{{\"text\": 7}}\n{{}}\n{good}"));
    let run = tokenize(&folder, "--dataset bad.jsonl --skip-bad-records").succeeded();
    run.says(&["warning", "left out: 2", "line 2"]);
    assert_eq!(run.stdout.lines().count(), 2);
}

#[test]
fn a_file_that_is_no_data_set_is_named_for_what_it_is() {
    let folder = folder_with_chats();
    let parquet = fs::read(data_path("snappy.parquet")).unwrap();
    let cases: [(&str, &[u8], &str); 7] = [
        ("cut.json", b"[{\"text\": \"a\"},\n", "cut short"),
        ("none.json", b"[]", "no record"),
        ("set.arrow", b"\xff\xff\xff\xff", "to_parquet"),
        ("set.jsonl.xz", b"\xfd7zXZ\0", "unxz"),
        (
            "lfs.parquet",
            b"version https://git-lfs.github.com/spec/v1",
            "git lfs pull",
        ),
        ("cut.parquet", &parquet[..parquet.len() / 2], "Parquet"),
        ("page.parquet", b"<html>", "Parquet"),
    ];
    check_each(cases, |(name, bytes, cause)| {
        folder.write(name, bytes);
        folder.refuses(&format!("-m model.gguf --dataset {name}"), &[name, cause]);
    });
    folder.refuses("-m model.gguf --dataset absent", &["absent"]);
    folder.refuses("-m model.gguf -f cut.parquet", &["Parquet", "--dataset"]);
    folder.refuses(
        "-m model.gguf --dataset chats.jsonl -o chats.jsonl",
        &["also the text"],
    );
}

#[test]
fn damage_to_a_parquet_file_is_never_a_panic() {
    let folder = folder_with_chats();
    let whole = fs::read(data_path("snappy.parquet")).unwrap();
    let mut refusals = 0;
    for place in (5..whole.len()).step_by(53) {
        let mut bytes = whole.clone();
        bytes[place] ^= 0x15;
        folder.write("set.parquet", bytes);
        let run = folder.run(&format!("{PLAN} --dataset set.parquet"));
        if run.code != Some(0) {
            run.failed(1, &["set.parquet"]);
            refusals += 1;
        }
    }
    assert!(refusals > 10);
}

#[test]
fn a_template_comes_from_the_model_or_from_a_file() {
    let folder = Folder::new("llama");
    folder.write("chats.jsonl", data("conversations.jsonl"));
    let job = "-m model.gguf --dataset chats.jsonl --skip-bad-records";
    folder.refuses(job, &["no chat template", "--chat-template-file"]);

    folder.write(
        "plain.jinja",
        "\u{feff}{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n",
    );
    let flags = "--dataset chats.jsonl --chat-template-file plain.jinja";
    let run = tokenize(&folder, flags).succeeded();
    run.says(&["warning", "leaves out the tool calls"]);
    run.says(&["warning", "leaves out the reasoning"]);
    folder.write(
        "chats.jsonl",
        r#"{"conversations": [{"from": "human", "value": "Hi."}]}"#,
    );
    assert_eq!(texts(&folder, flags), ["Hi.\n"]);

    for (source, cause) in [
        ("{% for m in messages %}", "line 1"),
        (r#"{"chat_template": ""}"#, "it is JSON"),
    ] {
        folder.write("bad.jinja", source);
        folder.refuses(
            &format!("{job} --chat-template-file bad.jinja"),
            &["chat template", cause],
        );
    }
}

#[test]
fn evaluate_and_refine_take_data_sets() {
    let folder = folder_with_chats();
    let data = "-m model.gguf --dataset chats.jsonl -c 64 --chunks 4";
    let perplexity = folder.run(data).succeeded().perplexity();
    let run = folder
        .run(&format!("evaluate {data} model.gguf"))
        .succeeded();
    assert!(
        run.stdout.contains(&format!("{perplexity:.4} +/-")),
        "{run}"
    );

    let quantized = Tiny::new("llama")
        .build()
        .quantized(lim_imatrix::quant::GgmlType::Q4_0);
    folder.write("q4.gguf", quantized.bytes());
    let run = folder.run(&format!("refine {data} q4.gguf -o refined.gguf"));
    run.succeeded()
        .says(&["data set: chats.jsonl", "in 4 chunks"]);
}

#[test]
fn a_separator_is_dropped() {
    let folder = Folder::new("llama");
    folder.write("text.txt", "</s>abc</s></s>defg</s>\n");
    assert_eq!(
        texts(&folder, "-f text.txt --separator </s>"),
        ["abc", "defg"]
    );
    let run = folder.job("--separator </s> --dry-run");
    assert!(run.stdout.contains("tokens: 9\n"), "{run}");
    run.says(&["warning"]);
    run.says(&["only 9 tokens"]);
    folder
        .job("--separator @ --dry-run")
        .says(&["warning", "--separator \"@\" does not occur"]);
}

#[test]
fn json_and_control_tokens_in_a_text_draw_a_warning() {
    let folder = Folder::new("llama");
    let warnings = |flags: &str| folder.run(&format!("{flags} --dry-run")).succeeded();
    assert_eq!(warnings(JOB).stderr, "");
    folder.write("text.txt", text_records(&["caf\u{e9}"; 30]));
    warnings(JOB).says(&["warning", "text.txt is JSON", "--dataset"]);

    let chat = "<s>user: why?</s>".repeat(30);
    folder.write("text.txt", &chat);
    folder.write("set.jsonl", text_records(&[&chat, &chat]));
    for job in [JOB, "-m model.gguf -c 64 --dataset set.jsonl"] {
        warnings(job).says(&["warning", "control tokens such as </s>", "--parse-special"]);
        assert_eq!(warnings(&format!("{job} --parse-special")).stderr, "");
    }
}
