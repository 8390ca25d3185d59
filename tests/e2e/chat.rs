//! Chat templates, against Jinja2 as `transformers` sets it up.
//!
//! The ignored tests need a Python that has `transformers` and `jinja2`:
//!
//!     TRANSFORMERS_PYTHON=FILE LIM_TEST_TEMPLATES=llama.cpp/models/templates \
//!         cargo test --test e2e -- --ignored --nocapture chat::

use std::fs;
use std::path::{Path, PathBuf};

use lim_imatrix::text::{ChatTemplate, Conversation, TemplateTokens};
use serde_json::{Value, json};

use crate::llama_cpp::required_path;

pub fn data_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data/chat")
        .join(name)
}

pub fn data(name: &str) -> String {
    fs::read_to_string(data_path(name)).unwrap()
}

fn conversations() -> Vec<Conversation> {
    let parse = |line| Conversation::from_record(&serde_json::from_str(line).unwrap()).unwrap();
    data("conversations.jsonl").lines().map(parse).collect()
}

fn compile(source: &str) -> anyhow::Result<ChatTemplate> {
    let tokens = TemplateTokens {
        bos: "<s>".into(),
        eos: "</s>".into(),
    };
    ChatTemplate::new(source, tokens)
}

fn render(source: &str, record: Value) -> anyhow::Result<String> {
    compile(source)?.render(&Conversation::from_record(&record)?)
}

/// Gives the text of each conversation in each template in turn, or `None` where the template fails.
fn by_jinja2(sources: &[String]) -> Vec<Option<String>> {
    let mut requests = vec![];
    for source in sources {
        let template = compile(source).unwrap();
        requests.extend(
            conversations()
                .iter()
                .map(|each| json!([source, template.variables(each)])),
        );
    }
    let script = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/e2e/chat_reference/render.py"
    );
    let mut python = assert_cmd::Command::new(required_path("TRANSFORMERS_PYTHON"));
    let run = python
        .arg(script)
        .write_stdin(json!(requests).to_string())
        .assert()
        .success();
    serde_json::from_slice(&run.get_output().stdout).unwrap()
}

/// These are the texts that Jinja2 gave for the stored template and conversations.
pub fn rendered_by_jinja2() -> Vec<String> {
    serde_json::from_str(&data("rendered.json")).unwrap()
}

#[test]
fn a_template_gives_the_text_that_jinja2_gave() {
    let template = compile(&data("template.jinja")).unwrap();
    let ours: Vec<_> = conversations()
        .iter()
        .map(|each| template.render(each).unwrap())
        .collect();
    assert_eq!(ours, rendered_by_jinja2());
}

#[test]
#[ignore = "needs TRANSFORMERS_PYTHON, and rewrites the fixture"]
fn regenerate() {
    let texts = serde_json::to_string_pretty(&by_jinja2(&[data("template.jinja")])).unwrap();
    fs::write(data_path("rendered.json"), texts + "\n").unwrap();
}

/// docs/text.md says how these two templates write tools differently.
fn differs_as_documented(template: &Path, variables: &Value) -> bool {
    let names = [
        "CohereForAI-c4ai-command-r-plus-tool_use.jinja",
        "meetkai-functionary-medium-v3.1.jinja",
    ];
    !variables["tools"].is_null() && names.iter().any(|name| template.ends_with(name))
}

#[test]
#[ignore = "needs TRANSFORMERS_PYTHON and LIM_TEST_TEMPLATES"]
fn real_templates_give_the_text_of_jinja2() {
    let files = fs::read_dir(required_path("LIM_TEST_TEMPLATES")).unwrap();
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|end| end == "jinja"));
    let sources: Vec<_> = paths
        .iter()
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    let mut texts = by_jinja2(&sources).into_iter();
    let [
        mut equal,
        mut refused,
        mut only_ours,
        mut known,
        mut different,
    ] = [0; 5];
    for (path, source) in paths.iter().zip(&sources) {
        let template = compile(source).unwrap();
        for (number, conversation) in (1..).zip(&conversations()) {
            match (template.render(conversation), texts.next().unwrap()) {
                (Ok(ours), Some(theirs)) if ours == theirs => equal += 1,
                (Err(error), None) => {
                    println!("both refuse conversation {number} with {path:?}: {error}");
                    refused += 1;
                }
                (Ok(_), None) => {
                    println!("only Jinja2 refuses conversation {number} with {path:?}");
                    only_ours += 1;
                }
                (Ok(_), Some(_))
                    if differs_as_documented(path, &template.variables(conversation)) =>
                {
                    known += 1
                }
                (ours, theirs) => {
                    println!(
                        "DIFFERENT: conversation {number} with {path:?}\n{ours:?}\n{theirs:?}"
                    );
                    different += 1;
                }
            }
        }
    }
    println!(
        "{} templates: {equal} texts are equal, {refused} refused by both, {only_ours} only by Jinja2, \
         {known} differ as documented, and {different} otherwise",
        paths.len()
    );
    assert!(equal > 0 && different == 0);
}

#[test]
fn each_form_of_a_conversation_means_the_same() {
    let plain = json!({
        "tools": [{"type": "function", "function": {"name": "add"}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Add one."},
            {"role": "assistant", "content": "", "tool_calls": [
                {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": 2}}},
            ]},
            {"role": "tool", "content": "{\"sum\": 3}"},
            {"role": "assistant", "content": "Three.", "reasoning_content": "It says 3."},
        ],
    });
    let sharegpt = json!({
        "system": "Be brief.",
        "tools": "[{\"name\": \"add\"}]",
        "messages": null,
        "conversations": [
            {"from": "human", "value": "Add one."},
            {"from": "function_call", "value": "{\"name\": \"add\", \"arguments\": {\"b\": 1, \"a\": 2}}"},
            {"from": "observation", "value": {"sum": 3}},
            {"from": "gpt", "value": "Three.", "thinking": "It says 3."},
        ],
    });
    let mut openai = plain.clone();
    let messages = &mut openai["messages"];
    messages[1]["content"] =
        json!([{"type": "text", "text": "Add "}, {"type": "text", "text": "one."}]);
    messages[1]["tool_calls"] = json!([]);
    messages[2]["content"] = Value::Null;
    messages[2]["tool_calls"][0]["function"]["arguments"] = "{\"b\":1,\"a\":2}".into();
    *messages = messages.to_string().into();

    let mut in_parts = plain.clone();
    let messages = &mut in_parts["messages"];
    messages[1]["role"] = " User ".into();
    messages[2] = json!({"role": "assistant", "content": [
        {"type": "tool_call", "value": "{\"name\": \"add\", \"arguments\": {\"b\": 1, \"a\": 2}}"},
    ]});
    messages[4] = json!({"role": "assistant", "content": [
        {"type": "reasoning", "value": "It says "},
        {"type": "thinking", "thinking": "3."},
        {"type": "text", "value": "Three."},
    ]});

    let expected = Conversation::from_record(&plain).unwrap();
    for record in [sharegpt, openai, in_parts] {
        assert_eq!(Conversation::from_record(&record).unwrap(), expected);
    }
}

#[test]
fn a_template_that_wants_openais_form_of_a_call_gets_it() {
    let source = "{% for m in messages %}{% if m.content is none %}\
                  {{ 'call ' + m.tool_calls[0].function.arguments }}{% else %}{{ m.content }};{% endif %}{% endfor %}";
    let record = json!({"messages": [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [{"name": "go", "arguments": {"to": "Århus", "by": 2}}]},
    ]});
    assert_eq!(
        render(source, record).unwrap(),
        r#"Go.;call {"to": "Århus", "by": 2}"#
    );
}

#[test]
fn values_are_iterable_and_sequences_as_in_jinja2() {
    let source = "{% for value in [tools, missing, 'a', {}, [], 1] %}\
                  {{ value is iterable }} {{ value is sequence }},{% endfor %}";
    let record = json!({"messages": [{"role": "user", "content": "Hi."}]});
    assert_eq!(
        render(source, record).unwrap(),
        "False False,True True,True True,True True,True True,False False,"
    );
}

#[test]
fn a_template_cannot_run_for_ever_or_read_files() {
    let record = json!({"messages": [{"role": "user", "content": "Hi."}]});
    for source in [
        "{% if messages | length == 1 %}{% for a in range(99999) %}{% set text = messages[0].content * a %}{% endfor %}{% endif %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% include 'Cargo.toml' %}",
    ] {
        let error = render(source, record.clone()).unwrap_err().to_string();
        assert!(error.contains("line 1 of the template"), "{error}");
    }
}
