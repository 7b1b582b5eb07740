//! Results as one page, which needs no other file and no script.

use std::fmt::Write;

use anyhow::Result;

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

/// Text that stays text, between tags and in attributes.
fn escaped(text: &str) -> String {
    let text = plain(text).replace('&', "&amp;").replace('"', "&quot;");
    text.replace('<', "&lt;").replace('>', "&gt;")
}

/// The page for `runs`. It ends with the placement for each machine among them.
pub fn page(runs: &[Results]) -> Result<String> {
    let mut page = format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" \
         content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>Twinpath benchmark</title>\n<style>\n{STYLE}</style>\n</head>\n\
         <body>\n<h1>Twinpath benchmark</h1>\n<nav>"
    );
    for (run, results) in runs.iter().enumerate() {
        for (at, outcome) in results.experiments.iter().enumerate() {
            writeln!(
                page,
                "<a href=\"#e{run}-{at}\">{}</a>",
                escaped(&outcome.name)
            )?;
        }
    }
    page += "<a href=\"#placement-0\"><b>placement</b></a></nav>\n";
    for (run, results) in runs.iter().enumerate() {
        method(&mut page, results)?;
        for (at, outcome) in results.experiments.iter().enumerate() {
            writeln!(page, "<section id=\"e{run}-{at}\">")?;
            experiment(&mut page, outcome)?;
            page += "</section>\n";
        }
    }
    for (at, (machine, advice)) in Advice::for_each_machine(runs).iter().enumerate() {
        writeln!(
            page,
            "<section id=\"placement-{at}\">\n<h2>The placement that suits this machine</h2>\n\
             <p class=\"quiet\">{}</p>",
            escaped(&machine.to_string())
        )?;
        placement(&mut page, advice)?;
        page += "</section>\n";
    }
    Ok(page + "</body>\n</html>\n")
}

fn method(page: &mut String, results: &Results) -> Result<()> {
    *page += "<section>\n<h2>Machine and method</h2>\n";
    if !results.complete {
        *page += "<p class=\"warning\">The run was cut short.</p>\n";
    }
    *page += "<div class=\"pair\"><dl>\n";
    for (name, value) in results.facts() {
        if !value.is_empty() {
            writeln!(page, "<dt>{name}</dt><dd>{}</dd>", escaped(&value))?;
        }
    }
    writeln!(page, "</dl>\n<div><p>{READING}</p>\n<dl>")?;
    for (name, meaning) in GLOSSARY {
        let mut metrics = results.experiments.iter().flat_map(|it| &it.metrics);
        if metrics.any(|metric| metric.name == name) {
            writeln!(page, "<dt>{name}</dt><dd>{meaning}</dd>")?;
        }
    }
    *page += "</dl></div></div>\n";
    list(page, results.notes.iter().map(|note| &note.text))?;
    *page += "</section>\n";
    Ok(())
}

fn list<'a>(page: &mut String, items: impl IntoIterator<Item = &'a String>) -> Result<()> {
    *page += "<ul>\n";
    for item in items {
        let lines: Vec<_> = item.lines().map(escaped).collect();
        writeln!(page, "<li>{}</li>", lines.join("<br>"))?;
    }
    *page += "</ul>\n";
    Ok(())
}

fn experiment(page: &mut String, outcome: &Outcome) -> Result<()> {
    let (name, title) = (escaped(&outcome.name), escaped(&outcome.summary_line()));
    writeln!(
        page,
        "<h2>{name}</h2>\n<p class=\"quiet\">{title}</p>\n<div class=\"pair\">"
    )?;
    // Beside a rate goes its cost, which still tells when the generator was the limit.
    let others = || outcome.metrics.iter().skip(1).filter(|it| is_shown(it));
    let second = others()
        .find(|it| it.name == "flat_out.cpu")
        .or(others().next());
    for metric in outcome.metrics.first().into_iter().chain(second) {
        if let Some(svg) = outcome.plot(metric)? {
            let label = format!(
                "A plot of {}; the table has its figures",
                escaped(&metric.name)
            );
            writeln!(
                page,
                "<figure role=\"img\" aria-label=\"{label}\">\n{svg}</figure>"
            )?;
        }
    }
    *page += "</div>\n";
    let (shown, details): (Vec<_>, _) = outcome.metrics.iter().partition(|it| is_shown(it));
    if !shown.is_empty() {
        table(page, outcome, &shown, true)?;
    }
    list(page, &outcome.footnotes())?;
    if !details.is_empty() {
        *page += "<details><summary>More figures</summary>\n";
        table(page, outcome, &details, false)?;
        *page += "</details>\n";
    }
    Ok(())
}

fn table(page: &mut String, outcome: &Outcome, metrics: &[&Metric], modes: bool) -> Result<()> {
    let title = |name: &str, unit: &str| {
        let (name, unit) = (escaped(name), escaped(unit));
        format!("<th class=\"n\">{name}<small>{unit}</small></th>")
    };
    *page += "<div class=\"wide\"><table>\n<tr>";
    page.extend(outcome.parameter.iter().map(|it| title(&it.name, &it.unit)));
    *page += "<th>contender</th>";
    for metric in metrics {
        *page += &(title(&metric.name, &metric.unit) + "<th></th>");
    }
    *page += if modes {
        "<th>mode</th></tr>\n"
    } else {
        "</tr>\n"
    };
    let mut last = None;
    for row in outcome.rows.iter().filter(|row| !row.values.is_empty()) {
        let is_first = last.replace(row.at) != Some(row.at);
        *page += if is_first {
            "<tr class=\"first\">"
        } else {
            "<tr>"
        };
        if outcome.parameter.is_some() {
            let at = if is_first {
                row.at_text()
            } else {
                String::new()
            };
            write!(page, "<td class=\"n\">{at}</td>")?;
        }
        write!(page, "<td>{}</td>", escaped(&row.contender))?;
        for metric in metrics {
            let cell = outcome.cell(row, metric);
            let class = match row.is_generator_limited(&metric.name) {
                true => "n limited",
                false => "n",
            };
            let ratio = cell.ratio.map(|ratio| format!("{ratio:.2}×"));
            write!(
                page,
                "<td class=\"{class}\">{}</td><td class=\"after\"><span>{}</span>{}</td>",
                escaped(&cell.figure),
                cell.spread.unwrap_or_default(),
                ratio.unwrap_or_default()
            )?;
        }
        if modes {
            write!(page, "<td class=\"quiet\">{}</td>", escaped(&row.mode))?;
        }
        *page += "</tr>\n";
    }
    *page += "</table></div>\n";
    Ok(())
}

fn placement(page: &mut String, advice: &Advice) -> Result<()> {
    *page +=
        "<table class=\"findings\">\n<tr><th>traffic</th><th>placement</th><th>why</th></tr>\n";
    for finding in &advice.findings {
        let (traffic, verdict) = (finding.traffic, finding.verdict());
        let reasons: Vec<_> = finding.reasons.iter().map(|it| escaped(it)).collect();
        writeln!(
            page,
            "<tr class=\"first\"><td>{traffic}</td><td><b>{verdict}</b></td><td>{}</td></tr>",
            reasons.join("<br>")
        )?;
    }
    *page += "</table>\n";
    for (purpose, lines) in advice.configurations() {
        writeln!(page, "<p>{}</p>\n<pre>{lines}</pre>", escaped(&purpose))?;
    }
    Ok(())
}
