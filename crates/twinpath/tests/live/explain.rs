//! `twinpath explain`, put to a running instance.

use serde_json::{Value, json};
use twinpath_lab::require_root;

use crate::fixture::*;

in_both_placements!(it_tells_what_then_happens_and_leaves_no_trace);

fn explain(twinpath: &Instance, words: &str) -> Result<Value> {
    let said = succeed(&mut twinpath.command(&format!("explain {words} --json")))?;
    Ok(serde_json::from_str(&said)?)
}

/// What the packets that are asked about would change.
fn traces(twinpath: &Instance) -> Result<Value> {
    let status = twinpath.status()?;
    let forwarded = [status.engines.kernel, status.engines.user].map(|it| it.verdicts.forwarded);
    let mut it = status.details;
    // A late worker is counted under its interface, whenever the link chatters.
    it.events.retain(|name, _| !name.contains("0."));
    Ok(json!([
        forwarded,
        it.drops,
        it.events,
        it.functions
            .each::<twinpath_firewall::status::FirewallStatus>()?,
        it.functions
            .each::<twinpath_balancer::status::BalancerStatus>()?
    ]))
}

fn it_tells_what_then_happens_and_leaves_no_trace(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    (config.rules).push("drop udp from 192.0.2.2 port 7 to 192.0.2.1 port 7".into());
    let twinpath = Instance::start(&net.host, &config)?;
    let cold = explain(&twinpath, &format!("udp 192.0.2.2 {}", SERVICES[0]))?;
    assert_eq!(cold["outcome"], "linux");
    assert_eq!(cold["steps"][2]["events"], json!(["slow_no_neighbour"]));
    net.warm()?;
    net.send_blocked(3)?;
    twinpath.wait_for_count("firewall.rule", 3)?;
    twinpath.catch_up()?;

    let mac = net.server_link.mac().map(|byte| format!("{byte:02x}"));
    for (service, backends) in SERVICES.into_iter().zip(BACKENDS) {
        let udp = net.udp(service)?;
        let client = udp.0.local_addr()?;
        let before = traces(&twinpath)?;
        let question = format!("udp {client} {service}");
        let new = explain(&twinpath, &question)?;
        assert_eq!(explain(&twinpath, &question)?, new);
        assert_eq!(traces(&twinpath)?, before);
        // The hits of other packets are not taken for its own.
        assert_eq!(new["steps"][0]["rule"], Value::Null);
        assert_eq!(new["steps"][1]["events"], json!(["sessions_opened"]));
        assert_eq!(new["out_interface"], "out0");
        assert_eq!(new["next_hop"], mac.join(":"));

        let backend = backends[usize::from(udp.echo(16)?)];
        assert_eq!(new["steps"][1]["becomes"]["destination"], backend);
        let known = explain(&twinpath, &question)?;
        assert_eq!(known["steps"][1]["events"], json!([]));
        let reply = explain(
            &twinpath,
            &format!("udp {backend} {client} --interface out0"),
        )?;
        assert_eq!(reply["steps"][1]["becomes"]["source"], service);
        assert_eq!(reply["out_interface"], "in0");
    }

    let before = traces(&twinpath)?;
    for (number, ends) in [(1, "192.0.2.2 192.0.2.1:9"), (2, "192.0.2.2:7 192.0.2.1:7")] {
        let blocked = explain(&twinpath, &format!("udp {ends}"))?;
        assert_eq!(blocked["outcome"], "dropped");
        assert_eq!(blocked["steps"][0]["rule"]["number"], number);
    }
    assert_eq!(
        explain(&twinpath, "icmp 192.0.2.2 192.0.2.1")?["outcome"],
        "linux"
    );
    assert_eq!(traces(&twinpath)?, before);
    Ok(())
}

#[test]
fn it_sees_the_connections_that_another_firewall_tracks() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = Config::chain("kernel", &["firewall", "router"]);
    config.rules = vec!["allow any".into()];
    config.interfaces[1].1 = "chain = ['wan', 'router']".into();
    config.tables =
        "[function.wan]\ntype = 'firewall'\ndefault = 'drop'\nrules = ['allow established']".into();
    let twinpath = Instance::start(&net.host, &config)?;
    let server = BACKENDS[0][0];
    let udp = net.udp(server)?;
    let client = udp.0.local_addr()?;
    let answer = format!("udp {server} {client} --interface out0");

    explain(&twinpath, &format!("udp {client} {server}"))?;
    assert_eq!(
        explain(&twinpath, &answer)?["steps"][0]["reason"],
        "default"
    );
    udp.echo(16)?;
    let step = &explain(&twinpath, &answer)?["steps"][0];
    assert_eq!(step["rule"]["rule"], "allow established");

    let mut elsewhere = twinpath.command("explain udp ::1 [::2]:1 --interface eth9");
    assert_fails(
        &elsewhere.output()?,
        &["no interface `eth9`", "`in0`, `out0`"],
    );
    Ok(())
}
