//! Turns a snapshot into metrics. A counter is there from zero on, so `rate` sees its first rise.

use std::fmt::Display;
use std::time::Duration;

use twinpath_core::kind::gather;
use twinpath_core::metrics::Page;
use twinpath_core::stats::Stats;
use twinpath_core::status::{Details, Fill, InterfaceStatus};
use twinpath_datapath::Counter;
use twinpath_host::filters::HostFilter;

use super::names::*;
use crate::snapshot::{PortSnapshot, Snapshot, TableStats};

const PLACEMENTS: [&str; 5] = ["auto", "kernel", "user", "hybrid", "split"];
const LOSSES: [&str; 5] = [
    "rx_ring_full",
    "rx_no_buffer",
    "tx_ring_full",
    "tx_dropped",
    "reinject_failed",
];
const PORT_EVENTS: [&str; 2] = ["no_such_tx_queue", "preparsed"];

pub(super) fn add(page: &mut Page, snapshot: &Snapshot, table_stats: &TableStats) {
    let details = &snapshot.status.details;
    for (it, port) in snapshot.status.interfaces.iter().zip(&snapshot.ports) {
        interface(page, it, port, details);
        queues(page, &it.name, port);
        host_filters(page, &it.name, &snapshot.status.host_filters);
        counters(page, snapshot, port.index, it);
        for beneath in &it.ports {
            page.add(&PORT_ACTIVE, [&it.name, &beneath.name], beneath.active);
        }
    }
    for lower in &snapshot.lowers {
        // One that is an interface too has its losses under that name.
        let same = snapshot.ports.iter().position(|it| it.name == lower.name);
        let name = same.map_or(&lower.name, |at| &snapshot.status.interfaces[at].name);
        queues(page, name, lower);
        if same.is_none() {
            losses(page, name, lower, details);
        }
    }
    for (name, function) in snapshot.functions.iter() {
        // What a function in Rust counts itself belongs to no interface.
        for (counter, drops, value) in function.function.counters() {
            let metric = if drops { &DROPS } else { &EVENTS };
            page.add(metric, [&"", name, &counter], value);
        }
    }
    for (cpu, seconds) in &snapshot.workers {
        page.add(&WORKER_CPU, [cpu], Duration::from_secs_f64(*seconds));
    }
    page.add(&UNSAVED, [], snapshot.status.unsaved.len() as u64);
    page.add(&RELOAD_FAILURES, [], snapshot.status.reloads_failed);
    let fills = table_stats.with(|walks| {
        let stats = Stats {
            page: Some(&mut *page),
            ..snapshot.stats(walks)
        };
        gather(stats, &snapshot.functions)
    });
    tables(page, fills);
    for (function, resource) in crate::pressure::resources(&snapshot.functions) {
        let mut all = snapshot.status.pressure.iter();
        let has_it = all.any(|it| (&it.function, it.resource) == (&function, resource));
        page.add(&PRESSURE, [&function, &resource], has_it);
    }
}

fn interface(page: &mut Page, it: &InterfaceStatus, port: &PortSnapshot, details: &Details) {
    let name = &it.name;
    page.add(&INTERFACE_UP, [name], port.carrier);
    page.add(&INTERFACE_INFO, [name, &it.xdp, &it.sockets], 1);
    page.add(&MOVES, [name], port.moves);
    for placement in &PLACEMENTS {
        page.add(
            &REQUESTED,
            [name, placement],
            it.placed.placement == *placement,
        );
    }
    for placement in &PLACEMENTS[1..] {
        page.add(&ACTIVE, [name, placement], it.placed.active == *placement);
    }
    for (engine, status) in [("kernel", it.engines.kernel), ("user", it.engines.user)] {
        let all = status.verdicts;
        page.add(&PACKETS, [name, &engine, &"dropped"], all.dropped);
        page.add(&PACKETS, [name, &engine, &"passed"], all.passed);
        page.add(&PACKETS, [name, &engine, &"forwarded"], all.forwarded);
        page.add(&PACKETS, [name, &engine, &"via_linux"], all.via_linux);
    }
    for (reason, packets) in &port.faults {
        page.add(&DROPS, [name, &"ingress", reason], *packets);
    }
    losses(page, name, port, details);
}

fn host_filters(page: &mut Page, name: &String, all: &[HostFilter]) {
    let filters = all.iter().filter(|it| it.interfaces.contains(name));
    let by_linux = filters.clone().any(|it| !it.bypassed);
    page.add(&LINUX_FORWARDS, [name], by_linux);
    for it in filters {
        page.add(
            &HOST_FILTER,
            [name, &it.kind.word(), &it.name, &it.bypassed],
            1,
        );
    }
}

fn losses(page: &mut Page, name: &str, port: &PortSnapshot, details: &Details) {
    let key = |what| format!("{}.{what}", port.name);
    for reason in LOSSES {
        let packets = details.lost.get(&key(reason));
        page.add(&LOST, [&name, &reason], *packets.unwrap_or(&0));
    }
    for event in PORT_EVENTS {
        let count = details.events.get(&key(event));
        page.add(&EVENTS, [&name, &"", &event], *count.unwrap_or(&0));
    }
}

fn queues(page: &mut Page, name: &str, port: &PortSnapshot) {
    for (queue, (redirected, watchdog)) in port.queues.iter().enumerate() {
        page.add(&REDIRECTED, [&name, &queue], *redirected);
        page.add(&TAKEOVERS, [&name, &queue], watchdog.count);
        page.add(&TAKEN_OVER, [&name, &queue], watchdog.packets);
        page.add(&HOLDING, [&name, &queue], watchdog.holds);
    }
    for (queue, socket) in &port.sockets {
        for (reason, packets) in [
            ("rx_ring_full", socket.rx_ring_full),
            ("rx_no_buffer", socket.rx_dropped),
            ("rx_invalid", socket.rx_invalid),
            ("tx_dropped", socket.tx_dropped),
            ("tx_invalid", socket.tx_invalid),
        ] {
            page.add(&SOCKET_DROPS, [&name, queue, &reason], packets);
        }
        page.add(
            &SOCKET_EMPTY,
            [&name, queue, &"fill"],
            socket.fill_ring_empty,
        );
        page.add(&SOCKET_EMPTY, [&name, queue, &"tx"], socket.tx_ring_empty);
    }
}

/// Those of the functions, at one port.
fn counters(page: &mut Page, snapshot: &Snapshot, port: u16, interface: &InterfaceStatus) {
    let functions = snapshot.functions.iter();
    let instances =
        functions.map(|(name, it)| (&**name, &it.instance, interface.chain.contains(name)));
    for (function, instance, in_chain) in instances.chain([("egress", &snapshot.egress, true)]) {
        for Counter { name, drops, value } in instance.counters(port) {
            if in_chain || value > 0 {
                let metric = if drops { &DROPS } else { &EVENTS };
                page.add(metric, [&interface.name, &function, &name], value);
            }
        }
    }
}

fn tables(page: &mut Page, fills: Vec<Fill>) {
    for fill in fills {
        let labels: [&dyn Display; 2] = [&fill.function, &fill.table];
        page.add(&ENTRIES, labels, fill.entries);
        page.add(&MAX_ENTRIES, labels, fill.max_entries);
        if let Some(evicted) = fill.evicted {
            page.add(&EVICTIONS, labels, evicted);
        }
    }
}
