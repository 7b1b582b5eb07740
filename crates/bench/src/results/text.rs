//! Results as tables of text.

use std::fmt::{self, Display, Formatter};

use super::{Machine, Metric, NoteKind, Outcome, Results, Row};
use crate::table::grouped;

/// The details of a measure that a table has room for. The file has the others.
const SHOWN_DETAILS: [&str; 5] = ["cpu", "cycles", "p50", "p99", "p99_9"];

/// A number with about three digits that count.
pub fn figure(value: f64) -> String {
    match value.abs() {
        _ if value >= 1000.0 => grouped(value.round() as u64),
        100.0.. | 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        1.0.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

/// A file may be anybody's, so its control characters are shown and not sent to the terminal.
fn plain(text: &str) -> String {
    let escape = |c: char| match c.is_control() {
        true => c.escape_default().collect(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect()
}

impl Display for Machine {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mut text = format!(
            "{}, {} CPUs, Linux {}, {}",
            self.cpu, self.cpus, self.kernel, self.driver
        );
        if !self.ports.is_empty() {
            text += &format!(" ({})", self.ports.join(", "));
        }
        f.write_str(&plain(&text))
    }
}

impl Results {
    /// What comes before the tables.
    pub fn heading(&self) -> String {
        let mut text = format!("{}\n", self.machine);
        if let Some(generator) = &self.generator {
            text += &format!("Traffic from {generator}\n");
        }
        text += &format!(
            "Repeats: {}, in trials of {} s. A figure is their median, ± half their range,\n\
             and how many times as good as the baseline's that is.\n",
            self.repeats, self.trial_seconds
        );
        for note in &self.notes {
            text += &format!("note: {}\n", plain(&note.text));
        }
        text
    }
}

impl Display for Results {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&self.heading())?;
        for outcome in &self.experiments {
            write!(f, "\n{outcome}")?;
        }
        match self.complete {
            true => Ok(()),
            false => writeln!(f, "\nThe run was cut short."),
        }
    }
}

impl Outcome {
    fn cell(&self, row: &Row, metric: &Metric) -> String {
        let Some(summary) = row.summary(&metric.name) else {
            return "-".into();
        };
        let bound = match row.is_generator_limited(&metric.name) {
            true => ">",
            false => "",
        };
        let mut cell = format!("{bound}{}", figure(summary.median));
        if row.values[&metric.name].len() > 1 {
            cell += &format!(" {:>4}", format!("±{:.0}%", summary.spread_percent()));
        }
        if let Some(ratio) = self.ratio(row, metric) {
            cell += &format!(" {ratio:5.2}x");
        }
        cell
    }

    /// Each column from its two titles down, and whether it is aligned to the right.
    fn columns(&self, rows: &[&Row]) -> Vec<(Vec<String>, bool)> {
        let column = |name: &str, unit: &str, cell: &dyn Fn(&Row) -> String| {
            let cells = rows.iter().map(|row| cell(row));
            let cells = [name.into(), unit.into()].into_iter().chain(cells);
            cells.map(|cell| plain(&cell)).collect()
        };
        let mut columns = Vec::new();
        if let Some(parameter) = &self.parameter {
            let at = |row: &Row| match row.at {
                Some(at) if at >= 0.0 && at.fract() == 0.0 => grouped(at as u64),
                at => at.map(figure).unwrap_or_default(),
            };
            columns.push((column(&parameter.name, &parameter.unit, &at), true));
        }
        columns.push((column("contender", "", &|row| row.contender.clone()), false));
        for metric in &self.metrics {
            let detail = metric.name.split_once('.');
            if detail.is_none_or(|(_, detail)| SHOWN_DETAILS.contains(&detail)) {
                let cell = |row: &Row| self.cell(row, metric);
                columns.push((column(&metric.name, &metric.unit, &cell), true));
            }
        }
        columns.push((column("mode", "", &|row| row.mode.clone()), false));
        columns
    }

    /// Each note once, after the contenders that it is about.
    fn footnotes(&self) -> Vec<String> {
        let mut notes: Vec<(String, Vec<&str>)> = Vec::new();
        let mut limited = false;
        for row in &self.rows {
            for note in &row.notes {
                let text = match note.kind {
                    NoteKind::Skipped => format!("skipped: {}", note.text),
                    NoteKind::Failed => format!("FAILED: {}", note.text),
                    NoteKind::Remark => note.text.clone(),
                    NoteKind::GeneratorLimit => {
                        limited = true;
                        continue;
                    }
                };
                match notes.iter_mut().find(|(known, _)| *known == text) {
                    Some((_, names)) if names.contains(&&row.contender[..]) => {}
                    Some((_, names)) => names.push(&row.contender),
                    None => notes.push((text, vec![&row.contender])),
                }
            }
        }
        let limit = "> the generator was the limit, so the contender can do more";
        let limit = limited.then(|| limit.to_owned()).into_iter();
        let own = self.notes.iter().map(|note| note.text.clone());
        let of_rows = notes.iter();
        let of_rows = of_rows.map(|(text, names)| format!("{}: {text}", names.join(", ")));
        limit.chain(own).chain(of_rows).collect()
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}: {}", plain(&self.name), plain(&self.title))?;
        match &self.baseline {
            Some(baseline) => writeln!(f, "; the baseline is {}", plain(baseline))?,
            None => writeln!(f)?,
        }
        let rows = self.rows.iter().filter(|row| !row.values.is_empty());
        let rows: Vec<_> = rows.collect();
        if !rows.is_empty() {
            let mut lines = vec![String::new(); rows.len() + 2];
            for (cells, right) in self.columns(&rows) {
                let width = cells.iter().map(|cell| cell.chars().count()).max();
                let width = width.unwrap_or(0);
                for (line, cell) in lines.iter_mut().zip(cells) {
                    *line += &match right {
                        true => format!("  {cell:>width$}"),
                        false => format!("  {cell:width$}"),
                    };
                }
            }
            for line in lines {
                writeln!(f, "{}", line.trim_end())?;
            }
        }
        for line in self.footnotes().iter().flat_map(|note| note.lines()) {
            writeln!(f, "  {}", plain(line))?;
        }
        Ok(())
    }
}
