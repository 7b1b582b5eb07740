//! The sources, against the real kernel.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use libbpf_rs::libbpf_sys as bpf;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use twinpath_lab::{Namespace, Process, Veth, require_program, require_root, skip, wait_until};
use twinpath_linux::bpf::{EXIT, MOVE, attach_tcx, link_tcx, load};

use super::facts::FAMILIES;
use super::*;

const PATIENCE: Duration = Duration::from_secs(20);
/// As [`Host::summary`] writes it.
const CLEAR: &str = "";
const EVERYWHERE: &str = "a<4 a<6 b<4 b<6";

/// A namespace with the interfaces `a` and `b`.
struct Host {
    namespace: Namespace,
    filters: HostFilters,
    ifindexes: [u32; 2],
    _peer: Namespace,
}

impl Host {
    fn new() -> Result<Self> {
        let (namespace, peer) = (Namespace::new()?, Namespace::new()?);
        let (a, _) = Veth::new().connect(&namespace, "a", &peer, "a")?;
        let (b, _) = Veth::new().connect(&namespace, "b", &peer, "b")?;
        Ok(Self {
            filters: namespace.run(start)?,
            ifindexes: [a.index(), b.index()],
            namespace,
            _peer: peer,
        })
    }

    /// Runs command lines of plain words.
    fn run(&self, lines: &str) -> Result<()> {
        for line in lines.lines() {
            let mut words = line.split_whitespace();
            let mut command = self.namespace.command(words.next().unwrap());
            let output = command.args(words).output()?;
            ensure!(output.status.success(), "{line}: {output:?}");
        }
        Ok(())
    }

    /// Each interface and family that has a filter, with `<` for arriving and `>` for leaving.
    fn summary(&self, filters: &HostFilters) -> String {
        let mut words = Vec::new();
        for (name, ifindex) in ["a", "b"].into_iter().zip(self.ifindexes) {
            for (version, family) in [4, 6].into_iter().zip(FAMILIES) {
                words.extend(
                    (filters.arriving(ifindex, family)).then(|| format!("{name}<{version}")),
                );
                words.extend(
                    (filters.leaving(ifindex, family)).then(|| format!("{name}>{version}")),
                );
            }
        }
        words.join(" ")
    }

    /// Checks that `view` gives `due` of a new reading, and comes to give it of the followed one.
    fn expect(&mut self, due: &str, view: impl Fn(&Self, &HostFilters) -> String) -> Result<()> {
        let fresh = view(self, &self.namespace.run(start)?);
        ensure!(fresh == due, "a new reading gives {fresh:?}, not {due:?}");
        let (before, mut told) = (view(self, &self.filters), false);
        let followed = wait_until(PATIENCE, || {
            told |= self.filters.follow();
            view(self, &self.filters) == due
        });
        ensure!(followed, "it did not follow to {due:?}");
        ensure!(told || before == due, "it did not tell of the change");
        Ok(())
    }

    fn steps(&mut self, steps: &[(&str, &str)]) -> Result<()> {
        for (lines, due) in steps {
            self.run(lines)?;
            (self.expect(due, Self::summary)).with_context(|| format!("after {lines}"))?;
        }
        Ok(())
    }
}

fn start() -> Result<HostFilters> {
    HostFilters::start(Path::new("/nonexistent"))
}

fn base_chain(table: &str, hook: &str) -> String {
    format!(
        "nft add table {table} ; add chain {table} c {{ type filter hook {hook} priority 0 ; }}"
    )
}

fn with_rule(table: &str, hook: &str) -> String {
    format!(
        "nft flush ruleset\n{} ; add rule {table} c drop",
        base_chain(table, hook)
    )
}

#[test]
fn nftables_chains_count_where_a_forwarded_packet_meets_them() -> Result<()> {
    require_root!();
    require_program!("nft");
    Host::new()?.steps(&[
        (&base_chain("inet t", "forward"), CLEAR),
        (
            "nft add chain inet t other ; add rule inet t other drop",
            CLEAR,
        ),
        ("nft add rule inet t c jump other", EVERYWHERE),
        ("nft add table inet t { flags dormant ; }", CLEAR),
        ("nft add table inet t", EVERYWHERE),
        ("nft flush chain inet t c", CLEAR),
        ("nft add chain inet t c { policy drop ; }", EVERYWHERE),
        ("nft delete chain inet t c", CLEAR),
        (&with_rule("ip t", "prerouting"), "a<4 b<4"),
        (&with_rule("inet t", "input"), CLEAR),
        (&with_rule("ip6 t", "postrouting"), "a<6 b<6"),
        (&with_rule("inet t", "output"), CLEAR),
        (&with_rule("inet t", "ingress device b"), "b<4 b<6"),
        (&with_rule("arp t", "input"), CLEAR),
        (
            &with_rule("netdev t", "ingress devices = { a , b }"),
            EVERYWHERE,
        ),
        (&with_rule("netdev t", "egress device a"), "a>4 a>6"),
        (&with_rule("bridge t", "input"), CLEAR),
        (
            "ip link add br0 type bridge\nip link set dev a master br0",
            "a<4 a<6",
        ),
        (&with_rule("netdev t", "ingress device br0"), "a<4 a<6"),
        ("ip link set dev a nomaster", CLEAR),
    ])
}

#[test]
fn a_table_that_goes_with_its_process_is_seen_to_go() -> Result<()> {
    require_root!();
    require_program!("nft");
    let mut host = Host::new()?;
    let (output, input) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC)?;
    let mut input = std::fs::File::from(input);
    let mut nft = host.namespace.command("nft");
    let mut nft = Process::spawn(nft.arg("-i").stdin(output).stdout(Stdio::null()))?;
    let chain = "chain c { type filter hook forward priority 0; policy drop; }";
    writeln!(input, "table inet t {{ flags owner; {chain}; }}")?;
    let came = wait_until(PATIENCE, || {
        host.filters.follow();
        host.summary(&host.filters) == EVERYWHERE
    });
    assert!(came);
    drop(input);
    nft.wait_timeout(PATIENCE)?;
    host.expect(CLEAR, Host::summary)
}

#[test]
fn a_chain_is_found_among_more_notifications_than_a_socket_holds() -> Result<()> {
    require_root!();
    require_program!("nft");
    let mut host = Host::new()?;
    let mut file = tempfile::NamedTempFile::new()?;
    let rules = "counter accept\n".repeat(100_000);
    let chain = "chain c { type filter hook forward priority 0\n";
    write!(
        file,
        "table ip big {{ chain other {{\n{rules}}}\n{chain}jump other\n}}\n}}\n"
    )?;
    let load = format!("nft -f {}", file.path().display());
    host.steps(&[(&load, "a<4 b<4"), ("nft flush chain ip big c", CLEAR)])
}

#[test]
fn legacy_tables_are_polled_and_never_made() -> Result<()> {
    require_root!();
    require_program!("iptables-legacy");
    let mut host = Host::new()?;
    host.steps(&[
        ("iptables-legacy -w -A INPUT -j DROP", CLEAR),
        ("iptables-legacy -w -P FORWARD DROP", "a<4 b<4"),
        ("iptables-legacy -w -P FORWARD ACCEPT", CLEAR),
        ("ip6tables-legacy -w -P OUTPUT DROP", CLEAR),
        ("ip6tables-legacy -w -P FORWARD DROP", "a<6 b<6"),
        (
            "iptables-legacy -w -t raw -A PREROUTING -j DROP",
            EVERYWHERE,
        ),
        ("iptables-legacy -w -t raw -F", "a<6 b<6"),
    ])?;
    let list = || std::fs::read_to_string("/proc/thread-self/net/ip6_tables_names");
    assert_eq!(host.namespace.run(list)?, "filter\n");
    Ok(())
}

#[test]
fn qdiscs_count_if_they_shape_and_filters_if_they_are_others() -> Result<()> {
    require_root!();
    require_program!("tc");
    let filter = |place| format!("tc filter add dev {place} u32 match u32 0 0 classid 1:1");
    let ours = "tc filter add dev b ingress handle 0x74777001 bpf bytecode";
    let mut host = Host::new()?;
    host.steps(&[
        ("tc qdisc add dev a root pfifo", CLEAR),
        ("tc qdisc replace dev a root handle 1: htb", "a>4 a>6"),
        ("tc qdisc del dev a root\ntc qdisc add dev b clsact", CLEAR),
        (&filter("b egress"), "b>4 b>6"),
        ("tc filter del dev b egress", CLEAR),
        ("tc qdisc add dev a ingress", CLEAR),
        (&filter("a ingress"), "a<4 a<6"),
        ("tc qdisc del dev a ingress", CLEAR),
        (
            "ip link add vmac link a type macvlan\ntc qdisc add dev vmac clsact",
            CLEAR,
        ),
        (&filter("vmac egress"), CLEAR),
        (&filter("vmac ingress"), "a<4 a<6"),
        ("ip link del vmac", CLEAR),
    ])?;
    for (words, due) in [
        (ours.to_owned(), CLEAR),
        (ours.replace("0x74", "0x75"), "b<4 b<6"),
    ] {
        let mut tc = host.namespace.command("tc");
        assert!(
            tc.args(words.split(' ').skip(1))
                .arg("1,6 0 0 0")
                .status()?
                .success()
        );
        host.expect(due, Host::summary)?;
    }
    // A macvlan's packets cross the device beneath it.
    host.run("ip link add vmac link b type macvlan")?;
    host.ifindexes[0] = host.namespace.link("vmac")?.index();
    let shaper = "tc qdisc add dev b root tbf rate 1mbit burst 9000 latency 50ms";
    host.steps(&[(shaper, "a<4 a>4 a<6 a>6 b<4 b>4 b<6 b>6")])
}

/// A program that lets every packet go on.
fn tc_program(name: &std::ffi::CStr) -> OwnedFd {
    let code = [(MOVE, 0, u32::MAX), (EXIT, 0, 0)];
    load(bpf::BPF_PROG_TYPE_SCHED_CLS, name, &code).unwrap()
}

/// Takes capabilities from the calling thread, and from those that it starts.
fn keep_capabilities(kept: CapabilitySet) {
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, sets).unwrap();
}

#[test]
fn tcx_programs_count_if_they_are_others() -> Result<()> {
    require_root!();
    let mut host = Host::new()?;
    let [a, b] = host.ifindexes;
    let [ours, theirs] = [c"tp_test", c"theirs"].map(tc_program);
    let Ok(_link) = (host.namespace).run(|| link_tcx(&ours, a, bpf::BPF_TCX_INGRESS)) else {
        skip!("this kernel has no TCX")
    };
    (host.namespace).run(|| attach_tcx(&theirs, b, bpf::BPF_TCX_EGRESS))?;
    host.expect("b>4 b>6", Host::summary)?;
    let as_a_service = host.namespace.spawn(|| {
        keep_capabilities(CapabilitySet::NET_ADMIN | CapabilitySet::BPF);
        start()
    });
    assert_eq!(host.summary(&as_a_service.join().unwrap()?), "b>4 b>6");
    Ok(())
}

#[test]
fn what_cannot_be_read_counts_and_says_why() -> Result<()> {
    require_root!();
    let host = Host::new()?;
    let blind = host.namespace.spawn(|| {
        keep_capabilities(CapabilitySet::empty());
        start()
    });
    let blind = blind.join().unwrap()?;
    assert_eq!(host.summary(&blind), EVERYWHERE);
    let why = &blind.facts.met(host.ifindexes[0]).next().unwrap().name;
    assert!(why.contains("nftables: Operation not permitted"), "{why}");
    assert_eq!(blind.policies().iter().filter(|it| it.protects).count(), 6);
    Ok(())
}

#[test]
fn sysctls_are_followed() -> Result<()> {
    require_root!();
    let mut host = Host::new()?;
    let view = |host: &Host, filters: &HostFilters| {
        let a = host.ifindexes[0];
        let forwards = FAMILIES.map(|family| filters.forwards(a, family));
        format!("{forwards:?} {:?}", filters.rp_filter(a))
    };
    for key in ["ip_forward", "conf.all.rp_filter", "conf.a.rp_filter"] {
        host.namespace.set_sysctl(&format!("net.ipv4.{key}"), "0")?;
    }
    for (key, value, due) in [
        ("net.ipv4.conf.a.forwarding", "1", "[true, false] Off"),
        ("net.ipv6.conf.all.forwarding", "1", "[true, true] Off"),
        ("net.ipv4.conf.a.rp_filter", "1", "[true, true] Strict"),
        ("net.ipv4.conf.all.rp_filter", "2", "[true, true] Loose"),
    ] {
        host.namespace.set_sysctl(key, value)?;
        host.expect(due, view)?;
    }
    Ok(())
}

#[test]
fn policies_are_in_linuxs_order_and_only_those_that_can_apply() -> Result<()> {
    require_root!();
    require_program!("ip");
    require_program!("nft");
    let mut host = Host::new()?;
    let view = |_: &Host, filters: &HostFilters| {
        let line = |it: &IpsecPolicy| format!("{} {}\n", it.name, it.protects);
        filters.policies().iter().map(line).collect()
    };
    let add = |number, rest: &str| {
        let rest = rest.replace(
            "ESP",
            "tmpl src 192.0.2.1 dst 192.0.2.2 proto esp mode transport",
        );
        format!("ip xfrm policy add src 198.18.{number}.0/24 dst 198.19.0.0/16 {rest}\n")
    };
    let line = |number, rest| format!("src 198.18.{number}.0/24 dst 198.19.0.0/16 {rest}\n");
    let policies = [
        add(1, "dir out priority 5"),
        add(2, "proto udp dport 500 dir out priority 5 ESP"),
        add(3, "dir fwd priority 1 ESP level use"),
        add(4, "dir in priority 9 action block"),
        add(5, "dir out priority 6 mark 7 ESP"),
        add(6, "dir out mark 7"),
        add(7, "dir out if_id 3 ESP"),
        add(8, "dev a dir out"),
    ];
    host.run(&policies.concat())?;
    let mut due = vec![
        line(3, "dir fwd false"),
        line(2, "proto 17 dport 500 dir out true"),
        line(1, "dir out false"),
        line(4, "dir in true"),
    ];
    host.expect(&due.concat(), view)?;
    host.run(&with_rule("ip t", "prerouting"))?;
    due.insert(3, line(5, "dir out true"));
    host.expect(&due.concat(), view)?;
    host.run("ip xfrm policy flush\nip xfrm policy setdefault fwd block")?;
    host.expect(&"default fwd block true\n".repeat(2), view)?;
    host.run("ip xfrm policy setdefault fwd accept")?;
    let expiring = "ip xfrm policy add src 2001:db8::/32 dst ::/0 dir out limit time-hard 2";
    host.run(expiring)?;
    host.expect("src 2001:db8::/32 dst ::/0 dir out false\n", view)?;
    assert!(wait_until(PATIENCE, || {
        host.filters.follow();
        host.filters.policies().is_empty()
    }));
    Ok(())
}
