//! What the metrics, health and readiness say of what happens.

use std::net::TcpListener;

use nix::sys::stat::Mode;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use twinpath_lab::{Process, Signal, require_root};

use super::*;

in_both_placements!(metrics_follow_the_traffic);

fn metrics_follow_the_traffic(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let config = Config::balancer(placement).backends(&[0]);
    let twinpath = Instance::start(&net.host, &with_metrics(config))?;
    let is = |series: &str, value| wait_for_series(&net.host, series, value);
    let by_rule = r#"dropped_packets_total{interface="in0",function="firewall",reason="rule"}"#;
    is(by_rule, 0.0)?;
    net.send_blocked(7)?;
    net.use_services()?;
    is(by_rule, 7.0)?;
    is(&by_rule.replace("in0", "out0"), 0.0)?;
    is(
        r#"table_entries{function="balancer",table="sessions"}"#,
        4.0,
    )?;
    is(
        r#"table_max_entries{function="balancer",table="sessions"}"#,
        1e4,
    )?;
    let backend = r#"{function="balancer",service="203.0.113.10:80",protocol="udp",backend="198.51.100.2:8080"}"#;
    is(&format!("backend_sessions{backend}"), 1.0)?;

    let all = scrape(&net.host)?;
    let forwarded = format!(r#"{{interface="in0",engine="{placement}",verdict="forwarded"}}"#);
    assert!(all[&format!("packets_total{forwarded}")] > 0.0);
    let redirected = all[r#"queue_redirected_packets_total{interface="in0",queue="0"}"#];
    assert_eq!(redirected > 0.0, placement == "user");

    let moves = r#"placement_moves_total{interface="in0"}"#;
    let active = |it| format!(r#"placement_active{{interface="in0",placement="{it}"}}"#);
    is(&active(placement), 1.0)?;
    twinpath.place("split")?;
    is(&active("split"), 1.0)?;
    is(&active(placement), 0.0)?;
    is(moves, all[moves] + 1.0)?;
    succeed(&mut twinpath.command("backend drain 198.51.100.2"))?;
    is(&format!("backend_draining{backend}"), 1.0)
}

#[test]
fn the_watchdog_is_counted_by_queue() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut twinpath = Instance::start(&net.host, &with_metrics(Config::balancer("user")))?;
    net.warm()?;
    twinpath.process.signal(Signal::SIGSTOP)?;
    let pid = Pid::from_raw(twinpath.process.id().try_into()?);
    waitpid(pid, Some(WaitPidFlag::WUNTRACED))?;
    let sent = net.send_blocked(3000);
    twinpath.process.signal(Signal::SIGCONT)?;
    sent?;
    let series = |name| format!(r#"watchdog_{name}{{interface="in0",queue="0"}}"#);
    wait_for_series(&net.host, &series("active"), 0.0)?;
    let all = scrape(&net.host)?;
    let [times, packets] = ["takeovers_total", "packets_total"].map(|name| all[&series(name)]);
    assert!(times >= 1.0 && packets > times, "{times}, {packets}");
    Ok(())
}

#[test]
fn readiness_follows_the_interfaces() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let _twinpath = Instance::start(&net.host, &with_metrics(Config::chain("kernel", &[])))?;
    let ready = |status, text: &str| {
        eventually(text, || {
            Ok(get(&net.host, "/readyz")? == (status, format!("{text}\n")))
        })
    };
    ready(200, "ok")?;
    net.client_link.set_down()?;
    ready(503, "in0 has no carrier")?;
    wait_for_series(&net.host, r#"interface_up{interface="in0"}"#, 0.0)?;
    wait_for_series(&net.host, "ready", 0.0)?;
    net.client_link.set_up()?;
    ready(200, "ok")?;
    net.out0.clone().delete()?;
    ready(503, "out0 has gone")?;
    assert_eq!(get(&net.host, "/healthz")?.0, 200);
    Ok(())
}

#[test]
fn a_stuck_control_thread_is_unhealthy() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = with_metrics(Config::balancer("user"));
    config.tables += "max_stall_seconds = 1\n";
    let twinpath = Instance::start(&net.host, &config)?;
    // A reload then waits for its file, as on a file server that has gone.
    let path = twinpath.file.beside("twinpath.toml");
    let text = fs::read(&path)?;
    fs::remove_file(&path)?;
    nix::unistd::mkfifo(&path, Mode::S_IRWXU)?;
    let mut reload = Process::spawn(&mut twinpath.command("reload"))?;
    let stuck = (|| {
        eventually("the figures are missing", || {
            Ok(!scrape(&net.host)?.contains_key(r#"interface_up{interface="in0"}"#))
        })?;
        net.use_services()?;
        let probes = [get(&net.host, "/healthz")?, get(&net.host, "/readyz")?];
        anyhow::Ok((probes, scrape(&net.host)?))
    })();
    fs::write(&path, text)?;
    let (probes, all) = stuck?;
    for (status, why) in probes {
        assert_eq!(status, 503);
        assert!(why.contains("the control thread has been held up"), "{why}");
    }
    assert_eq!(all["healthy"], 0.0);
    assert!(all["control_stall_seconds"] > 1.0);
    assert!(reload.wait_timeout(PATIENCE)?.success());
    eventually("it is healthy", || Ok(get(&net.host, "/healthz")?.0 == 200))
}

#[test]
fn the_port_is_off_unless_set_and_must_be_free() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let plain = Config::chain("kernel", &[]);
    let twinpath = Instance::start(&net.host, &plain)?;
    assert_eq!(run(&net.host, "ss -Hlnt")?, "");
    let config = with_metrics(plain);
    assert_fails(
        &twinpath.try_reload(&config)?,
        &["needs a restart: metrics"],
    );
    drop(twinpath);

    let _taken = net.host.run(|| TcpListener::bind(LISTEN))?;
    let refusal = ConfigFile::new(&config)?.refused_by(net.host.command(PROGRAM))?;
    assert_fails(
        &refusal,
        &["cannot listen for metrics at 127.0.0.1:9464", "in use"],
    );
    Ok(())
}

#[test]
fn added_rules_and_failed_reloads_are_counted() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = with_metrics(Config::chain("kernel", &["firewall"]));
    let twinpath = Instance::start(&net.host, &config)?;
    let added = r#"firewall_added_rules{function="firewall"}"#;
    let series = [added, "reload_failures_total"];
    (series.iter()).try_for_each(|it| wait_for_series(&net.host, it, 0.0))?;
    succeed(&mut twinpath.command("rule add 192.0.2.7"))?;
    twinpath.reload(&config)?;
    config.rules.push("deny all".into());
    assert_fails(&twinpath.try_reload(&config)?, &["deny"]);
    (series.iter()).try_for_each(|it| wait_for_series(&net.host, it, 1.0))
}
