//! Reads `table.txt`, whose first lines give its form, and makes the model of a row.

use std::str::FromStr;
use std::sync::LazyLock;

use lim_imatrix::gguf::Value;

use super::builder::Builder;
use super::{Case, Description, Reference, USUAL_WIDTH, parts};

static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| parse(include_str!("table.txt")));

const FIELDS: [&str; 9] = [
    "architecture",
    "layers",
    "width",
    "model",
    "layer",
    "first",
    "later",
    "end",
    "is",
];
const FLAGS: [&str; 3] = ["newer", "predicting", "swept"];

pub struct Row {
    name: &'static str,
    /// Each word, after the name of its field.
    words: Vec<(&'static str, &'static str)>,
}

pub fn cases() -> impl Iterator<Item = Case> {
    ROWS.iter().map(Row::case)
}

fn parse(table: &'static str) -> Vec<Row> {
    let mut rows: Vec<Row> = vec![];
    for line in table.lines().filter(|line| !line.starts_with('#')) {
        let mut words = line.split_whitespace();
        let Some(first) = words.next() else { continue };
        if line.starts_with(' ') {
            assert!(FIELDS.contains(&first), "unknown field in {line}");
            let row = rows.last_mut().unwrap();
            row.words.extend(words.map(|word| (first, word)));
        } else {
            rows.push(Row {
                name: first,
                words: vec![],
            });
        }
    }
    rows
}

impl Row {
    fn field(&self, name: &str) -> impl Iterator<Item = &'static str> {
        let words = self.words.iter().filter(move |(field, _)| *field == name);
        words.map(|&(_, word)| word)
    }

    fn case(&'static self) -> Case {
        let number = |field| self.field(field).next().map(|word| word.parse().unwrap());
        let flags: Vec<_> = self.field("is").collect();
        assert!(flags.iter().all(|flag| FLAGS.contains(flag)), "{flags:?}");
        Case {
            name: self.name,
            layers: number("layers").unwrap_or(2),
            width: number("width").unwrap_or(USUAL_WIDTH),
            predictions: flags.contains(&"predicting").into(),
            description: Description::Row(self),
            reference: if flags.contains(&"newer") {
                Reference::B10572
            } else {
                Reference::B9222
            },
            is_swept: flags.contains(&"swept"),
        }
    }

    pub fn describe(&self, b: &mut Builder) {
        b.start(self.field("architecture").next().unwrap_or(self.name));
        for word in self.field("model") {
            match word.split_once('=') {
                Some((key, text)) => set_key(b, key, text),
                None => parts::add(b, word),
            }
        }
        b.each_layer(|b, layer| {
            self.follow_keys(b, layer);
            let further = if layer == 0 { "first" } else { "later" };
            for word in self.field("layer").chain(self.field(further)) {
                parts::add(b, word);
            }
        });
        if self.field("end").next().is_none() {
            b.output();
        }
        self.field("end").for_each(|word| parts::add(b, word));
    }

    /// Gives the builder the sizes that the row's keys set for this layer.
    fn follow_keys(&self, b: &mut Builder, layer: usize) {
        let size = |key: &str| -> Option<usize> {
            let mut keys = self.field("model").filter_map(|word| word.split_once('='));
            let (_, text) = keys.find(|(name, _)| *name == key)?;
            Some(text.split('/').cycle().nth(layer)?.parse().unwrap())
        };
        b.heads = size("attention.head_count").unwrap_or(b.heads);
        b.kv_heads = size("attention.head_count_kv").unwrap_or(b.kv_heads);
        b.ffn = size("feed_forward_length").unwrap_or(b.ffn);
        b.experts = size("expert_count").unwrap_or(b.experts);
        if b.heads > 0 && !self.field("model").any(|word| word == "own_head") {
            b.head = b.width / b.heads;
        }
    }
}

fn set_key(b: &mut Builder, key: &str, text: &str) {
    let value = if let Some(list) = text.strip_prefix('[') {
        let items = list.trim_end_matches(']').split(',');
        Value::from_iter(items.map(|item| item.parse::<i32>().unwrap()))
    } else if text.contains('/') {
        let items: Vec<_> = text.split('/').cycle().take(b.stored_layers()).collect();
        list_of::<u32>(&items)
            .or_else(|| list_of::<f32>(&items))
            .or_else(|| list_of::<bool>(&items))
            .unwrap_or_else(|| panic!("{text} is not a list of one type"))
    } else if let Ok(size) = text.parse::<u32>() {
        size.into()
    } else if let Ok(number) = text.parse::<f32>() {
        number.into()
    } else if let Ok(flag) = text.parse::<bool>() {
        flag.into()
    } else {
        text.into()
    };
    // These are the only keys without the architecture's prefix.
    if key.starts_with("xielu.") {
        b.global_key(key, value);
    } else {
        b.key(key, value);
    }
}

fn list_of<T: FromStr + Into<Value>>(items: &[&str]) -> Option<Value> {
    items.iter().map(|item| item.parse::<T>().ok()).collect()
}
