//! A recipe in the words of `llama-quantize`.

use std::collections::BTreeMap;
use std::fmt;

use super::palette::Quantizer;
use super::subject::TypeChoice;
use crate::gguf::split_layer;

/// Writes anchored `REGEX=TYPE` rules, of which exactly one matches each tensor, so their order
/// never matters.
pub fn rules(choices: &[TypeChoice], quantizer: Quantizer) -> String {
    let mut rules = vec![];
    let mut layers_of = BTreeMap::<_, Vec<_>>::new();
    for &TypeChoice { name, ty, .. } in choices {
        match split_layer(name) {
            Some((layer, rest)) => layers_of.entry((rest, ty)).or_default().push(layer),
            None => rules.push(format!("^{}$={ty}", literal(name))),
        }
    }
    for ((rest, ty), mut layers) in layers_of {
        layers.sort_unstable();
        let layers: Vec<_> = layers.iter().map(usize::to_string).collect();
        rules.push(format!(
            r"^blk\.({})\.{}$={ty}",
            layers.join("|"),
            literal(rest)
        ));
    }
    match quantizer {
        Quantizer::Llama => rules.join("\n"),
        Quantizer::Ik => rules.join(","),
    }
}

/// Returns a regex for this text alone. It survives the quantizers' lower-casing, and their
/// splitting at spaces, commas and equals signs.
fn literal(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'0'..=b'9' | b'_' => char::from(byte).to_string(),
        b'.' => r"\.".to_owned(),
        _ => format!(r"\x{byte:02x}"),
    };
    text.bytes().map(escape).collect()
}

/// The shell command that applies a recipe. All its files are paths, which it quotes.
pub struct QuantizeCommand<'a> {
    pub quantizer: Quantizer,
    pub imatrix: &'a str,
    pub rules_file: &'a str,
    pub model: &'a str,
    pub output: &'a str,
    pub requantizes: bool,
    /// The rules cover every tensor. This type only labels the file, but a float type would turn them off.
    pub label: &'a str,
}

impl fmt::Display for QuantizeCommand<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [mut imatrix, rules_file, model, output] =
            [self.imatrix, self.rules_file, self.model, self.output].map(shell_path);
        // ik_llama.cpp cannot read an imatrix in the GGUF format.
        if self.quantizer == Quantizer::Ik && self.imatrix.ends_with(".gguf") {
            let converted = shell_path(&format!("{}.dat", self.imatrix));
            write!(out, "lim-imatrix --in-file {imatrix} -o {converted} && ")?;
            imatrix = converted;
        }
        write!(out, "llama-quantize")?;
        if self.requantizes {
            write!(out, " --allow-requantize")?;
        }
        write!(out, " --imatrix {imatrix}")?;
        match self.quantizer {
            Quantizer::Llama => write!(out, " --tensor-type-file {rules_file}")?,
            Quantizer::Ik => write!(out, r#" --custom-q "$(cat {rules_file})""#)?,
        }
        write!(out, " {model} {output} {}", self.label)
    }
}

/// Returns a model's file name without `.gguf` and without a shard's `-00001-of-00009`.
pub fn model_stem(file: &str) -> &str {
    let stem = file.strip_suffix(".gguf").unwrap_or(file);
    let is_count = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", index, whole] if is_count(count) && is_count(index) => whole,
        _ => stem,
    }
}

/// Quotes a path as one shell word, which no program takes for an option and no terminal for a
/// command.
pub fn shell_path(path: &str) -> String {
    let path = if path.starts_with('-') {
        format!("./{path}")
    } else {
        path.to_owned()
    };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/+".contains(c);
    if !path.is_empty() && path.chars().all(is_plain) {
        path
    } else if path.chars().any(char::is_control) {
        format!("$'{}'", path.as_bytes().escape_ascii())
    } else {
        format!("'{}'", path.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::GgmlType::{Q3_K, Q6_K};

    #[test]
    fn layers_of_one_kind_and_type_share_a_rule() {
        let choices = [
            ("blk.10.a.weight", Q3_K),
            ("blk.2.a.weight", Q3_K),
            ("A b,=(.weight", Q6_K),
        ]
        .map(|(name, ty)| TypeChoice {
            name,
            ty,
            bytes: 0,
            requantized: false,
        });
        let expected = [
            r"^\x41\x20b\x2c\x3d\x28\.weight$=q6_K",
            r"^blk\.(2|10)\.a\.weight$=q3_K",
        ];
        assert_eq!(rules(&choices, Quantizer::Llama), expected.join("\n"));
        assert_eq!(rules(&choices, Quantizer::Ik), expected.join(","));
    }

    #[test]
    fn a_split_model_has_one_stem() {
        assert_eq!(model_stem("v3-00001-of-00030.gguf"), "v3");
    }

    #[test]
    fn the_command_suits_its_quantizer() {
        let mut command = QuantizeCommand {
            quantizer: Quantizer::Llama,
            imatrix: "-i.gguf",
            rules_file: "my rules.txt",
            model: "m.gguf",
            output: "q.gguf",
            requantizes: true,
            label: "Q3_K_M",
        };
        assert_eq!(
            command.to_string(),
            "llama-quantize --allow-requantize --imatrix ./-i.gguf --tensor-type-file 'my rules.txt' \
             m.gguf q.gguf Q3_K_M"
        );
        command.quantizer = Quantizer::Ik;
        command.requantizes = false;
        assert_eq!(
            command.to_string(),
            "lim-imatrix --in-file ./-i.gguf -o ./-i.gguf.dat && llama-quantize --imatrix ./-i.gguf.dat \
             --custom-q \"$(cat 'my rules.txt')\" m.gguf q.gguf Q3_K_M"
        );
    }

    #[cfg(unix)]
    #[test]
    fn the_shell_reads_back_any_name() {
        for name in [
            "",
            "a b",
            "it's",
            "$(echo x)`echo y`",
            "~*",
            "\"\\",
            "modèle",
            "a\n'\u{1b}[2Jé\\",
        ] {
            let word = shell_path(name);
            assert!(!word.chars().any(char::is_control));
            let script = format!("printf '[%s]' {word}");
            let output = std::process::Command::new("bash")
                .args(["-c", &script])
                .output()
                .unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), format!("[{name}]"));
        }
    }
}
