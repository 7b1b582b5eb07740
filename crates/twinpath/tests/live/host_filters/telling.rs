//! What the log, `status`, `explain`, `doctor` and the metrics say of the host's filters.

use twinpath_host::filters::Kind;
use twinpath_lab::{Signal, require_program, require_root};

use super::{fast_and_via_linux, ignoring, nft, wait_for_filters};
use crate::fixture::*;

const CHAIN: &str = "table inet host {
    chain guard { type filter hook forward priority 0; udp dport 7001 drop; }
}";
const PROBE: &str = "explain udp 192.0.2.2 198.51.100.2:8080";

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[test]
fn each_place_names_the_filter_and_the_way_back() -> Result<()> {
    require_root!();
    for program in ["nft", "tc", "ip", "curl"] {
        require_program!(program);
    }
    let net = Network::new()?;
    net.warm()?;
    let config = Config {
        tables: service(SERVICES[0], &BACKENDS[0]) + "[metrics]\nlisten = '127.0.0.1:9464'",
        ..Config::chain("kernel", &["balancer", "router"])
    };
    let twinpath = Instance::start(&net.host, &config)?;
    let ask = |words| succeed(&mut twinpath.command(words));
    let wait_for_series = |series: &str| {
        eventually(series, || {
            Ok(run(&net.host, "curl -s --noproxy * 127.0.0.1:9464/metrics")?.contains(series))
        })
    };
    let add_chain = "nft add table inet host ; \
        add chain inet host guard { type filter hook forward priority 0 ; policy drop ; }";
    for (kind, add, remove, name, help) in [
        (
            Kind::Netfilter,
            add_chain,
            "nft flush ruleset",
            "nftables chain inet host guard (policy drop)",
            "host_filters = \"ignore\"",
        ),
        (
            Kind::Qdisc,
            "tc qdisc add dev out0 root tbf rate 10mbit burst 9000 latency 50ms",
            "tc qdisc del dev out0 root",
            "the tbf qdisc of out0",
            "host_filters = \"ignore\"",
        ),
        (
            Kind::Ipsec,
            "ip xfrm policy add src 192.0.2.0/24 dst 198.51.100.2/32 dir out action block",
            "ip xfrm policy flush",
            "src 192.0.2.0/24 dst 198.51.100.2/32 dir out",
            "narrow the policies",
        ),
        (
            Kind::PolicyRouting,
            "ip rule add priority 7 from 192.0.2.2 table 9",
            "ip rule del priority 7",
            "IPv4 has the policy rule `7: from 192.0.2.2/32 lookup 9`",
            "policy_rules = \"ignore\"",
        ),
    ] {
        wait_for_series("twinpath_linux_forwards{interface=\"out0\"} 0")?;
        assert!(!ask(PROBE)?.contains("warning"));
        run(&net.host, add)?;
        wait_for_filters(&twinpath, &[kind])?;
        let doctor = succeed(net.host.command(PROGRAM).args(["doctor", "out0"]))?;
        for text in [ask("status")?, ask(PROBE)?, doctor, twinpath.log()] {
            assert_says(&text, &[name, help]);
        }
        let status: serde_json::Value = serde_json::from_str(&ask("status --json")?)?;
        let filter = &status["host_filters"][0];
        assert_eq!([&filter["kind"], &filter["name"]], [kind.word(), name]);
        assert_eq!(filter["bypassed"], false);
        wait_for_series("twinpath_linux_forwards{interface=\"out0\"} 1")?;
        let labels = format!(
            "kind=\"{}\",name=\"{name}\",bypassed=\"false\"",
            kind.word()
        );
        wait_for_series(&format!(
            "twinpath_host_filter_info{{interface=\"out0\",{labels}}} 1"
        ))?;
        run(&net.host, remove)?;
        wait_for_filters(&twinpath, &[])?;
        assert_eq!(twinpath.log().matches(name).count(), 1, "{name}");
    }
    twinpath.wait_for_log("no longer meet the host's netfilter rules")?;

    nft(&net.host, CHAIN)?;
    wait_for_filters(&twinpath, &[Kind::Netfilter])?;
    net.warm()?;
    net.udp(SERVICES[0])?.echo(16)?;
    wait_for_series("\"in0\",engine=\"kernel\",verdict=\"via_linux\"} 1")?;
    assert_eq!(fast_and_via_linux(&twinpath)?, [0, 2]);
    twinpath.reload(&ignoring(&config))?;
    let bypass = "bypasses the host's netfilter rules (nftables chain inet host guard)";
    twinpath.wait_for_log(bypass)?;
    assert_says(&ask("status")?, &[bypass, "host_filters = \"linux\""]);
    assert_says(&ask(PROBE)?, &[bypass, "It leaves by out0"]);
    wait_for_series("twinpath_linux_forwards{interface=\"in0\"} 0")
}

#[test]
fn nothing_is_said_of_filters_that_no_forwarded_packet_meets() -> Result<()> {
    require_root!();
    require_program!("nft");
    let net = Network::new()?;
    nft(&net.host, &CHAIN.replace("inet", "ip6"))?;
    net.host.set_sysctl("net.ipv6.conf.all.forwarding", "0")?;
    let firewall = Config {
        rules: vec!["drop udp to any port 9".into()],
        ..Config::chain("kernel", &["firewall"])
    };
    let twinpath = Instance::start(&net.host, &firewall)?;
    assert_eq!(twinpath.status()?.host_filters, []);
    let ipv4_only = Config {
        tables: service(SERVICES[0], &BACKENDS[0]),
        ..Config::chain("kernel", &["balancer"])
    };
    twinpath.reload(&ipv4_only)?;
    assert_eq!(twinpath.status()?.host_filters, []);
    assert!(!twinpath.log().contains("netfilter"));
    twinpath.reload(&Config::balancer("kernel"))?;
    wait_for_filters(&twinpath, &[Kind::Netfilter, Kind::ForwardingOff])
}

/// With the unit's capabilities it cannot learn a program's name.
#[test]
fn its_own_programs_and_its_predecessors_are_not_the_hosts() -> Result<()> {
    require_root!();
    require_program!("setpriv");
    let (net, bpffs) = (Network::new()?, Bpffs::new()?);
    let service = || {
        let mut command = net.host.command("setpriv");
        let kept = "-all,+net_admin,+net_raw,+bpf,+perfmon,+ipc_lock";
        command.args(["--bounding-set", kept, PROGRAM]);
        command
    };
    net.warm()?;
    let config = bpffs.pinning(Config::balancer("kernel"), "detach");
    let mut twinpath = Instance::start_with(service(), ConfigFile::new(&config)?)?;
    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart_with(service())?;
    // Once this has come and gone, the programs that the start attached have been seen.
    for (value, kinds) in [("0", &[Kind::ForwardingOff][..]), ("1", &[])] {
        net.host.set_sysctl("net.ipv4.conf.in0.forwarding", value)?;
        wait_for_filters(&twinpath, kinds)?;
    }
    twinpath.carries("kernel", || net.use_services())?;
    assert!(!twinpath.log().contains("TCX"));
    Ok(())
}
