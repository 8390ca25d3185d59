//! The `llama-quantize` command that applies a recipe.

use os_display::Quotable;

use super::mixes::MIXES;
use super::{Quantizer, Recipe};
use crate::gguf::split_shard_name;
use crate::system::THEN;

impl Recipe<'_> {
    /// The stock mix that was asked for, or else the nearest in size, and an `IQ` one only if the recipe has such types.
    /// `llama-quantize` stores its name, and model hubs show it. The rules override its types.
    pub fn label(&self) -> &'static str {
        if let Some(mix) = self.asked_mix.filter(|mix| mix.bits.is_some()) {
            return mix.name;
        }
        let has_i_quants = self.choices.iter().any(|it| it.ty.name().starts_with("iq"));
        let mixes = MIXES
            .into_iter()
            .filter_map(|mix| Some((mix.name, mix.bits?)));
        let mixes = mixes.filter(|(name, _)| has_i_quants || !name.starts_with("IQ"));
        let distance = |bits: f64| (bits - self.bits_per_weight).abs();
        let nearest = mixes.min_by(|a, b| distance(a.1).total_cmp(&distance(b.1)));
        nearest.expect("there are mixes").0
    }

    /// The shell command that quantizes the model to `output`, with the rules in `rules_file`.
    pub fn command(&self, rules_file: &str, output: &str) -> String {
        let name = match self.report.calibration.imatrix.as_str() {
            // Shards each name their own imatrix, and the merged one's name is not known here.
            "" => "imatrix.dat",
            name => name,
        };
        let [mut imatrix, rules_file, model, output] =
            [name, rules_file, &self.report.model.file, output].map(shell_path);
        let mut command = String::new();
        // ik_llama.cpp cannot read an imatrix in the GGUF format.
        if self.quantizer == Quantizer::Ik && name.ends_with(".gguf") {
            let converted = shell_path(&format!("{name}.dat"));
            command += &format!("lim-imatrix --in-file {imatrix} -o {converted}{THEN}");
            imatrix = converted;
        }
        command += "llama-quantize";
        if self.requantizes() {
            command += " --allow-requantize";
        }
        let rules = match self.quantizer {
            Quantizer::Llama | Quantizer::Own => format!("--tensor-type-file {rules_file}"),
            Quantizer::Ik => format!(r#"--custom-q "$(cat {rules_file})""#),
        };
        let label = self.label();
        format!("{command} --imatrix {imatrix} {rules} {model} {output} {label}")
    }
}

/// Returns a model's file name without `.gguf` and without a shard's `-00001-of-00009`.
pub fn model_stem(file: &str) -> &str {
    let whole = file.strip_suffix(".gguf").unwrap_or(file);
    split_shard_name(file).map_or(whole, |(stem, _)| stem)
}

/// Quotes a path as one word that no program takes for an option: for PowerShell on Windows, and elsewhere for bash and zsh.
/// Control characters become escapes, since a terminal would act on them.
pub fn shell_path(path: &str) -> String {
    let prefix = if path.starts_with('-') { "./" } else { "" };
    format!("{prefix}{path}").maybe_quote().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_model_has_one_stem() {
        assert_eq!(model_stem("v3-00001-of-00030.gguf"), "v3");
    }

    #[cfg(windows)]
    #[test]
    fn powershell_reads_back_any_name() {
        for name in [
            r"C:\a b\c.gguf",
            "it's",
            "$(echo x)`n",
            "a;b&c,d",
            "@(1)",
            "#x",
        ] {
            let script = format!("Write-Output {}{THEN}Write-Output end", shell_path(name));
            let output = std::process::Command::new("powershell")
                .args(["-NoProfile", "-Command", &script])
                .output()
                .unwrap();
            let printed = String::from_utf8_lossy(&output.stdout);
            assert_eq!(Vec::from_iter(printed.lines()), [name, "end"]);
        }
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
