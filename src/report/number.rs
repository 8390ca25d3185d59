//! Numbers as C prints them.

/// Formats as C's `%.*g` does: with this many significant digits, and no trailing zeros. Plain `%g`
/// has 6.
pub(super) fn significant(value: f64, digits: usize) -> String {
    let scientific = format!("{value:.0$e}", digits - 1);
    // The exponent after rounding decides the form: 999999.5 is 1e+06.
    let Some((mantissa, power)) = scientific.split_once('e') else {
        // NaN and infinity have no exponent.
        return scientific.to_lowercase();
    };
    let power: i32 = power.parse().expect("an exponent is an integer");
    if (-4..digits as i32).contains(&power) {
        let decimals = (digits as i32 - 1 - power) as usize;
        without_trailing_zeros(&format!("{value:.decimals$}")).to_owned()
    } else {
        format!("{}e{power:+03}", without_trailing_zeros(mantissa))
    }
}

fn without_trailing_zeros(number: &str) -> &str {
    if number.contains('.') {
        number.trim_end_matches('0').trim_end_matches('.')
    } else {
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_printf() {
        let cases = [
            (0.0, "0"),
            (1.0, "1"),
            (0.68026, "0.68026"),
            (-0.004877834, "-0.00487783"),
            (0.9999996, "1"),
            (0.00009999996, "0.0001"),
            (0.000012345678, "1.23457e-05"),
            (100000.0, "100000"),
            (999999.5, "1e+06"),
            (-1.5e-120, "-1.5e-120"),
            (f64::NAN, "nan"),
        ];
        for (value, printed) in cases {
            assert_eq!(significant(value, 6), printed);
        }
    }
}
