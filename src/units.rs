//! Sizes in bytes, as people write and read them.

use anyhow::{Context, Result, ensure};

/// Reads `123456`, `4GiB`, `1.5 GB` or `160M`. A bare letter is a binary unit, as in Slurm and Docker.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: f64 = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 1.0,
        "k" | "kib" => 1024.0,
        "m" | "mib" => 1024f64.powi(2),
        "g" | "gib" => 1024f64.powi(3),
        "t" | "tib" => 1024f64.powi(4),
        "kb" => 1e3,
        "mb" => 1e6,
        "gb" => 1e9,
        "tb" => 1e12,
        _ => f64::NAN,
    };
    let bytes = digits
        .trim()
        .parse::<f64>()
        .ok()
        .map(|number| number * unit)
        .filter(|bytes| !bytes.is_nan());
    let bytes = bytes.context("expected a size such as 4GiB, 500MB or a number of bytes")?;
    ensure!(
        (1.0..2f64.powi(60)).contains(&bytes),
        "a size must be between 1 byte and 1 EiB"
    );
    Ok(bytes as u64)
}

/// A size in binary units, such as `3.72 GiB`.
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
    fn refuses_what_is_no_size() {
        for text in ["", "GiB", "-1", "0", "4 parsecs", "nan", "inf", "1e30"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
