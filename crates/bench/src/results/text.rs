//! Results as tables of text.

use std::fmt::{self, Display, Formatter};
use std::time::{Duration, UNIX_EPOCH};

use twinpath_cli::table::grouped;

use super::{Machine, Metric, NoteKind, Outcome, Results, Row, Summary};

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
pub fn plain(text: &str) -> String {
    // These turn the text around, or are not allowed in XML.
    let is_odd = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || is_odd(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

/// As [`plain`], in at most so many characters.
pub(super) fn clipped(text: &str, most: usize) -> String {
    let text = plain(text);
    match text.chars().nth(most) {
        Some(_) => text.chars().take(most - 1).chain(['…']).collect(),
        None => text,
    }
}

pub(super) fn is_shown(metric: &Metric) -> bool {
    let detail = metric.name.split_once('.');
    detail.is_none_or(|(_, detail)| SHOWN_DETAILS.contains(&detail))
}

/// Seconds since 1970 as a time of the Gregorian calendar.
fn date(seconds: u64) -> String {
    const END_OF_9999: u64 = 253_402_300_799;
    let time = UNIX_EPOCH + Duration::from_secs(seconds.min(END_OF_9999));
    let text = humantime::format_rfc3339_seconds(time).to_string();
    format!("{} {} UTC", &text[..10], &text[11..16])
}

/// The parts of a figure in a table.
#[derive(Default)]
pub(super) struct Cell {
    /// After a `>` if the generator was the limit.
    pub figure: String,
    pub spread: Option<String>,
    pub ratio: Option<f64>,
}

impl Display for Cell {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&self.figure)?;
        if let Some(spread) = &self.spread {
            write!(f, " {spread:>4}")?;
        }
        self.ratio
            .map_or(Ok(()), |ratio| write!(f, " {ratio:5.2}x"))
    }
}

impl Summary {
    /// `None` for one repeat.
    pub(super) fn spread(&self) -> Option<String> {
        (self.repeats > 1).then(|| format!("±{:.0}%", self.spread_percent()))
    }
}

impl Row {
    /// The parameter's value.
    pub(super) fn at_text(&self) -> String {
        match self.at {
            Some(at) if at >= 0.0 && at.fract() == 0.0 => grouped(at as u64),
            at => at.map(figure).unwrap_or_default(),
        }
    }
}

impl Display for Machine {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        // What `bench functions` prints has neither the CPUs nor a driver.
        let mut text = match self.cpus {
            0 => format!("{}, Linux {}", self.cpu, self.kernel),
            cpus => format!(
                "{}, {cpus} CPUs, Linux {}, {}",
                self.cpu, self.kernel, self.driver
            ),
        };
        if !self.ports.is_empty() {
            text += &format!(" ({})", self.ports.join(", "));
        }
        f.write_str(&plain(&text))
    }
}

impl Results {
    /// The machine and the method. What was not recorded is empty.
    pub(super) fn facts(&self) -> [(&'static str, String); 11] {
        let machine = &self.machine;
        let known = |is_known: bool, text: String| if is_known { text } else { String::new() };
        let generator = self.generator.as_ref().map(Machine::to_string);
        let trial = self.trial_seconds;
        [
            ("CPU", machine.cpu.clone()),
            ("CPUs", known(machine.cpus > 0, machine.cpus.to_string())),
            ("kernel", machine.kernel.clone()),
            ("driver", machine.driver.clone()),
            ("ports", machine.ports.join(", ")),
            ("traffic from", generator.unwrap_or_default()),
            ("twinpath", self.twinpath.clone()),
            ("command", format!("bench {}", self.command)),
            ("started", known(self.started > 0, date(self.started))),
            ("repeats", self.repeats.to_string()),
            ("trials", known(trial > 0.0, format!("{trial} s"))),
        ]
    }

    /// What comes before the tables.
    pub fn heading(&self) -> String {
        let mut text = format!("{}\n", self.machine);
        if let Some(generator) = &self.generator {
            text += &format!("Traffic from {generator}\n");
        }
        text += &format!("Repeats: {}", self.repeats);
        if self.trial_seconds > 0.0 {
            text += &format!(", in trials of {} s", self.trial_seconds);
        }
        text += ". A figure is their median, ± half their range,\n\
                 and the median of how many times as good as the baseline it was in each.\n";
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
    pub(super) fn cell(&self, row: &Row, metric: &Metric) -> Cell {
        let Some(summary) = row.summary(&metric.name) else {
            return Cell {
                figure: "-".into(),
                ..Cell::default()
            };
        };
        let bound = match row.is_generator_limited(&metric.name) {
            true => ">",
            false => "",
        };
        Cell {
            figure: format!("{bound}{}", figure(summary.median)),
            spread: summary.spread(),
            ratio: self.ratio(row, metric),
        }
    }

    /// A row's point, such as `1,000 rules`.
    pub(super) fn place(&self, row: &Row) -> Option<String> {
        let (parameter, at) = (self.parameter.as_ref()?, row.at.map(|_| row.at_text())?);
        Some(match &parameter.unit[..] {
            "" if at == "1" => format!("1 {}", parameter.name.trim_end_matches('s')),
            "" => format!("{at} {}", parameter.name),
            "%" => format!("{at}% {}", parameter.name),
            unit => format!("{at} {unit} {}", parameter.name),
        })
    }

    /// What it does, and what its ratios refer to.
    pub(super) fn summary_line(&self) -> String {
        match &self.baseline {
            Some(baseline) => format!("{}; the baseline is {baseline}", self.title),
            None => self.title.clone(),
        }
    }

    /// Each column from its two titles down, and whether it is aligned to the right.
    fn columns(&self, rows: &[&Row]) -> Vec<(Vec<String>, bool)> {
        let column = |name: &str, unit: &str, cell: &dyn Fn(&Row) -> String| {
            let cells = rows.iter().map(|row| cell(row));
            let cells = [name.into(), unit.into()].into_iter().chain(cells);
            cells.map(|cell| clipped(&cell, 100)).collect()
        };
        let mut columns = Vec::new();
        if let Some(parameter) = &self.parameter {
            columns.push((
                column(&parameter.name, &parameter.unit, &Row::at_text),
                true,
            ));
        }
        columns.push((column("contender", "", &|row| row.contender.clone()), false));
        for metric in self.metrics.iter().filter(|metric| is_shown(metric)) {
            let cell = |row: &Row| self.cell(row, metric).to_string();
            columns.push((column(&metric.name, &metric.unit, &cell), true));
        }
        columns.push((column("mode", "", &|row| row.mode.clone()), false));
        columns
    }

    /// Each note once, after the contenders that it is about.
    pub(super) fn footnotes(&self) -> Vec<String> {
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
        let of_rows = of_rows.map(|(text, names)| format!("{}: {text}", names.join("; ")));
        limit.chain(own).chain(of_rows).collect()
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{}: {}", plain(&self.name), plain(&self.summary_line()))?;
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
