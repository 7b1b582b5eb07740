//! `twinpath sessions`.

use std::collections::BTreeSet;

use twinpath_nat::status::NatStatus;

use super::*;

#[test]
fn sessions_are_listed_filtered_paged_and_flushed() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = Config::balancer("kernel").backends(&[0]);
    config.rules = vec!["allow established".into()];
    config.interfaces[0].1 = "chain = ['firewall', 'balancer', 'nat']".into();
    config.interfaces[1].1 = "chain = ['nat', 'balancer', 'firewall']".into();
    config.tables +=
        "[nat]\ninside = '192.0.2.0/24'\naddresses = '198.51.100.1'\nexcept = '198.51.100.2'";
    let twinpath = Instance::start(&net.host, &config)?;
    let sessions =
        |flags: &str| anyhow::Ok(ask(&twinpath, &format!("sessions {flags}"))?["sessions"].take());

    let mut tcp = net.tcp(SERVICES[1])?;
    tcp.backend()?;
    let balanced = sessions("--function balancer --protocol tcp")?;
    assert_eq!(column(&balanced, "destination"), json!([SERVICES[1]]));
    assert_eq!(balanced[0]["translated_destination"], BACKENDS[1][0]);
    assert!(balanced[0]["translated_source"].is_null());
    let both = sessions("--address 2001:db8:1::/64 --port 80 --state established")?;
    assert_eq!(column(&both, "function"), json!(["balancer", "firewall"]));
    drop(tcp);
    eventually("it is closed", || {
        Ok(column(&sessions("--port 80 --protocol tcp")?, "state") == json!(["closed", "closed"]))
    })?;

    let udp = net.udp(BACKENDS[0][1])?;
    udp.echo(16)?;
    let hidden = &sessions("--function nat --address 198.51.100.1")?[0];
    assert_eq!(hidden["source"], udp.0.local_addr()?.to_string());
    assert_eq!(hidden["state"], "established");
    let outside = hidden["translated_source"].as_str().unwrap_or_default();
    assert!(outside.starts_with("198.51.100.1:"), "{hidden}");

    // More than a page, over two tables.
    let socket = net
        .client
        .run(|| std::net::UdpSocket::bind("192.0.2.2:999"))?;
    let mut sent = 0;
    eventually("all are tracked", || {
        for port in 10_000 + sent..10_000 + sent + 100 {
            socket.send_to(b"hello", ("198.51.100.3", port))?;
        }
        let nat = &twinpath.status()?.details.functions.each::<NatStatus>()?["nat"];
        sent = (nat.sessions as u16 - 1) / 100 * 100;
        Ok(sent == 2500)
    })?;
    let all = sessions("--port 999 --state opening --limit 0")?;
    let all = all.as_array().expect("a list");
    let each = all
        .iter()
        .map(|it| format!("{}{}", it["function"], it["destination"]));
    assert_eq!((all.len(), BTreeSet::from_iter(each).len()), (5000, 5000));
    assert_eq!(
        ask(&twinpath, "sessions --port 999 --limit 4999")?["more"],
        true
    );
    let text = succeed(&mut twinpath.command("sessions --limit 2"))?;
    assert!(text.ends_with("sessions listed: 2; `--limit 0` lists all\n"));
    let unknown = twinpath.command("sessions --function lan").output()?;
    assert_fails(&unknown, &["no function `lan` that tracks connections"]);

    // A flag counts on either side of the word.
    let flush =
        |flags: &str| anyhow::Ok(ask(&twinpath, &format!("sessions {flags}"))?["flushed"].take());
    let mappings =
        || anyhow::Ok(twinpath.status()?.details.functions.each::<NatStatus>()?["nat"].mappings);
    assert_fails(
        &twinpath.command("sessions --limit 1 flush").output()?,
        &["no `--limit`"],
    );
    assert_eq!(
        (flush("--function nat flush --port 10000")?, mappings()?),
        (json!(1), 2)
    );
    assert_eq!((flush("flush --port 999")?, mappings()?), (json!(4999), 1));
    assert_eq!(sessions("--port 999")?, json!([]));
    assert_eq!(
        column(&sessions("--function nat")?, "destination"),
        json!([BACKENDS[0][1]])
    );
    let text = succeed(&mut twinpath.command("sessions flush"))?;
    assert!(text.starts_with("sessions flushed: "), "{text}");
    assert_eq!((sessions("--protocol udp")?, mappings()?), (json!([]), 0));

    // One firewall's time-outs are those of all.
    config.interfaces[1].1 = "chain = ['nat', 'balancer', 'wan']".into();
    config.tables +=
        "\n[function.wan]\ntype = 'firewall'\ntcp_idle_seconds = 500\nudp_idle_seconds = 50";
    twinpath.reload(&config)?;
    let mut tcp = net.tcp(BACKENDS[0][1])?;
    tcp.backend()?;
    udp.echo(16).and(udp.echo(16))?;
    for (protocol, seconds) in [("tcp", 480..=500), ("udp", 30..=50)] {
        let listed = sessions(&format!(
            "--function firewall --port 8081 --protocol {protocol}"
        ))?;
        let left = listed[0]["expires_seconds"].as_u64().unwrap_or(0);
        assert!(seconds.contains(&left), "{listed}");
    }
    Ok(())
}

fn changes_act_on_the_next_packet_despite_action_lines(placement: &'static str) -> Result<()> {
    let (net, bpffs) = (Network::new()?, Bpffs::new()?);
    let mut config = bpffs.pinning(Config::balancer(placement).backends(&[0]), "keep");
    config.dataplane += "\nmax_sessions = 65_536";
    let mut twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    let (mut tcp, udp) = (net.tcp(SERVICES[0])?, net.udp(SERVICES[0])?);
    let goes_to = |backend| (0..4).try_for_each(|_| udp.echo(16).map(|it| assert_eq!(it, backend)));
    goes_to(0)?;
    order(&twinpath, "sessions flush --protocol udp")?;
    let opened = twinpath.count("balancer.sessions_opened")?;
    goes_to(0)?;
    assert_eq!(twinpath.count("balancer.sessions_opened")?, opened + 1);

    twinpath.stop(Signal::SIGKILL)?;
    goes_to(0)?;
    twinpath.restart(&net.host)?;
    goes_to(0)?;
    order(
        &twinpath,
        &format!("backend add {} --service {}", BACKENDS[0][1], SERVICES[0]),
    )?;
    goes_to(0)?;
    order(&twinpath, &format!("backend remove {}", BACKENDS[0][0]))?;
    goes_to(1)?;
    assert_eq!(tcp.backend()?, 0);
    Ok(())
}

in_both_placements!(changes_act_on_the_next_packet_despite_action_lines);
