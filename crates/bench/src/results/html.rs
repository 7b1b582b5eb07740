//! Results as one page, which needs no other file and no script.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::placement::Advice;
use super::text::{is_shown, plain};
use super::{Metric, Outcome, Results};

const STYLE: &str = include_str!("page.css");
const READING: &str = "A figure is the median of its repeats. After it come ± half their range, and \
    the median of its ratios to the baseline in each. Contenders took turns, so a machine whose \
    speed drifts treated all alike.";
/// The metrics whose names do not say enough.
const GLOSSARY: [(&str, &str); 10] = [
    ("rfc2544", "The highest rate with a loss of up to 0.1%."),
    ("zero_loss", "The highest rate with no loss."),
    (
        "flat_out",
        "What gets through when the generator sends all it can.",
    ),
    (
        "flat_out.cpu",
        "The time of all cores under test, for each of those packets.",
    ),
    (
        "latency.p50",
        "The median round trip, with the generator’s own share.",
    ),
    (
        "hits",
        "What the function alone costs a packet that has a rule or a session.",
    ),
    ("misses", "The same for a packet that has none."),
    ("peak", "The most that gets through at any offered rate."),
    ("gross", "Packets for each second of CPU time at the peak."),
    ("net", "The same, without what the link alone costs."),
];

/// The page for `runs`. It ends with the placement for each machine among them.
pub fn page(runs: &[Results]) -> Result<String> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Twinpath benchmark" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "Twinpath benchmark" }
                nav {
                    @for (run, results) in runs.iter().enumerate() {
                        @for (at, outcome) in results.experiments.iter().enumerate() {
                            a href={ "#e" (run) "-" (at) } { (outcome.name) }
                        }
                    }
                    a href="#placement-0" { b { "placement" } }
                }
                @for (run, results) in runs.iter().enumerate() {
                    section { (method(results)) }
                    @for (at, outcome) in results.experiments.iter().enumerate() {
                        section id={ "e" (run) "-" (at) } { (experiment(outcome)?) }
                    }
                }
                @for (at, (machine, advice)) in Advice::for_each_machine(runs).iter().enumerate() {
                    section id={ "placement-" (at) } {
                        h2 { "The placement that suits this machine" }
                        p.quiet { (machine.to_string()) }
                        (placement(advice))
                    }
                }
            }
        }
    };
    // Maud escapes markup, and leaves control characters as they are.
    Ok(page.0.lines().map(|line| plain(line) + "\n").collect())
}

fn method(results: &Results) -> Markup {
    let metrics = || results.experiments.iter().flat_map(|it| &it.metrics);
    html! {
        h2 { "Machine and method" }
        @if !results.complete { p.warning { "The run was cut short." } }
        div.pair {
            dl {
                @for (name, value) in results.facts() {
                    @if !value.is_empty() { dt { (name) } dd { (value) } }
                }
            }
            div {
                p { (READING) }
                dl {
                    @for (name, meaning) in GLOSSARY {
                        @if metrics().any(|it| it.name == name) { dt { (name) } dd { (meaning) } }
                    }
                }
            }
        }
        ul { @for note in &results.notes { li { (lines(note.text.lines())) } } }
    }
}

fn lines<'a>(lines: impl Iterator<Item = &'a str>) -> Markup {
    html! { @for (at, line) in lines.enumerate() { @if at > 0 { br; } (line) } }
}

fn experiment(outcome: &Outcome) -> Result<Markup> {
    // Beside a rate goes its cost, which still tells when the generator was the limit.
    let others = || outcome.metrics.iter().skip(1).filter(|it| is_shown(it));
    let second = others()
        .find(|it| it.name == "flat_out.cpu")
        .or(others().next());
    let (shown, details): (Vec<_>, _) = outcome.metrics.iter().partition(|it| is_shown(it));
    Ok(html! {
        h2 { (outcome.name) }
        p.quiet { (outcome.summary_line()) }
        div.pair {
            @for metric in outcome.metrics.first().into_iter().chain(second) {
                @if let Some(svg) = outcome.plot(metric)? {
                    @let label = format!("A plot of {}; the table has its figures", metric.name);
                    figure role="img" aria-label=(label) { (PreEscaped(svg)) }
                }
            }
        }
        @if !shown.is_empty() { (table(outcome, &shown, true)) }
        ul { @for note in outcome.footnotes() { li { (lines(note.lines())) } } }
        @if !details.is_empty() {
            details { summary { "More figures" } (table(outcome, &details, false)) }
        }
    })
}

fn table(outcome: &Outcome, metrics: &[&Metric], modes: bool) -> Markup {
    let title = |name: &str, unit: &str| html! { th.n { (name) small { (unit) } } };
    let mut last = None;
    html! {
        div.wide { table {
            tr {
                @if let Some(it) = &outcome.parameter { (title(&it.name, &it.unit)) }
                th { "contender" }
                @for it in metrics { (title(&it.name, &it.unit)) th {} }
                @if modes { th { "mode" } }
            }
            @for row in outcome.rows.iter().filter(|row| !row.values.is_empty()) {
                @let is_first = last.replace(row.at) != Some(row.at);
                tr.first[is_first] {
                    @if outcome.parameter.is_some() { td.n { @if is_first { (row.at_text()) } } }
                    td { (row.contender) }
                    @for metric in metrics {
                        @let cell = outcome.cell(row, metric);
                        td.n.limited[row.is_generator_limited(&metric.name)] { (cell.figure) }
                        td.after {
                            span { (cell.spread.unwrap_or_default()) }
                            @if let Some(ratio) = cell.ratio { (format!("{ratio:.2}×")) }
                        }
                    }
                    @if modes { td.quiet { (row.mode) } }
                }
            }
        } }
    }
}

fn placement(advice: &Advice) -> Markup {
    html! {
        table.findings {
            tr { th { "traffic" } th { "placement" } th { "why" } }
            @for finding in &advice.findings {
                tr.first {
                    td { (finding.traffic) }
                    td { b { (finding.verdict()) } }
                    td { (lines(finding.reasons.iter().map(String::as_str))) }
                }
            }
        }
        @for (purpose, lines) in advice.configurations() { p { (purpose) } pre { (lines) } }
    }
}
