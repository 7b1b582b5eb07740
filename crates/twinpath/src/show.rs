//! Figures as text for people. Scripts use `--json`.

use std::io::{self, Write};

use anyhow::Result;
use twinpath_cli::table::{Table, counts, grouped};
use twinpath_core::kind::kinds;
use twinpath_core::status::{Details, Placed, Status};
use twinpath_daemon::replay::Report;
use twinpath_host::filters::{HostFilter, Summary};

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

pub fn status(out: &mut impl Write, status: &Status) -> Result<()> {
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
    if status.settling {
        writeln!(
            out,
            "a change is being applied, and may not be in effect yet"
        )?;
    }
    if let Some(unconfirmed) = status.unconfirmed {
        writeln!(out, "warning: {unconfirmed}")?;
    }
    let unchained = status.interfaces.iter().map(|it| &it.no_chain);
    for warning in unchained
        .chain([&status.unguarded])
        .flatten()
        .chain(&status.no_address)
    {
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

pub fn replay(out: &mut impl Write, report: &Report) -> Result<()> {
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

fn details(out: &mut impl Write, details: &Details) -> Result<()> {
    counts(out, "dropped by", &details.drops)?;
    counts(out, "lost in sockets", &details.lost)?;
    counts(out, "event", &details.events)?;
    kinds().try_for_each(|kind| kind.show_status(&details.functions, out))
}
