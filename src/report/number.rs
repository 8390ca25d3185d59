//! Numbers as C prints them.

/// C's `%.*g`: this many significant digits, without trailing zeros. Plain `%g` has 6.
pub(super) fn significant(value: f64, digits: usize) -> String {
    let scientific = format!("{value:.0$e}", digits - 1);
    // The exponent after rounding decides the form: 999999.5 is 1e+06.
    let parts = scientific
        .split_once('e')
        .and_then(|(mantissa, power)| Some((mantissa, power.parse().ok()?)));
    let Some((mantissa, power)): Option<(&str, i32)> = parts else {
        return scientific.to_lowercase();
    };
    if (-4..digits as i32).contains(&power) {
        without_trailing_zeros(&format!(
            "{value:.0$}",
            (digits as i32 - 1 - power) as usize
        ))
        .to_owned()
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
