//! The metrics before `promtool`, and the dashboard's queries before a real Prometheus.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::UdpSocket;

use serde_json::Value;
use twinpath_lab::{Process, require_program, require_root};

use super::*;

const SERVER: &str = "127.0.0.1:9090";

/// The series that `query` finds. None while the server starts.
fn query(host: &Namespace, query: &str) -> Result<Vec<Value>> {
    let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
    let reply = get_from(host, SERVER, &format!("/api/v1/query?query={encoded}"));
    let Some((status, body)) = reply.ok().filter(|(status, _)| *status != 503) else {
        return Ok(Vec::new());
    };
    ensure!(status == 200, "{query}: {body}");
    let mut reply: Value = serde_json::from_str(&body)?;
    Ok(serde_json::from_value(reply["data"]["result"].take())?)
}

/// Each query of the dashboard, as Grafana would send it, with the labels that its legend shows.
fn dashboard_queries() -> Result<Vec<(String, Vec<String>)>> {
    let dashboard: Value = serde_json::from_str(&read("examples/grafana-dashboard.json")?)?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut queries = Vec::new();
    for target in list(&dashboard["panels"])
        .iter()
        .flat_map(|it| list(&it["targets"]))
    {
        let text = target["expr"].as_str().context("no query")?;
        let text = text
            .replace("$instance", ".+")
            .replace("$__rate_interval", "1m");
        let legend = target["legendFormat"].as_str().context("no legend")?;
        let labels = legend.split("{{").filter_map(|part| part.split_once("}}"));
        queries.push((text, labels.map(|(label, _)| label.into()).collect()));
    }
    for variable in list(&dashboard["templating"]["list"]) {
        let call = variable["query"].as_str().context("no query")?;
        if let Some(arguments) = call.strip_prefix("label_values(") {
            let (metric, label) = arguments.split_once(", ").context("no label")?;
            queries.push((metric.into(), vec![label.trim_end_matches(')').into()]));
        }
    }
    Ok(queries)
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'));
    words.filter(|word| word.starts_with("twinpath_")).collect()
}

/// The page's help and types, and the names of each metric and its labels.
fn outline(page: &str) -> BTreeSet<String> {
    let line = |line: &str| {
        if line.starts_with('#') {
            return line.into();
        }
        let series = line.rsplit_once(' ').map_or(line, |(series, _)| series);
        let series = series.replace(r"\\", "").replace(r#"\""#, "");
        let outside_quotes = series.split('"').step_by(2);
        outside_quotes.collect::<String>().replace('=', "")
    };
    page.lines().map(line).collect()
}

#[test]
fn prometheus_takes_the_metrics_and_answers_the_dashboard() -> Result<()> {
    require_root!();
    require_program!("clang");
    let (promtool, prometheus) = (require_program!("promtool"), require_program!("prometheus"));
    let net = Network::new()?;
    let twinpath = start_everything(&net)?;
    let beside = |name| twinpath.file.beside(name);
    let settings = format!(
        "scrape_configs:\n- job_name: twinpath\n  scrape_interval: 1s\n  \
         static_configs:\n  - targets: ['{LISTEN}']\n"
    );
    fs::write(beside("prometheus.yml"), settings)?;
    let mut server = net.host.command(prometheus);
    server.arg("--config.file").arg(beside("prometheus.yml"));
    server.arg("--storage.tsdb.path").arg(beside("data"));
    let _server =
        Process::spawn(server.args(["--web.listen-address", SERVER, "--log.level=error"]))?;

    net.send_blocked(3)?;
    let smf = net.host.run(|| UdpSocket::bind("127.0.0.1:0"))?;
    smf.send_to(b"no PFCP", "127.0.0.1:8805")?;
    wait_for_series(
        &net.host,
        r#"upf_events_total{event="pfcp.malformed"}"#,
        1.0,
    )?;
    let service = r#"function="balancer",service="203.0.113.10:80",protocol="tcp""#;
    for (series, value) in [
        (
            format!(r#"backend_up{{{service},backend="198.51.100.2:8080"}}"#),
            1.0,
        ),
        (
            format!(r#"backend_up{{{service},backend="198.51.100.3:1"}}"#),
            0.0,
        ),
        (
            format!(r#"service_backends{{{service},state="down"}}"#),
            1.0,
        ),
        (
            r#"table_entries{function="upf",table="sessions"}"#.into(),
            1.0,
        ),
        (
            r#"table_max_entries{function="limiter",table="sources"}"#.into(),
            1e5,
        ),
        (
            r#"table_max_entries{function="firewall",table="connections"}"#.into(),
            1e4,
        ),
        (
            r#"table_max_entries{function="nat",table="mappings"}"#.into(),
            1e4,
        ),
    ] {
        wait_for_series(&net.host, &series, value)?;
    }

    let (_, page) = get(&net.host, "/metrics")?;
    fs::write(beside("page"), &page)?;
    let mut check = Command::new(promtool);
    succeed(
        check
            .args(["check", "metrics"])
            .stdin(File::open(beside("page"))?),
    )?;
    let golden = BTreeSet::from_iter(include_str!("metrics.golden").lines().map(String::from));
    let outline = outline(&page);
    let changes = Vec::from_iter(golden.symmetric_difference(&outline));
    assert!(changes.is_empty(), "unlike metrics.golden: {changes:#?}");
    assert!(page.contains("\ntwinpath_healthy 1\n"), "{page}");
    let real = metric_names(&page);
    let manual = read("docs/monitoring.md")?;
    let mut documented = metric_names(&manual);
    // It takes a bond, whose tests scrape it.
    assert!(documented.remove("twinpath_port_active"));
    // It takes a filter of the host's, whose tests scrape it.
    assert!(documented.remove("twinpath_host_filter_info"));
    assert_eq!(documented, real);

    let queries = dashboard_queries()?;
    assert!(queries.len() > 10);
    for (text, labels) in queries {
        assert!(metric_names(&text).is_subset(&real), "{text}");
        eventually(&format!("{text} finds series with {labels:?}"), || {
            let has_labels =
                |it: &Value| labels.iter().all(|label| it["metric"][label].is_string());
            Ok(query(&net.host, &text)?.iter().any(has_labels))
        })?;
    }
    let interfaces = query(&net.host, "twinpath_interface_up")?;
    assert!(interfaces.iter().any(|it| it["metric"]["interface"] == ODD));
    Ok(())
}
