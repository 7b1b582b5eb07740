//! Aligned columns of text.

use std::fmt::{self, Display};

/// A table of `N` columns.
pub struct Table<const N: usize> {
    right: [bool; N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Table<N> {
    /// A title that begins with `>` is that of a column aligned to the right.
    pub fn new(titles: [&str; N]) -> Self {
        Self {
            right: titles.map(|title| title.starts_with('>')),
            rows: vec![titles.map(|title| title.trim_start_matches('>').to_owned())],
        }
    }

    /// Adds a row. Control characters are shown, not sent to the terminal.
    pub fn row(&mut self, cells: [&dyn Display; N]) {
        let escape = |c: char| {
            if c.is_control() {
                c.escape_default().collect()
            } else {
                c.to_string()
            }
        };
        self.rows
            .push(cells.map(|cell| cell.to_string().chars().map(escape).collect()));
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest = |at: usize| self.rows.iter().map(|row| row[at].chars().count()).max();
        let widths: [usize; N] = std::array::from_fn(|at| widest(at).unwrap_or(0));
        for row in &self.rows {
            let cells = row
                .iter()
                .zip(widths)
                .zip(self.right)
                .map(|((cell, width), right)| {
                    if right {
                        format!("{cell:>width$}")
                    } else {
                        format!("{cell:width$}")
                    }
                });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// A number with commas between its thousands.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// What is not zero does not look it.
pub fn rate(rate: f64) -> String {
    match rate > 0.0 && rate < 0.95 {
        true => format!("{:.1}", rate.max(0.1)),
        false => grouped(rate.round() as u64),
    }
}

/// Prints nothing if there are none.
pub fn counts(
    out: &mut dyn std::io::Write,
    title: &str,
    counts: &twinpath_core::status::Counts,
) -> std::io::Result<()> {
    let mut table = Table::new([title, ">count"]);
    for (name, count) in counts {
        table.row([name, &grouped(*count)]);
    }
    if counts.is_empty() {
        Ok(())
    } else {
        write!(out, "\n{table}")
    }
}
