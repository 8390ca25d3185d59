//! Sizes in bytes, as people write and read them.

use anyhow::{Context, Result, ensure};
use parse_size::Config;

const EXPECTED: &str = "expected a size such as 4GiB, 500MB or a number of bytes";

/// Reads `123456`, `4GiB`, `1.5 GB` or `160M`. A bare letter is a binary unit, as in Slurm and Docker.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = &text[number.len()..];
    // `GiB` is binary in either system, so this only tells `GB` from `G`.
    let system = if unit.ends_with(['b', 'B']) {
        Config::new().with_decimal()
    } else {
        Config::new().with_binary()
    };
    let unit_bytes = system
        .parse_size(format!("1{unit}"))
        .ok()
        .context(EXPECTED)?;
    // The crate refuses `.5G` and rounds up, where a limit must round down, so it reads only the unit.
    let number: f64 = number.trim().parse().ok().context(EXPECTED)?;
    let bytes = number * unit_bytes as f64;
    ensure!(
        (1.0..2f64.powi(60)).contains(&bytes),
        "a size must be between 1 byte and 1 EiB"
    );
    Ok(bytes as u64)
}

/// Writes a size in binary units, such as `3.72 GiB`.
pub fn format_bytes(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_binary_and_decimal_units() {
        assert_eq!(parse_bytes("4GiB").unwrap(), 4 << 30);
        assert_eq!(parse_bytes("1.5 GB").unwrap(), 1_500_000_000);
        assert_eq!(parse_bytes("160m").unwrap(), 160 << 20);
        assert_eq!(parse_bytes("123456789012").unwrap(), 123_456_789_012);
        assert_eq!(parse_bytes(&format_bytes(3 << 29)).unwrap(), 3 << 29);
    }

    #[test]
    fn reads_every_unit_in_any_case() {
        for (letter, power) in ["k", "m", "g", "t"].into_iter().zip(1..) {
            for (suffix, base) in [("", 1024u64), ("ib", 1024), ("b", 1000)] {
                let text = format!("3{letter}{suffix}");
                let expected = 3 * base.pow(power);
                assert_eq!(parse_bytes(&text).unwrap(), expected);
                assert_eq!(parse_bytes(&text.to_uppercase()).unwrap(), expected);
            }
        }
    }

    #[test]
    fn reads_any_spelling_of_the_number_and_rounds_down() {
        for (text, bytes) in [
            (".5G", 1 << 29),
            ("+2k", 2048),
            (" 2. K", 2048),
            ("1e9", 1_000_000_000),
            ("1e3kB", 1_000_000),
            ("7 B", 7),
            ("1.2G", 1_288_490_188),
        ] {
            assert_eq!(parse_bytes(text).unwrap(), bytes, "{text}");
        }
    }

    #[test]
    fn refuses_what_is_no_size() {
        for text in [
            "",
            "GiB",
            "-1",
            "0",
            "4 parsecs",
            "nan",
            "inf",
            "1e30",
            "1,5G",
            "4GG",
        ] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
