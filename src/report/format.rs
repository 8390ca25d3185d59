//! The layout of tables and numbers.

use comfy_table::{CellAlignment, Table, presets};

use crate::imatrix::printable;

/// Lays out a table without borders, so that scripts can split its lines at spaces. The columns
/// with an index in `text_columns` are aligned left, and the others right.
pub fn table<const N: usize>(
    headings: [&str; N],
    text_columns: &[usize],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(headings);
    table.add_rows(rows.into_iter().map(|cells| cells.map(printable)));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if !text_columns.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// The cell of a value that may be absent.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Formats as C's `%.*g` does: with `digits` significant digits, and no trailing zeros.
pub fn significant(value: f64, digits: usize) -> String {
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

/// Returns the lowest and the highest value, or zeros if there is none.
pub fn extent(mut values: impl Iterator<Item = f64>) -> (f64, f64) {
    let first = values.next().unwrap_or(0.0);
    values.fold((first, first), |(low, high), value| {
        (low.min(value), high.max(value))
    })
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
