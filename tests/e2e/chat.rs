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

const MEMORY: usize = 64 << 20;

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
    ChatTemplate::new(source, tokens, MEMORY)
}

fn render(source: &str, record: Value) -> anyhow::Result<String> {
    Ok(compile(source)?
        .render(&Conversation::from_record(&record)?)?
        .text)
}

/// Gives the text of each conversation in each template in turn, or `None` where the template fails.
fn by_jinja2(sources: &[String]) -> Vec<Option<String>> {
    let mut requests = vec![];
    for source in sources {
        let template = compile(source).unwrap();
        for each in conversations() {
            let variables = match template.render(&each) {
                Ok(rendered) => rendered.variables,
                Err(_) => template.variables(&each),
            };
            requests.push(json!([source, variables]));
        }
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
        .map(|each| template.render(each).unwrap().text)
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
            let ours = template.render(conversation).map(|it| it.text);
            match (ours, texts.next().unwrap()) {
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

    let mut legacy = plain.clone();
    legacy["functions"] = json!([{"name": "add", "description": null}]);
    legacy["tools"] = Value::Null;
    let messages = &mut legacy["messages"];
    messages[0]["role"] = "developer".into();
    messages[1] = json!({"role": "prompter", "text": "Add one."});
    messages[2] = json!({"role": "bot", "function_call": {"name": "add", "parameters": {"b": 1, "c": null, "a": 2}}});
    messages[3]["role"] = "function".into();
    messages[4]["reasoning_content"] = "".into();
    messages[4]["reasoning"] = "It says 3.".into();

    let mut with_parts_as_system = sharegpt.clone();
    with_parts_as_system["system"] = json!([{"type": "text", "text": "Be brief."}]);

    let expected = Conversation::from_record(&plain).unwrap();
    for record in [sharegpt, openai, in_parts, legacy, with_parts_as_system] {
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
        let error = format!("{:#}", render(source, record.clone()).unwrap_err());
        assert!(error.contains("line 1 of the template"), "{error}");
    }
}

#[test]
fn a_template_that_grows_without_bound_is_stopped() {
    let record = json!({"messages": [{"role": "user", "content": "Hi."}]});
    let repeated = |start: &str, step: &str| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for i in range(9999) %}}{step}{{% endfor %}}{{{{ n.x | tojson }}}}"
        )
    };
    let branches = |count| format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(count));
    let cases = [
        (
            repeated("'ab'", "{% set n.x = n.x ~ n.x %}"),
            "does not end",
        ),
        (repeated("[1]", "{%- set n.x = n.x + n.x -%}"), "items"),
        (repeated("[]", "{% set n.x = [n.x] %}"), "nested"),
        (repeated("[]", "{% set n.x = [] + [n.x] %}"), "nested"),
        (repeated("1", "{% set n.x = n %}"), "nested"),
        (repeated("1", "{{ 'a' * 9999 }}"), "--memory-limit"),
        (format!("{{{{ 1{} }}}}", "+1".repeat(9999)), "bytes of code"),
        (branches(9999), "tags"),
        ("a".repeat(2 << 20), "1 MiB"),
    ];
    for (source, cause) in cases {
        let error = format!("{:#}", render(&source, record.clone()).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_checks_on_a_template_leave_its_text_alone() {
    let source = "{# it's {% set #}{% set n = namespace() %}{% set n.a = '%} {% set n.b = 1 %}' -%}\n  {{ n.a }}\n\
                  {% set n.c = 2 %}\n{% raw %}{% set n.d = 3 %}{% endraw %}{{ n.c }}";
    let record = json!({"messages": [{"role": "user", "content": "Hi."}]});
    assert_eq!(
        render(source, record).unwrap(),
        "%} {% set n.b = 1 %}\n{% set n.d = 3 %}2"
    );
}

/// A template that does `body` for each message `m`.
fn for_each_message(body: &str) -> String {
    format!("{{% for m in messages %}}{body}{{% endfor %}}")
}

#[test]
fn system_messages_move_to_where_the_template_has_room() {
    let record = json!({"system": "S1", "messages": [
        {"role": "developer", "content": "S2"},
        {"role": "user", "content": "U1"},
        {"role": "assistant", "content": "A1"},
        {"role": "system", "content": "S3"},
        {"role": "user", "content": "U2"},
    ]});
    let write = "[{{ m.role[0] }}]{{ m.content }}";
    let unless = |test: &str| format!("{{% if not ({test}) %}}{write}{{% endif %}}");
    let refusing = |test: &str| {
        format!("{{% if {test} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{write}")
    };
    let one_at_start = "[s]S1\n\nS2[u]U1[a]A1[u]S3\nU2";
    let in_user_messages = "[u]S1\nS2\nU1[a]A1[u]S3\nU2";
    for (body, text) in [
        (write.to_owned(), "[s]S1[s]S2[u]U1[a]A1[s]S3[u]U2"),
        (
            unless("m.role == 'system' and not loop.first"),
            one_at_start,
        ),
        (
            refusing("m.role == 'system' and not loop.first"),
            one_at_start,
        ),
        (unless("m.role == 'system'"), in_user_messages),
        (refusing("m.role == 'system'"), in_user_messages),
    ] {
        assert_eq!(
            render(&for_each_message(&body), record.clone()).unwrap(),
            text
        );
    }
}

#[test]
fn reasoning_is_given_in_the_form_that_the_template_reads() {
    let record = json!({"messages": [
        {"role": "user", "content": "U"},
        {"role": "assistant", "content": "A", "reasoning": "R"},
    ]});
    let structured = |inside: &str| {
        format!(
            "{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{inside}{{% endif %}}"
        )
    };
    for (body, text) in [
        ("{{ m.thinking }}{{ m.content }}".into(), "URA"),
        ("{{ m.reasoning }}{{ m.content }}".into(), "URA"),
        // This one has no place for it, and would print any parts as they are.
        ("{{ m.content | trim }}".into(), "UA"),
        (
            "<think></think>{{ m.content }}".into(),
            "<think></think>U<think></think>A",
        ),
        (
            "{{ m.thought if add_thoughts }}{{ m.content }}".into(),
            "URA",
        ),
        (
            "{{ m.reasoning_content if enable_thinking }}{{ m.content }}".into(),
            "URA",
        ),
        (
            "{{ m.reasoning_content if reasoning_effort == 'high' }}{{ m.content }}".into(),
            "URA",
        ),
        (
            structured("{% for p in m.content %}({{ p[p.type] }}){% endfor %}"),
            "U(R)(A)",
        ),
        (
            structured("{% for b in m.content.blocks %}({{ b.type }} {{ b.text }}){% endfor %}"),
            "U(thoughts R)(response A)",
        ),
        (
            "{{ m.content }}{{ '<think>' if add_generation_prompt }}".into(),
            "U<think>\nR\n</think>\n\nA",
        ),
    ] {
        assert_eq!(
            render(&for_each_message(&body), record.clone()).unwrap(),
            text
        );
    }

    // A record's own choice stands.
    let mut record = record;
    record["chat_template_kwargs"] = json!({"enable_thinking": false});
    let source = for_each_message("{{ m.reasoning_content if enable_thinking }}{{ m.content }}");
    assert_eq!(render(&source, record).unwrap(), "UA");
}

#[test]
fn what_a_template_leaves_out_is_counted() {
    let source = for_each_message(
        "{% if m.role in ['user', 'assistant'] %}{{ m.reasoning_content if loop.last }}\
         {{ m.content.split('</think>')[-1] | trim | tojson }}{% endif %}",
    );
    let record = json!({"tools": [{"name": "t"}], "messages": [
        {"role": "user", "content": " A \"word\"\n"},
        // The same words stand in the text for another reason.
        {"role": "narrator", "content": "word"},
        {"role": "assistant", "content": "<think>12345</think>Yes."},
        {"role": "assistant", "content": "Yes.", "thinking": "123"},
        {"role": "assistant", "content": "Yes.", "thinking": "kept"},
    ]});
    let conversation = Conversation::from_record(&record).unwrap();
    let rendered = compile(&source).unwrap().render(&conversation).unwrap();
    let losses = [
        "tool definitions: 1 of 1, with 43 characters",
        "reasoning: 2 of 3, with 8 characters",
        "messages of the role narrator: 1 of 1, with 4 characters",
    ];
    assert_eq!(
        rendered.omissions.warnings(),
        losses.map(|loss| format!("the chat template leaves out the {loss}"))
    );
}

#[test]
fn a_template_that_writes_eos_needs_one() {
    let without_eos =
        |body| ChatTemplate::new(&for_each_message(body), TemplateTokens::default(), MEMORY);
    assert!(without_eos("{{ m.content }}").is_ok());
    let error = without_eos("{{ m.content + eos_token }}").err().unwrap();
    assert!(error.to_string().contains("eos_token_id"), "{error}");
}

#[test]
#[ignore = "needs LIM_TEST_TEMPLATES"]
fn real_templates_keep_each_part_or_say_that_they_do_not() {
    const WORD: &str = "marigold";
    let message = |role: &str, content: &str| json!({"role": role, "content": content});
    let [question, answer] = [message("user", "Why?"), message("assistant", "So.")];
    let reasoned = json!({"role": "assistant", "content": "So.", "reasoning": WORD});
    let cases = [
        (
            "developer message",
            json!([message("developer", WORD), question, answer]),
        ),
        (
            "second system message",
            json!([
                message("system", "Hi."),
                message("system", WORD),
                question,
                answer
            ]),
        ),
        (
            "late system message",
            json!([question, answer, message("system", WORD), question, answer]),
        ),
        ("last reasoning", json!([question, reasoned])),
        (
            "earlier reasoning",
            json!([question, reasoned, question, answer]),
        ),
    ];
    let files = fs::read_dir(required_path("LIM_TEST_TEMPLATES")).unwrap();
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|end| end == "jinja"));
    for (name, messages) in cases {
        let conversation = Conversation::from_record(&json!({"messages": messages})).unwrap();
        let [mut kept, mut reported, mut refused] = [0; 3];
        for path in &paths {
            let template = compile(&fs::read_to_string(path).unwrap()).unwrap();
            let Ok(rendered) = template.render(&conversation) else {
                refused += 1;
                continue;
            };
            let is_kept = rendered.text.contains(WORD);
            assert_eq!(
                is_kept,
                rendered.omissions.warnings().is_empty(),
                "{name}: {path:?}"
            );
            *(if is_kept { &mut kept } else { &mut reported }) += 1;
        }
        println!(
            "{name}: {kept} keep it, {reported} leave it out with a warning, {refused} refuse"
        );
        assert!(kept > 0);
    }
}
