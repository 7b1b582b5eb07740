//! Prometheus's text format, version 0.0.4.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::time::Duration;

/// The most series of one metric. Only backends, queues and NAT addresses can be that many.
const MAX_SERIES: usize = 10_000;

/// A metric with `N` labels. It is a counter if its name ends with `_total`, and else a gauge.
pub(super) struct Metric<const N: usize> {
    pub name: &'static str,
    pub labels: [&'static str; N],
    pub help: &'static str,
}

/// Prometheus has no other kind of number.
pub(super) struct Value(f64);

impl From<u64> for Value {
    fn from(count: u64) -> Self {
        Self(count as f64)
    }
}

impl From<bool> for Value {
    fn from(yes: bool) -> Self {
        Self(f64::from(yes))
    }
}

impl From<Duration> for Value {
    fn from(time: Duration) -> Self {
        Self(time.as_secs_f64())
    }
}

#[derive(Default)]
pub(super) struct Page {
    /// By name: its help, and its series by their labels.
    metrics: BTreeMap<&'static str, (&'static str, BTreeMap<String, f64>)>,
    omitted: u64,
}

impl Page {
    /// Values with the same labels add up. An empty label is left out, which means the same.
    pub fn add<const N: usize>(
        &mut self,
        metric: &Metric<N>,
        values: [&dyn Display; N],
        value: impl Into<Value>,
    ) {
        let entry = self.metrics.entry(metric.name);
        let (_, series) = entry.or_insert((metric.help, BTreeMap::new()));
        let mut labels = String::new();
        for (name, value) in metric.labels.iter().zip(values) {
            let value = value.to_string();
            if !value.is_empty() {
                let value = value.replace('\\', r"\\").replace('"', "\\\"");
                let comma = if labels.is_empty() { "" } else { "," };
                let _ = write!(labels, "{comma}{name}=\"{}\"", value.replace('\n', r"\n"));
            }
        }
        if series.len() < MAX_SERIES || series.contains_key(&labels) {
            *series.entry(labels).or_default() += value.into().0;
        } else {
            self.omitted += 1;
        }
    }

    /// How many series have found no room.
    pub fn omitted(&self) -> u64 {
        self.omitted
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, (help, series)) in &self.metrics {
            let kind = match name.ends_with("_total") {
                true => "counter",
                false => "gauge",
            };
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            for (labels, value) in series {
                match labels.is_empty() {
                    true => writeln!(f, "{name} {value}")?,
                    false => writeln!(f, "{name}{{{labels}}} {value}")?,
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THINGS: Metric<2> = Metric {
        name: "things_total",
        labels: ["a", "b"],
        help: "Things.",
    };

    #[test]
    fn text_stays_in_its_label() {
        let mut page = Page::default();
        page.add(&THINGS, [&"", &"\\\"} 1\nup"], 2);
        page.add(&THINGS, [&"", &"\\\"} 1\nup"], 3);
        let series = r#"things_total{b="\\\"} 1\nup"} 5"#;
        let head = "# HELP things_total Things.\n# TYPE things_total counter";
        assert_eq!(page.to_string(), format!("{head}\n{series}\n"));
    }

    #[test]
    fn series_beyond_the_limit_are_counted() {
        let mut page = Page::default();
        for number in (0..MAX_SERIES + 7).chain([0]) {
            page.add(&THINGS, [&number, &"b"], 1);
        }
        assert_eq!(page.to_string().lines().count(), 2 + MAX_SERIES);
        assert_eq!(page.omitted(), 7);
    }
}
