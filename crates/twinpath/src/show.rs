//! Figures as text for people. Scripts use `--json`.

use std::io::{self, Write};

use twinpath_cli::table::{Table, grouped};
use twinpath_runtime::host_filters::{HostFilter, Summary};
use twinpath_runtime::nat::NatStatus;
use twinpath_runtime::replay::Report;
use twinpath_runtime::status::{Counts, Details, Placed, Status};
use twinpath_runtime::upf::UpfStatus;

pub fn placement(out: &mut impl Write, placed: &Placed) -> io::Result<()> {
    let Placed {
        placement,
        active,
        reason,
    } = placed;
    writeln!(out, "placement {placement}, active {active}: {reason}")
}

pub fn host_filters(out: &mut impl Write, filters: &[HostFilter]) -> io::Result<()> {
    Summary::all(filters).try_for_each(|it| writeln!(out, "warning: {it}\nhelp: {}", it.help()))
}

pub fn status(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let (name, pid, up) = (&status.name, status.pid, status.uptime_seconds);
    writeln!(
        out,
        "instance {name}, process {pid}, up {}:{:02}:{:02}",
        up / 3600,
        up / 60 % 60,
        up % 60
    )?;
    placement(out, &status.placed)?;
    if let Some(pinned) = &status.pinned {
        writeln!(out, "pinned in {}", pinned.path.escape_debug())?;
    }
    if let Some(unconfirmed) = status.unconfirmed {
        writeln!(out, "warning: {unconfirmed}")?;
    }
    let unchained = status.interfaces.iter().map(|it| &it.no_chain);
    for warning in unchained.chain([&status.unguarded]).flatten() {
        writeln!(out, "warning: {warning}")?;
    }
    for (file, cause) in &status.unsaved {
        writeln!(out, "warning: cannot write {file}: {cause}")?;
    }
    for pressure in &status.pressure {
        writeln!(out, "warning: {pressure}")?;
    }
    host_filters(out, &status.host_filters)?;

    let mut table = Table::new([
        "interface",
        "active",
        "xdp",
        "sockets",
        "wait",
        ">queues",
        "chain",
    ]);
    for interface in &status.interfaces {
        let (queues, chain) = (interface.queues, interface.chain.join(", "));
        let active = &interface.placed.active;
        let wait = match &interface.wait {
            Some(wait) if interface.busy_poll_inert => format!("{wait} (inert: no NAPI id)"),
            wait => wait.clone().unwrap_or("-".into()),
        };
        table.row([
            &interface.name,
            active,
            &interface.xdp,
            &interface.sockets,
            &wait,
            &queues,
            &chain,
        ]);
    }
    write!(out, "\n{table}")?;
    for interface in &status.interfaces {
        let ports = interface.ports.iter().map(|port| match port.active {
            true => port.name.clone(),
            false => format!("{} (inactive)", port.name),
        });
        let (name, ports) = (&interface.name, ports.collect::<Vec<_>>().join(", "));
        if let Some(why) = &interface.not_beneath {
            writeln!(out, "{name} runs on the device itself, as {why}")?;
        } else if !ports.is_empty() {
            writeln!(out, "{name} runs on {ports}")?;
        }
    }

    let mut table = Table::new([
        "engine",
        ">packets/s",
        ">packets",
        ">dropped",
        ">passed",
        ">forwarded",
        ">via Linux",
    ]);
    for (name, engine) in [
        ("kernel", status.engines.kernel),
        ("user", status.engines.user),
    ] {
        let all = engine.verdicts;
        let [a, b, c, d, e, f] = [
            engine.packets_per_second,
            all.packets,
            all.dropped,
            all.passed,
            all.forwarded,
            all.via_linux,
        ]
        .map(grouped);
        table.row([&name, &a, &b, &c, &d, &e, &f]);
    }
    write!(out, "\n{table}")?;
    details(out, &status.details)
}

pub fn replay(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let all = report.verdicts;
    let [packets, dropped, passed, forwarded] =
        [all.packets, all.dropped, all.passed, all.forwarded].map(grouped);
    let via_linux = match all.via_linux {
        0 => String::new(),
        count => format!(", {} via Linux", grouped(count)),
    };
    writeln!(
        out,
        "{packets} packets: {dropped} dropped, {passed} passed, {forwarded} forwarded{via_linux}"
    )?;
    details(out, &report.details)
}

fn counts(out: &mut impl Write, title: &str, counts: &Counts) -> io::Result<()> {
    let mut table = Table::new([title, ">count"]);
    for (name, count) in counts {
        table.row([name, &grouped(*count)]);
    }
    if counts.is_empty() {
        Ok(())
    } else {
        write!(out, "\n{table}")
    }
}

fn details(out: &mut impl Write, details: &Details) -> io::Result<()> {
    counts(out, "dropped by", &details.drops)?;
    counts(out, "lost in sockets", &details.lost)?;
    counts(out, "event", &details.events)?;
    for (name, firewall) in &details.firewalls {
        let mib = firewall.bytes as f64 / f64::from(1 << 20);
        let added = match firewall.added_rules as u64 {
            0 => String::new(),
            count => format!(", added {}", grouped(count)),
        };
        writeln!(
            out,
            "\n{name}: rules {}{added}, memory {mib:.1} MiB",
            grouped(firewall.rules as u64)
        )?;
        let mut table = Table::new([">hits", "rule", "from"]);
        for hit in &firewall.hits {
            table.row([&grouped(hit.packets), &hit.rule, &hit.origin]);
        }
        if !firewall.hits.is_empty() {
            write!(out, "{table}")?;
        }
    }
    if let Some(it) = details.connections {
        let [live, most, evicted] = [it.sessions, it.max_sessions as u64, it.evicted].map(grouped);
        writeln!(
            out,
            "\nfirewalls: connections {live} of {most}, evicted {evicted}"
        )?;
    }
    for (name, status) in &details.nats {
        nat(out, name, status)?;
    }
    for (name, balancer) in &details.balancers {
        let [sessions, most, evicted] = [
            balancer.sessions,
            balancer.max_sessions as u64,
            balancer.evicted,
        ]
        .map(grouped);
        writeln!(
            out,
            "\n{name}: sessions {sessions} of {most}, evicted {evicted}"
        )?;
        let mut table = Table::new(["service", "backend", ">sessions", ""]);
        for backend in &balancer.backends {
            let service = format!("{} {}", backend.protocol, backend.service);
            let state = crate::backend::state(backend);
            table.row([
                &service,
                &backend.address,
                &grouped(backend.sessions),
                &state,
            ]);
        }
        if !balancer.backends.is_empty() {
            write!(out, "{table}")?;
        }
    }
    if !details.tables.is_empty() {
        write!(out, "\n{}", crate::plugin::table::summary(&details.tables))?;
    }
    details.upf.iter().try_for_each(|it| upf(out, it))
}

fn upf(out: &mut impl Write, upf: &UpfStatus) -> io::Result<()> {
    let [sessions, most] = [upf.sessions as u64, upf.max_sessions.into()].map(grouped);
    let [packets, bytes] = [upf.buffered_packets, upf.buffered_bytes].map(grouped);
    let mib = upf.bytes as f64 / f64::from(1 << 20);
    writeln!(
        out,
        "\nupf: sessions {sessions} of {most}, memory {mib:.1} MiB, \
         buffered packets {packets} ({bytes} bytes)"
    )?;
    let [peers, silent] = [upf.gtpu_peers, upf.silent_gtpu_peers].map(grouped);
    writeln!(out, "tunnel peers {peers}, not answering {silent}")?;
    let mut table = Table::new(["SMF", "address", ">sessions", ""]);
    for smf in &upf.smfs {
        let state = if smf.reachable { "" } else { "not answering" };
        let sessions = grouped(smf.sessions as u64);
        table.row([&smf.node_id, &smf.address, &sessions, &state]);
    }
    if !upf.smfs.is_empty() {
        write!(out, "{table}")?;
    }
    counts(out, "upf event", &upf.counts)?;
    let mut refusal = upf.last_refusal.iter();
    refusal.try_for_each(|text| writeln!(out, "\nlast refused: {text}"))
}

fn nat(out: &mut impl Write, name: &str, nat: &NatStatus) -> io::Result<()> {
    /// Of a large pool, the fullest.
    const ADDRESSES: usize = 16;
    let [sessions, most, mappings] =
        [nat.sessions, nat.max_sessions as u64, nat.mappings].map(grouped);
    writeln!(
        out,
        "\n{name}: sessions {sessions} of {most}, mappings {mappings}"
    )?;
    let mut addresses = Vec::from_iter(&nat.addresses);
    addresses.sort_by_key(|it| std::cmp::Reverse(it.tcp.max(it.udp)));
    let mut table = Table::new(["address", ">ports", ">tcp", ">udp", ">icmp", ""]);
    for it in addresses.iter().take(ADDRESSES) {
        let [ports, tcp, udp, icmp] = [it.ports.into(), it.tcp, it.udp, it.icmp].map(grouped);
        let shared = if it.shared {
            "shared with the host"
        } else {
            ""
        };
        table.row([&it.address, &ports, &tcp, &udp, &icmp, &shared]);
    }
    write!(out, "{table}")?;
    if let Some(host) = nat.hosts.first() {
        let (address, [sessions, mappings]) =
            (host.address, [host.sessions, host.mappings].map(grouped));
        writeln!(
            out,
            "  {address} has the most: sessions {sessions}, mappings {mappings}"
        )?;
    }
    Ok(())
}
