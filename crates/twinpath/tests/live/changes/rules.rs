//! `twinpath rule`.

use std::{fs, thread};

use twinpath_firewall::status::FirewallStatus;

use super::*;

const BAN: &str = "drop udp from 192.0.2.2";

fn listed(twinpath: &Instance, field: &str) -> Result<Value> {
    Ok(column(&ask(twinpath, "rule list")?["rules"], field))
}

#[test]
fn added_rules_come_first_in_every_placement() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = Config::chain("kernel", &["firewall", "router"]);
    config.dataplane = "sockets = 'open'".into();
    config.rules = vec![
        "allow established".into(),
        "drop udp from 2001:db8::/32".into(),
    ];
    let twinpath = Instance::start(&net.host, &config)?;
    let open = net.udp(BACKENDS[0][0])?;
    let pardon = "allow udp from 2001:db8:1::2 to any port 8080";
    for placement in ["kernel", "user", "hybrid", "split"] {
        twinpath.place(placement)?;
        open.echo(16)?;
        order(&twinpath, &format!("rule add {BAN}"))?;
        is_dropped(&twinpath, &open)?;

        // Its reply gets by only if the added rule has begun a connection.
        let closed = net.udp(BACKENDS[1][0])?;
        is_dropped(&twinpath, &closed)?;
        order(&twinpath, &format!("rule add {pardon}"))?;
        closed.echo(16)?;
        assert_eq!(listed(&twinpath, "packets")?, json!([1, 1]), "{placement}");
        order(&twinpath, "rule remove --all")?;
        is_dropped(&twinpath, &net.udp(BACKENDS[1][0])?)?;
    }
    open.echo(16).map(drop)
}

#[test]
fn they_are_named_and_outlast_reloads_and_kills() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = Config::balancer("kernel");
    let mut twinpath = Instance::start(&net.host, &config)?;
    let flow = net.udp(SERVICES[0])?;
    order(&twinpath, &format!("rule add {BAN} --for 1h"))?;
    order(&twinpath, "rule add 198.18.0.0/24")?;
    order(&twinpath, "rule add 198.18.1.1")?;
    order(&twinpath, "rule remove drop from 198.18.0.0/24")?;
    is_dropped(&twinpath, &flow)?;

    let explain = "explain udp 192.0.2.2 203.0.113.10:9";
    let named = json!({"number": 0, "rule": BAN, "origin": "`rule add`"});
    assert_eq!(ask(&twinpath, explain)?["steps"][0]["rule"], named);
    let other = ask(&twinpath, "explain udp 192.0.2.3 203.0.113.10:9")?;
    assert_eq!(other["steps"][0]["rule"]["number"], 1);
    config.rules.push("drop tcp to any port 25".into());
    twinpath.reload(&config)?;
    is_dropped(&twinpath, &flow)?;
    let status = &twinpath
        .status()?
        .details
        .functions
        .each::<FirewallStatus>()?["firewall"];
    assert_eq!((status.rules, status.added_rules), (2, 2));
    let hit = &status.hits[0];
    assert_eq!((hit.of.number, &hit.of.rule[..], hit.packets), (0, BAN, 2));
    thread::scope(|scope| {
        let top = scope.spawn(|| ask(&twinpath, "top"));
        while !top.is_finished() {
            is_dropped(&twinpath, &flow)?;
        }
        assert_eq!(top.join().unwrap()?["rules"][0]["rule"], BAN);
        anyhow::Ok(())
    })?;

    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart(&net.host)?;
    is_dropped(&twinpath, &flow)?;
    let rules = json!([BAN, "drop from 198.18.1.1"]);
    assert_eq!(listed(&twinpath, "rule")?, rules);
    let left = listed(&twinpath, "expires_seconds")?;
    assert!(
        left[0]
            .as_u64()
            .is_some_and(|it| (3000..3600).contains(&it))
            && left[1].is_null()
    );

    // They wait for a firewall that has left the chains.
    let bare = Config::chain("kernel", &["balancer"]).backends(&[0]);
    assert!(twinpath.reload(&bare)?.contains("added rules (2) wait"));
    twinpath.reload(&config)?;
    is_dropped(&twinpath, &flow)?;

    assert_eq!(order(&twinpath, &format!("rule add {BAN} --for 1"))?, "");
    eventually("the ban ends", || flow.answers())?;
    let warning = order(&twinpath, "rule add 198.18.1.1 --for 1h")?;
    assert!(warning.contains("`drop from 198.18.1.1` is no longer for good"));
    order(&twinpath, "rule remove 198.18.1.1")?;
    assert_eq!(listed(&twinpath, "rule")?, json!([]));
    let journal = twinpath.file.beside("state").join(&twinpath.file.name);
    eventually("nothing is stored", || Ok(!journal.join("rules").exists()))
}

#[test]
fn lists_are_taken_and_mistakes_are_named() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = Config::chain("kernel", &["firewall", "wan"]);
    config.tables = "[function.wan]\ntype = 'firewall'".into();
    let mut twinpath = Instance::start(&net.host, &config)?;
    for (words, said) in [
        ("rule add 192.0.2.7", "several firewalls: `firewall`, `wan`"),
        ("rule list --function lan", "no firewall `lan`"),
        ("rule add deny 192.0.2.7", "did you mean `drop`?"),
        (
            "rule add allow established",
            "put it into the configuration",
        ),
        ("rule add ::ffff:192.0.2.7", "write `192.0.2.7`"),
    ] {
        assert_fails(&twinpath.command(words).output()?, &[said]);
    }
    let never = twinpath.command("rule add 192.0.2.7 --for 0").output()?;
    assert_eq!(never.status.code(), Some(2));

    let hosts = (0..12_000).map(|n| format!("198.18.{}.{} ; a comment\r\n", n / 250, n % 250));
    let list = format!("\u{feff}# a list\r\n{}", String::from_iter(hosts));
    let add = "rule add - --function wan";
    let wrong = feed(&twinpath, add, &format!("{list}198.18.0.256\ninclude x\n"))?;
    assert_fails(&wrong, &["stdin:12002:", "stdin:12003:"]);
    assert_eq!(ask(&twinpath, "rule list")?["total"], 0);
    assert!(feed(&twinpath, add, &list)?.status.success());
    let warning = order(&twinpath, "rule add allow from 198.18.0.1 --function wan")?;
    assert!(warning.contains("`drop from 198.18.0.1` was added earlier"));
    order(&twinpath, "rule add 192.0.2.7 --function firewall")?;
    let warning = order(&twinpath, "rule remove 192.0.2.7 --function wan")?;
    assert!(warning.contains("not among the added rules"));

    let before = listed(&twinpath, "rule")?;
    let ends = [0, 1, 12_000, 12_002].map(|at| before[at].as_str());
    let due = ["192.0.2.7", "198.18.0.0", "198.18.47.249"].map(|it| format!("drop from {it}"));
    assert_eq!(ends, [Some(&*due[0]), Some(&due[1]), Some(&due[2]), None]);
    twinpath.stop(Signal::SIGTERM)?;
    twinpath.restart(&net.host)?;
    assert!(listed(&twinpath, "rule")? == before);
    let gone = feed(&twinpath, "rule remove - --function wan --json", &list)?;
    let gone: Value = serde_json::from_slice(&gone.stdout)?;
    assert_eq!([&gone["changed"], &gone["total"]], [12_000, 1]);
    Ok(())
}

#[test]
fn a_change_that_cannot_be_stored_holds_and_is_stored_later() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let file = ConfigFile::new(&Config::balancer("kernel"))?;
    let obstacle = file.beside("state");
    fs::write(&obstacle, "no folder")?;
    let mut twinpath = Instance::start_with(net.host.command(PROGRAM), file)?;
    for change in ["rule add 192.0.2.2", "backend remove 198.51.100.2"] {
        assert!(order(&twinpath, change)?.contains("cannot be stored"));
    }
    is_dropped(&twinpath, &net.udp(SERVICES[0])?)?;
    fs::remove_file(obstacle)?;
    eventually("all is stored", || {
        Ok(twinpath.status()?.unsaved.is_empty())
    })?;
    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart(&net.host)?;
    assert_eq!(listed(&twinpath, "rule")?, json!(["drop from 192.0.2.2"]));
    assert_eq!(
        ask(&twinpath, "backend list")?["backends"][0]["origin"],
        "removed"
    );
    Ok(())
}

#[test]
fn a_damaged_byte_loses_one_ban_and_is_reported() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut twinpath = Instance::start(&net.host, &Config::chain("kernel", &["firewall"]))?;
    for host in 1..=3 {
        order(&twinpath, &format!("rule add 198.18.0.{host}"))?;
    }
    twinpath.stop(Signal::SIGKILL)?;
    let folder = twinpath.file.beside("state").join(&twinpath.file.name);
    let mut damaged = fs::read(folder.join("rules"))?;
    let middle = damaged.len() / 2;
    damaged[middle] ^= 1;
    fs::write(folder.join("rules"), &damaged)?;

    twinpath.restart(&net.host)?;
    assert_eq!(order(&twinpath, "rule add 198.18.0.4")?, "");
    let log = twinpath.log();
    assert!(log.contains("rules is damaged") && log.contains("rules.damaged-1"));
    assert_eq!(fs::read(folder.join("rules.damaged-1"))?, damaged);
    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart(&net.host)?;
    let left = [1, 3, 4].map(|host| format!("drop from 198.18.0.{host}"));
    assert_eq!(listed(&twinpath, "rule")?, json!(left));
    assert!(!twinpath.log().contains("damaged"));
    Ok(())
}

#[test]
fn no_ban_is_lost_in_silence() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut twinpath = Instance::start(&net.host, &Config::chain("kernel", &["firewall"]))?;
    let folder = twinpath.file.beside("state").join(&twinpath.file.name);
    let header = b"twinpath\x01\0\0\0\0\0\0\0";
    for (content, warning) in [
        ([&header[..], &[0xa5; 99]].concat(), "rules.damaged-1"),
        ([&header[..], &[0, 1, 0, 0], &[7; 95]].concat(), "99 bytes"),
        (Vec::new(), "rules is empty"),
    ] {
        order(&twinpath, "rule add 198.18.0.1")?;
        twinpath.stop(Signal::SIGKILL)?;
        fs::write(folder.join("rules"), content)?;
        twinpath.restart(&net.host)?;
        assert!(twinpath.log().contains(warning), "{warning}");
    }
    Ok(())
}

#[test]
fn a_ban_holds_and_ends_in_a_time_namespace() -> Result<()> {
    require_root!();
    twinpath_lab::require_program!("unshare");
    for offset in ["-5", "100000"] {
        let net = Network::new()?;
        let mut program = net.host.command("unshare");
        program.args(["--time", "--monotonic", offset, PROGRAM]);
        let file = ConfigFile::new(&Config::chain("kernel", &["firewall"]))?;
        let mut twinpath = Instance::start_with(program, file)?;
        net.warm()?;
        let flow = net.udp(BACKENDS[0][0])?;
        let seconds = twinpath_lab::scaled(std::time::Duration::from_secs(2)).as_secs();
        order(&twinpath, &format!("rule add {BAN} --for {seconds}"))?;
        is_dropped(&twinpath, &flow)?;
        // The process would take the rule out by its own clock.
        twinpath.process.signal(Signal::SIGSTOP)?;
        let ended = eventually("the ban ends", || flow.answers());
        twinpath.process.signal(Signal::SIGCONT)?;
        ended?;
        twinpath.stop(Signal::SIGTERM)?;
    }
    Ok(())
}
