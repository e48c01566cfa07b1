//! Prints aligned tables, and formats the texts, ages and counts in them.

use comfy_table::presets::NOTHING;

use super::output::{self, printable};
use crate::error::Error;

/// A cell shows at most this many characters. Output with `--json` is never cut.
const MAX_CELL_WIDTH: usize = 100;

pub(super) fn print<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<(), Error> {
    let mut table = comfy_table::Table::new();
    table.load_style(NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| clipped(&cell, MAX_CELL_WIDTH))));
    for column in table.column_iter_mut() {
        let (left, right) = (0, 2);
        column.set_padding((left, right));
    }
    output::line(table.trim_fmt())
}

/// Prints a blank line and a table, or nothing if there are no rows.
pub(super) fn print_section<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<(), Error> {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    output::line("")?;
    print(header, rows)
}

/// Keeps the first `width` characters of text, escapes the control characters among them, and marks a cut with "…".
pub(super) fn clipped(text: &str, width: usize) -> String {
    printable(&crate::text::clipped(text, width))
}

/// Formats a duration with at most its two largest units, as in "1h 5m".
pub(super) fn age(milliseconds: u64) -> String {
    match milliseconds / 1000 {
        0 => format!("{milliseconds}ms"),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d {}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// Prints a line such as "… and 3 older cancels", if a table shows only `shown` of `total` rows.
pub(super) fn print_omitted(total: u64, shown: usize, noun: &str) -> Result<(), Error> {
    match total.saturating_sub(shown as u64) {
        0 => Ok(()),
        omitted => output::line(format_args!("… and {}", counted(omitted, noun))),
    }
}

/// Formats a count with its noun, as in "1 replica" or "2 replicas".
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_cut_between_characters_and_holds_no_control() {
        assert_eq!(clipped("é\x1b\nxyz", 3), "é\\u001b\\u000a…");
        assert_eq!(clipped("abc", 3), "abc");
    }

    #[test]
    fn an_age_shows_its_two_largest_units() {
        let ages = [999, 59_999, 61_000, 3_660_000, 90_000_000].map(age);
        assert_eq!(ages, ["999ms", "59s", "1m 1s", "1h 1m", "1d 1h"]);
    }
}
