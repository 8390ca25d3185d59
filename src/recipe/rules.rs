//! A recipe in the words of `llama-quantize`.

use std::collections::BTreeMap;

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

/// Returns the shell command that applies the rules saved in `recipe.txt`.
pub fn quantize_command(
    quantizer: Quantizer,
    imatrix: &str,
    model: &str,
    requantize: bool,
    label: &str,
) -> String {
    let rules = match quantizer {
        Quantizer::Llama => "--tensor-type-file recipe.txt",
        Quantizer::Ik => r#"--custom-q "$(cat recipe.txt)""#,
    };
    let requantize = if requantize {
        " --allow-requantize"
    } else {
        ""
    };
    // ik_llama.cpp cannot read an imatrix in the GGUF format.
    let needs_dat = quantizer == Quantizer::Ik && imatrix.ends_with(".gguf");
    let output = shell_path(&format!("{}-recipe.gguf", stem(model)));
    let model = shell_path(model);
    let converted = shell_path(&format!("{imatrix}.dat"));
    let mut imatrix = shell_path(imatrix);
    let mut conversion = String::new();
    if needs_dat {
        conversion = format!("lim-imatrix --in-file {imatrix} -o {converted} && ");
        imatrix = converted;
    }
    // The rules cover every tensor. The base type only labels the file, but a float type would turn
    // them off.
    format!(
        "{conversion}llama-quantize{requantize} --imatrix {imatrix} {rules} {model} {output} {label}"
    )
}

/// Returns a model's file name without `.gguf` and without a shard's `-00001-of-00009`.
fn stem(file: &str) -> &str {
    let stem = file.strip_suffix(".gguf").unwrap_or(file);
    let is_count = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", index, whole] if is_count(count) && is_count(index) => whole,
        _ => stem,
    }
}

/// Quotes a path as one shell word, which no program takes for an option and no terminal for a
/// command.
fn shell_path(path: &str) -> String {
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
    fn a_split_model_gives_one_output() {
        assert_eq!(
            quantize_command(
                Quantizer::Llama,
                "-i.dat",
                "v3-00001-of-00030.gguf",
                true,
                "Q3_K_M"
            ),
            "llama-quantize --allow-requantize --imatrix ./-i.dat --tensor-type-file recipe.txt \
             v3-00001-of-00030.gguf v3-recipe.gguf Q3_K_M"
        );
    }

    #[test]
    fn a_gguf_imatrix_is_converted_for_ik_llama_cpp() {
        let command = quantize_command(Quantizer::Ik, "i.gguf", "m.gguf", false, "Q8_0");
        let start = "lim-imatrix --in-file i.gguf -o i.gguf.dat && llama-quantize --imatrix i.gguf.dat --custom-q";
        assert!(command.starts_with(start), "{command}");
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
