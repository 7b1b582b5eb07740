//! The longest chain of built-in functions, each with all of its code in use.

use std::fs;

use twinpath_lab::require_root;

use crate::fixture::*;

/// Of each program, in instructions.
const VERIFIER_BUDGET: u32 = 1_000_000;

const TABLES: &str = r#"
[function.inner]
type = "firewall"
rules = ["drop udp from 192.0.2.0/24 port 1-9 to any port 20-29"]

[function.plain]
type = "balancer"
service = [{ address = "203.0.113.10:80", backends = ["198.51.100.2:8080"] }]

[balancer]
service = [
    { address = "203.0.113.11:80", backends = ["198.51.100.1:8080"], affinity = "client" },
    { address = "203.0.113.12:80", backends = ["198.51.100.2"], mode = "snat", source = "203.0.113.2" },
    { address = "[2001:db8::12]:80", backends = ["2001:db8:2::2"], mode = "snat", source = "2001:db8::2" },
    { address = "203.0.113.13:80", backends = ["198.51.100.2"], mode = "dsr", source = "203.0.113.3" },
]

[upf]
n3 = ["192.0.2.1", "2001:db8:1::1"]
ue_pools = ["198.18.0.0/16", "2001:db8:100::/48"]
max_sessions = 100
clamp_mss_to_mtu = 1400

[nat]
inside = "192.0.2.0/24"
addresses = "203.0.113.1"
max_ports_per_host = 1000
forward = [{ address = "203.0.113.1:80", to = "192.0.2.2" }]

[macswap]
action = "pass"
"#;

/// What the verifier spent on each program that a process holds.
fn costs(pid: u32) -> Result<Vec<u32>> {
    let mut costs = Vec::new();
    for file in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
        // A descriptor may have been closed meanwhile.
        let info = fs::read_to_string(file?.path()).unwrap_or_default();
        let mut lines = info.lines();
        let cost = lines.find_map(|line| line.strip_prefix("verified_insns:"));
        costs.extend(cost.map(|cost| cost.trim().parse::<u32>()).transpose()?);
    }
    Ok(costs)
}

#[test]
fn it_loads_with_half_of_the_verifier_s_budget_to_spare() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let longest = [
        "firewall", "upf", "inner", "balancer", "plain", "nat", "macswap", "router",
    ];
    let mut config = Config::chain("kernel", &longest);
    config.interfaces[1].1 = r#"chain = ["nat"]"#.into();
    config.tables = TABLES.into();
    config.rules.push("allow established".into());
    for (nth, host) in (0..100).flat_map(|nth| ["192.0.2.9", "2001:db8:1::9"].map(|it| (nth, it))) {
        config.rules.extend([
            format!("drop udp from {host} port {} to {host} port 9", 1000 + nth),
            format!(
                "drop tcp from {host} port {0}-{0}5 to any port 9-{0}",
                100 + nth
            ),
            format!("drop from 198.19.{nth}.0/24"),
            format!("drop to 2001:db8:ff:{nth}::/64"),
        ]);
    }
    let twinpath = Instance::start(&net.host, &config)?;
    net.tcp(BACKENDS[0][0])?.exchange(5000, 5000)?;
    assert_eq!(twinpath.count("nat.sessions_opened")?, 1);

    let costs = costs(twinpath.status()?.pid)?;
    println!("verified instructions: {costs:?}");
    assert!(costs.len() > longest.len() + 1, "{costs:?}");
    assert!(
        costs.iter().all(|&it| it < VERIFIER_BUDGET / 2),
        "{costs:?}"
    );
    Ok(())
}
