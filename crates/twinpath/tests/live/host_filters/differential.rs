//! The same traffic through twinpath and through plain Linux, on hosts with the same filters.

use std::net::{IpAddr, SocketAddr};

use twinpath_host::filters::Kind;
use twinpath_lab::{Namespace, require_program};

use super::conversations::*;
use super::{fast_and_via_linux, nft, wait_for_filters};
use crate::fixture::*;

in_both_placements!(router, nat, dnat, snat);

const STATELESS: &str = "table inet host { chain forward {
    type filter hook forward priority 0
    meta l4proto { tcp, udp } th dport 7001 drop
    ip saddr 198.18.1.11 ip daddr 198.18.2.11 drop
    ip saddr 198.18.2.12 ip daddr 198.18.1.11 drop
    ip6 daddr 2001:db8:b::11 drop
}; }";

const STATEFUL: &str = "table inet host { chain forward {
    type filter hook forward priority 0; policy drop
    udp dport 9 accept
    ct state established,related accept
    ct state invalid drop
    ip saddr 198.18.1.11 drop
    iifname in0 meta l4proto { tcp, udp } th dport != 7001 accept
    iifname in0 meta l4proto { icmp, ipv6-icmp } accept
}; }";

/// What the forwarder does, said to twinpath and said to Linux.
pub struct Job {
    pub config: Config,
    pub prerouting: String,
    postrouting: String,
}

impl Job {
    pub fn without_translation(config: Config) -> Self {
        Self {
            config,
            prerouting: String::new(),
            postrouting: String::new(),
        }
    }

    fn translates(&self) -> bool {
        !(self.prerouting.is_empty() && self.postrouting.is_empty())
    }

    pub fn give_to_linux(&self, host: &Namespace) -> Result<()> {
        if !self.translates() {
            return Ok(());
        }
        let chain = |hook, priority, rules| {
            format!("chain {hook} {{ type nat hook {hook} priority {priority}\n{rules}\n}}\n")
        };
        let chains = chain("prerouting", -100, &self.prerouting)
            + &chain("postrouting", 100, &self.postrouting);
        nft(host, &format!("table inet nat {{\n{chains}}}"))
    }
}

pub fn pool() -> [IpAddr; 2] {
    [0, 1].map(|family| address(PUBLIC, family, 1))
}

fn router(placement: &'static str) -> Result<()> {
    let config = Config::chain(placement, &["router"]);
    compare(&Job::without_translation(config))
}

fn nat(placement: &'static str) -> Result<()> {
    compare(&source_nat(placement))
}

pub fn source_nat(placement: &'static str) -> Job {
    let ([inside, _], [pool, _]) = (prefixes(INSIDE), pool());
    Job {
        config: Config {
            tables: format!("[nat]\ninside = '{inside}'\naddresses = '{pool}'\n"),
            ..Config::chain(placement, &["nat"])
        },
        prerouting: String::new(),
        postrouting: format!("ip saddr {inside} snat ip to {pool}"),
    }
}

fn dnat(placement: &'static str) -> Result<()> {
    compare(&balancer(placement, false))
}

fn snat(placement: &'static str) -> Result<()> {
    compare(&balancer(placement, true))
}

/// Each service has the outside host of its number for its one backend.
pub fn balancer(placement: &'static str, snat: bool) -> Job {
    let mut job = Job::without_translation(Config::chain(placement, &["balancer"]));
    for (family, (ip, source)) in ["ip", "ip6"].into_iter().zip(pool()).enumerate() {
        for host in HOSTS {
            let [public, backend] = [PUBLIC, OUTSIDE].map(|it| address(it, family, host));
            job.prerouting += &format!("{ip} daddr {public} dnat {ip} to {backend}\n");
            for port in PORTS {
                let [public, backend] = [public, backend].map(|it| SocketAddr::from((it, port)));
                let tables = service(&public.to_string(), &[&backend.to_string()]);
                let mode = format!("mode = 'snat'\nsource = '{source}'\nbackends");
                job.config.tables +=
                    &tables.replace("backends", if snat { &mode } else { "backends" });
            }
        }
        if snat {
            job.postrouting += &format!("ct status dnat snat {ip} to {source}\n");
        }
    }
    job
}

/// A strict `rp_filter`, and IPsec policies with no SA. They select by addresses from before a
/// translation, from after it, and by those that none changes.
fn protect(host: &Namespace) -> Result<()> {
    host.set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    for (family, all) in EVERYWHERE.into_iter().enumerate() {
        let at = |subnet, number| address(subnet, family, number);
        let (near, far) = (at(BACK, 1), at(BACK, 2));
        let esp = format!("priority 9 tmpl src {near} dst {far} proto esp mode tunnel");
        for policy in [
            format!("src {all} dst {} dir out {esp}", at(OUTSIDE, 13)),
            format!("src {} dst {all} dir out {esp}", at(INSIDE, 13)),
            format!(
                "src {} dst {all} proto tcp dport 80 dir out priority 1",
                at(INSIDE, 13)
            ),
            format!("src {all} dst {all} proto udp dport 7002 dir out action block"),
            format!(
                "src {} dst {} dir out {esp}",
                at(PUBLIC, 1),
                at(OUTSIDE, 14)
            ),
            format!("src {} dst {all} dir fwd {esp}", at(OUTSIDE, 15)),
            format!(
                "src {} dst {} dir fwd {esp}",
                at(INSIDE, 15),
                at(PUBLIC, 16)
            ),
            format!(
                "src {} dst {} proto tcp dir fwd {esp}",
                at(OUTSIDE, 16),
                at(PUBLIC, 1)
            ),
        ] {
            run(host, &format!("ip xfrm policy add {policy}"))?;
        }
    }
    Ok(())
}

/// The lines that `a` has more often than `b`.
pub fn surplus(a: &[String], b: &[String]) -> Vec<String> {
    let count = |all: &[String], line| all.iter().filter(|it| *it == line).count();
    let lines = a.iter().filter(|line| count(a, *line) > count(b, *line));
    lines.cloned().collect()
}

fn compare(job: &Job) -> Result<()> {
    require_program!("nft");
    require_program!("ip");
    let (mut plain, mut ours) = (Stage::new()?, Stage::new()?);
    job.give_to_linux(&plain.net.host)?;
    let mut script = Script {
        run: 0,
        services: !job.prerouting.is_empty(),
        filtered_fragments: false,
        cold: false,
    };
    let unfiltered = plain.play(script, &pool(), || Ok(()))?.len();
    protect(&plain.net.host)?;
    protect(&ours.net.host)?;
    let twinpath = Instance::start(&ours.net.host, &job.config)?;

    let mut differences = Vec::new();
    for (name, rules) in [("no", ""), ("stateless", STATELESS), ("stateful", STATEFUL)] {
        if !rules.is_empty() {
            for host in [&plain.net.host, &ours.net.host] {
                nft(
                    host,
                    &format!("table inet host\ndelete table inet host\n{rules}"),
                )?;
            }
            wait_for_filters(&twinpath, &[Kind::Netfilter, Kind::Ipsec])?;
        }
        // Linux's own NAT reassembles, and so shows the filters a port that they would not see.
        script.filtered_fragments = !job.translates() || rules == STATEFUL;
        for cold in [false, true] {
            (script.run, script.cold) = (script.run + 1, cold);
            let [fast_before, _] = fast_and_via_linux(&twinpath)?;
            let due = plain.play(script, &pool(), || Ok(()))?;
            let got = ours.play(script, &pool(), || twinpath.catch_up())?;
            let fast = fast_and_via_linux(&twinpath)?[0] - fast_before;
            let case = format!("{name} rules, cold {cold}");
            println!(
                "{case}: {} of about {unfiltered} came out, {fast} fast",
                due.len()
            );
            assert!((100..unfiltered * 9 / 10).contains(&due.len()), "{case}");
            match rules {
                "" => assert!(cold || fast > 100, "{case}: the fast path was not tested"),
                _ => assert_eq!(fast, 0, "{case}"),
            }
            for (who, lines) in [
                ("Linux", surplus(&due, &got)),
                ("twinpath", surplus(&got, &due)),
            ] {
                differences.extend(lines.iter().map(|it| format!("{case}: only {who}: {it}")));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}
