//! Whether a file is better: `--against`, figures by data set, `--score assistant`, `--results` and the card.

use lim_imatrix::gguf::{Gguf, Value as Key};
use lim_imatrix::quant::GgmlType;
use lim_imatrix::text::{CalibrationData, ChunkOptions, Corpus, DataRequest, Tokenizer};
use serde_json::{Value, json};

use crate::evaluate::{figures, number, thinned};
use crate::harness::{Folder, JOB};
use crate::llama_cpp::required_path;
use crate::support::released::stored;
use crate::support::tiny::{self, Tiny};

const MEAN: &str = "/weights_only/kl_divergence/mean";
const CHAT_ML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}\
                       {% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}";

/// Holds `ours.gguf` and `theirs.gguf` of one size, and a `small.gguf`.
fn folder_with_files() -> Folder {
    let folder = Folder::new("llama");
    let model = || Tiny::new("llama").build();
    folder.write("ours.gguf", thinned(model(), 9).bytes());
    folder.write("theirs.gguf", thinned(model(), 3).bytes());
    folder.write("small.gguf", model().quantized(GgmlType::Q8_0).bytes());
    folder
}

fn file<'a>(json: &'a Value, name: &str) -> &'a Value {
    let mut files = json["files"].as_array().unwrap().iter();
    files.find(|file| file["name"] == name).expect(name)
}

#[test]
fn a_ratio_is_to_the_nearest_size_with_the_error_of_the_chunks_differences() {
    let folder = folder_with_files();
    folder.write("text.txt", tiny::text(1, 6 * 64));
    // A glob names the references too.
    let all = figures(
        &folder,
        "--chunks 4 ours.gguf theirs.gguf --against small.gguf theirs.gguf",
    );
    let against = &file(&all, "ours.gguf")["against"];
    assert_eq!(against["name"], "theirs.gguf");
    assert!(file(&all, "theirs.gguf")["against"].is_null());
    let [ours, theirs] = ["ours.gguf", "theirs.gguf"].map(|name| number(file(&all, name), MEAN));
    assert!((number(against, "/weights_only/ratio/mean") - ours / theirs).abs() < 1e-9);

    let differences = [0, 1, 2, 3].map(|chunk| {
        let one = figures(
            &folder,
            &format!("--chunk {chunk} --chunks 1 ours.gguf theirs.gguf"),
        );
        number(&one["files"][1], MEAN) - number(&one["files"][2], MEAN)
    });
    let squares: f64 = differences
        .iter()
        .map(|it| (it - (ours - theirs)).powi(2))
        .sum();
    let error = number(against, "/weights_only/difference/standard_error");
    assert!((error / (squares / 3.0 / 4.0).sqrt() - 1.0).abs() < 1e-6);
}

#[test]
fn each_data_set_gets_the_figures_that_it_has_alone() {
    let folder = folder_with_files();
    folder.write("other.txt", tiny::text(5, 150));
    let evaluate = |data: &str, format: &str| {
        let args = format!("evaluate -m model.gguf -c 64 {data} ours.gguf {format}");
        folder.run(&args).succeeded().stdout
    };
    let parse = |data| serde_json::from_str::<Value>(&evaluate(data, "--json")).unwrap();
    let both = "--dataset text.txt --dataset other.txt";
    let (pooled, alone) = (parse(both), parse("--dataset other.txt"));
    let part = &pooled["files"][1]["by_text"][1];
    assert_eq!(
        (&part["name"], &part["scored_tokens"]),
        (&json!("other.txt"), &alone["scored_tokens"])
    );
    for figure in [MEAN, "/weights_only/perplexity/standard_error"] {
        assert!((number(part, figure) / number(&alone["files"][1], figure) - 1.0).abs() < 1e-9);
    }
    assert!(evaluate(both, "").contains("\nOn other.txt:\n"));
    assert!(evaluate(both, "--markdown").contains("tokens of other.txt:\n"));
}

#[test]
fn only_answers_and_their_ends_are_scored() {
    let folder = folder_with_files();
    folder.write("chat.jinja", CHAT_ML);
    let evaluate = |turns: &[&str], flags: &str| {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages = Vec::from_iter(
            roles
                .zip(turns)
                .map(|(role, text)| json!({"role": role, "content": text})),
        );
        folder.write("chats.jsonl", json!({"messages": messages}).to_string());
        let data = "--dataset chats.jsonl --chat-template-file chat.jinja";
        folder.run(&format!(
            "evaluate -m model.gguf {data} ours.gguf --score assistant --json {flags}"
        ))
    };
    let json = |turns: &[&str], flags| -> Value {
        serde_json::from_str(&evaluate(turns, flags).succeeded().stdout).unwrap()
    };
    // Each byte is a token, and so is `</s>`.
    assert_eq!(
        json(&["Why", "Since", "Really", "Yes"], "-c 200")["scored_tokens"],
        6 + 4
    );
    // What follows the last answer changes nothing, and neither do chunks without one.
    let short = json(&["Why", "Since"], "-c 64");
    let long = json(&["Why", "Since", &"And".repeat(60)], "-c 64");
    assert_eq!(
        short["files"][1]["weights_only"],
        long["files"][1]["weights_only"]
    );
    assert_eq!(long["chunks"], 1);
    evaluate(&["Why", "Since"], "-c 8").failed(1, &["no chunk holds", "answer"]);
    let plain = format!("evaluate {JOB} ours.gguf --score assistant");
    folder.refuses(&plain, &["--score assistant", "no chat template"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_checkpoint_of_answers_is_not_resumed_for_second_halves() {
    let folder = folder_with_files();
    folder.write("chat.jinja", CHAT_ML);
    folder.write(
        "chats.jsonl",
        json!({"prompt": "Why", "completion": "Since"}).to_string(),
    );
    let command = "evaluate -m model.gguf --dataset chats.jsonl --chat-template-file chat.jinja ours.gguf --resume";
    // The page cannot be written, so the run keeps its checkpoint.
    let stopped = folder.run(&format!("{command} --score assistant --html /dev/full"));
    stopped.says(&["error", "--resume"]);
    folder.refuses(command, &["cannot resume", "scored tokens"]);
    let resumed = folder.run(&format!("{command} --score assistant"));
    resumed.succeeded().says(&["resuming"]);
}

#[test]
#[ignore = "needs LIM_TEST_TEMPLATES"]
fn real_templates_have_their_answers_found() {
    let folder = Folder::new("llama");
    let metadata = Gguf::open(&folder.path("model.gguf")).unwrap().metadata;
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    let turns = [
        ("user", "1111"),
        ("assistant", "AAAA"),
        ("user", "2222"),
        ("assistant", "BBBB"),
    ];
    let record =
        json!({"messages": turns.map(|(role, text)| json!({"role": role, "content": text}))});
    folder.write("chats.jsonl", record.to_string());
    let files = std::fs::read_dir(required_path("LIM_TEST_TEMPLATES")).unwrap();
    let mut paths = Vec::from_iter(files.map(|file| file.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|end| end == "jinja"));
    crate::harness::check_each(paths, |path| {
        let data = CalibrationData::load(&DataRequest {
            datasets: &[folder.path("chats.jsonl")],
            template_file: Some(path),
            ..DataRequest::default()
        });
        let data = data.unwrap();
        let options = ChunkOptions {
            chunk_size: 1 << 16,
            skip: 0,
            limit: None,
            parse_special: false,
            split_on: None,
            memory: 1 << 30,
        };
        let Ok(corpus) = Corpus::cut(&data, &tokenizer, &metadata, &options) else {
            return println!("SKIPPED {path:?}: it refuses the conversation");
        };
        let marks = data.answer_marks(&tokenizer, &metadata, 64 << 20).unwrap();
        let ids = &corpus.chunks[0];
        // The bytes' tokens come after three others.
        let next_byte =
            |&position: &u32| u8::try_from(ids[position as usize + 1].checked_sub(3)?).ok();
        let scored = Vec::from_iter(marks.positions_in(ids).iter().filter_map(next_byte));
        let scored = String::from_utf8_lossy(&scored);
        for (role, text) in turns {
            assert_eq!(scored.contains(text), role == "assistant", "{scored:?}");
        }
    });
}

#[test]
fn kept_results_spare_each_file_its_run_and_give_the_card_alone() {
    let folder = folder_with_files();
    let evaluate = |args: &str| folder.run(&format!("evaluate {JOB} --markdown {args}"));
    let at_once = evaluate("ours.gguf small.gguf --against theirs.gguf --svg plot.svg").succeeded();
    let plot = folder.read("plot.svg");

    evaluate("ours.gguf theirs.gguf --results kept.json").succeeded();
    let run =
        evaluate("ours.gguf small.gguf --against theirs.gguf --results kept.json --svg plot.svg");
    let run = run.succeeded();
    run.says(&["runs: 3 of 2 files"]);
    assert_eq!(run.stdout, at_once.stdout);

    let kept = folder.read("kept.json");
    for (flags, cause) in [
        ("--chunks 2", "different text"),
        ("--precision f32", "different precision"),
    ] {
        evaluate(&format!("ours.gguf --results kept.json {flags}")).failed(1, &[cause, "--force"]);
    }
    evaluate("ours.gguf --results text.txt").failed(1, &["also the text"]);
    evaluate("ours.gguf --results plot.svg").failed(1, &["not a whole file written by --results"]);
    evaluate("ours.gguf --svg kept.json").failed(1, &["not a plot", "--force"]);
    assert!(folder.read("kept.json") == kept);

    let alone = Folder::new("gpt2");
    alone.write("kept.json", &kept);
    let card = alone
        .run("evaluate --results kept.json --markdown --svg plot.svg")
        .succeeded();
    assert!(
        card.stdout == at_once.stdout && alone.read("plot.svg") == plot,
        "{card}"
    );

    // A file that was made again takes the place of its old figures.
    folder.write("ours.gguf", thinned(Tiny::new("llama").build(), 20).bytes());
    let json = figures(&folder, "ours.gguf --results kept.json");
    assert_eq!(json["files"].as_array().unwrap().len(), 4);
    assert_eq!(
        file(&json, "ours.gguf")["weights_only"],
        figures(&folder, "ours.gguf")["files"][1]["weights_only"]
    );
}

#[test]
fn stored_results_give_their_figures() {
    let folder = Folder::new("llama");
    folder.write("kept.json", stored(1, "results.json"));
    let run = folder.run("evaluate --results kept.json").succeeded();
    assert_eq!(run.stdout.as_bytes(), stored(1, "results.txt"));
}

#[test]
fn judging_on_the_calibration_text_draws_a_warning() {
    let folder = folder_with_files();
    for (dataset, is_same) in [
        (r"C:\data\text.txt", true),
        ("a.jsonl, text.txt", true),
        ("context.txt", false),
    ] {
        let mut model = Tiny::new("llama").build().quantized(GgmlType::Q8_0);
        model
            .metadata
            .set("quantize.imatrix.dataset", Key::from(dataset));
        folder.write("small.gguf", model.bytes());
        let run = folder
            .run(&format!("evaluate {JOB} --chunks 1 small.gguf --markdown"))
            .succeeded();
        for said in [&run.stdout, &run.stderr] {
            assert_eq!(
                said.contains("small.gguf was calibrated on"),
                is_same,
                "{run}"
            );
        }
    }
}

#[test]
fn quantize_compares_its_files_with_references_on_the_tenth() {
    let folder = folder_with_files();
    folder.write("text.txt", tiny::text_of_few_letters(1, 20 * 64));
    let command = format!("quantize {JOB} --probe-effort 0.01 --size Q4_1 -o out");
    folder.refuses(
        &format!("{command} --against absent.gguf"),
        &["absent.gguf"],
    );
    // The second run replaces the card and the plot of the first.
    folder.run(&command).succeeded();
    folder.write("twin.gguf", folder.read("out/model-Q4_1.gguf"));
    folder
        .run(&format!("{command} --against twin.gguf small.gguf"))
        .succeeded();
    let card = String::from_utf8(folder.read("out/card.md")).unwrap();
    assert!(
        card.contains("| twin.gguf | 1.00 | 1.00 |") && card.contains("](card.svg)"),
        "{card}"
    );
    assert_eq!(std::fs::read_dir(folder.path("out")).unwrap().count(), 5);
}
