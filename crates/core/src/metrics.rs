//! The series of one scrape, which prometheus-client writes in the text format 0.0.4.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

/// The most series of one metric. Only backends, queues and NAT addresses can be that many.
const MAX_SERIES: usize = 10_000;

/// A metric with `N` labels. It is a counter if its name ends with `_total`, and else a gauge.
pub struct Metric<const N: usize> {
    pub name: &'static str,
    pub labels: [&'static str; N],
    pub help: &'static str,
}

/// Declares metrics. Names and labels are kept for ever, and `docs/monitoring.md` lists them.
#[macro_export]
macro_rules! metrics {
    ($($constant:ident = $name:literal [$($label:ident),*] $help:literal;)+) => {$(
        pub(crate) const $constant: $crate::metrics::Metric<{ <[&str]>::len(&[$(stringify!($label)),*]) }> = $crate::metrics::Metric {
            name: concat!("twinpath_", $name),
            labels: [$(stringify!($label)),*],
            help: $help,
        };
    )+};
}

/// Prometheus has no other kind of number.
pub struct Value(f64);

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

type Labels = Vec<(&'static str, String)>;

#[derive(Debug, Default)]
pub struct Page {
    /// By name: its help, and its series by their labels.
    metrics: BTreeMap<&'static str, (&'static str, BTreeMap<Labels, f64>)>,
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
        let labels = (metric.labels.into_iter()).zip(values.map(ToString::to_string));
        let labels: Labels = labels.filter(|(_, value)| !value.is_empty()).collect();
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

    pub fn into_text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, (help, series)) in &self.metrics {
            let (name, kind) = match name.strip_suffix("_total") {
                Some(stem) => (stem, MetricType::Counter),
                None => (*name, MetricType::Gauge),
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, &value) in series {
                let sample = family.encode_family(labels)?;
                // A shell script compares `1`, and not `1.0`.
                match (kind, value.fract() == 0.0) {
                    (MetricType::Counter, true) => ConstCounter::new(value as u64).encode(sample),
                    (MetricType::Counter, false) => ConstCounter::new(value).encode(sample),
                    (_, true) => ConstGauge::new(value as i64).encode(sample),
                    (_, false) => ConstGauge::new(value).encode(sample),
                }?;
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
        assert_eq!(page.into_text().unwrap(), format!("{head}\n{series}\n"));
    }

    #[test]
    fn series_beyond_the_limit_are_counted() {
        let mut page = Page::default();
        for number in (0..MAX_SERIES + 7).chain([0]) {
            page.add(&THINGS, [&number, &"b"], 1);
        }
        assert_eq!(page.omitted(), 7);
        assert_eq!(page.into_text().unwrap().lines().count(), 2 + MAX_SERIES);
    }
}
