//! Turns a snapshot into metrics. A counter is there from zero on, so `rate` sees its first rise.

use std::fmt::Display;
use std::time::Duration;

use twinpath_datapath::Counter;

use super::names::*;
use super::page::Page;
use crate::functions::Kind;
use crate::host_filters::HostFilter;
use crate::snapshot::{Fill, PortSnapshot, Snapshot};
use crate::status::{BalancerStatus, Details, InterfaceStatus};
use crate::upf::UpfStatus;

const PLACEMENTS: [&str; 5] = ["auto", "kernel", "user", "hybrid", "split"];
const LOSSES: [&str; 5] = [
    "rx_ring_full",
    "rx_no_buffer",
    "tx_ring_full",
    "tx_dropped",
    "reinject_failed",
];
const PORT_EVENTS: [&str; 2] = ["no_such_tx_queue", "preparsed"];

pub(super) fn add(page: &mut Page, snapshot: &Snapshot) {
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
        if let Kind::Rust(rust) = &function.kind {
            for (counter, drops, value) in rust.counters() {
                let metric = if drops { &DROPS } else { &EVENTS };
                page.add(metric, [&"", name, &counter], value);
            }
        }
    }
    for (cpu, seconds) in &snapshot.workers {
        page.add(&WORKER_CPU, [cpu], Duration::from_secs_f64(*seconds));
    }
    page.add(&UNSAVED, [], snapshot.status.unsaved.len() as u64);
    page.add(&RELOAD_FAILURES, [], snapshot.status.reloads_failed);
    tables(page, details);
    for (function, resource) in crate::pressure::resources(&snapshot.functions) {
        let mut all = snapshot.status.pressure.iter();
        let has_it = all.any(|it| (&it.function, it.resource) == (&function, resource));
        page.add(&PRESSURE, [&function, &resource], has_it);
    }
    for (name, status) in &details.balancers {
        balancer(page, name, status);
    }
    if let Some(status) = &details.upf {
        upf(page, status);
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

fn tables(page: &mut Page, details: &Details) {
    for fill in Fill::all(details) {
        let labels: [&dyn Display; 2] = [&fill.function, &fill.table];
        page.add(&ENTRIES, labels, fill.entries);
        page.add(&MAX_ENTRIES, labels, fill.max_entries);
        if let Some(evicted) = fill.evicted {
            page.add(&EVICTIONS, labels, evicted);
        }
    }
    for (name, firewall) in &details.firewalls {
        page.add(&RULES, [name], firewall.rules as u64);
        page.add(&ADDED_RULES, [name], firewall.added_rules as u64);
        page.add(&RULE_BYTES, [name], firewall.bytes as u64);
    }
    for (name, nat) in &details.nats {
        for it in &nat.addresses {
            for (protocol, used) in [("tcp", it.tcp), ("udp", it.udp), ("icmp", it.icmp)] {
                let labels: [&dyn Display; 3] = [name, &it.address, &protocol];
                page.add(&MAPPINGS, labels, used);
                page.add(&MAX_MAPPINGS, labels, u64::from(it.ports));
            }
        }
    }
}

fn balancer(page: &mut Page, name: &str, balancer: &BalancerStatus) {
    for it in &balancer.backends {
        let health = it.health.as_deref();
        let labels: [&dyn Display; 4] = [&name, &it.service, &it.protocol, &it.address];
        page.add(&BACKEND_SESSIONS, labels, it.sessions);
        page.add(&BACKEND_DRAINING, labels, it.draining);
        if let Some(health @ ("up" | "down")) = health {
            page.add(&BACKEND_UP, labels, health == "up");
        }
        let its = match it.draining {
            true => "draining",
            false => health.unwrap_or("up"),
        };
        for state in ["up", "down", "unknown", "draining"] {
            let labels: [&dyn Display; 4] = [&name, &it.service, &it.protocol, &state];
            page.add(&SERVICE_BACKENDS, labels, state == its);
        }
    }
}

fn upf(page: &mut Page, upf: &UpfStatus) {
    page.add(&UPF_PACKETS, [], upf.buffered_packets);
    page.add(&UPF_BYTES, [], upf.buffered_bytes);
    let silent_smfs = upf.smfs.iter().filter(|smf| !smf.reachable).count();
    for (protocol, all, silent) in [
        ("pfcp", upf.smfs.len() as u64, silent_smfs as u64),
        ("gtpu", upf.gtpu_peers, upf.silent_gtpu_peers),
    ] {
        page.add(
            &UPF_PEERS,
            [&protocol, &"answering"],
            all.saturating_sub(silent),
        );
        page.add(&UPF_PEERS, [&protocol, &"silent"], silent);
    }
    for (event, count) in &upf.counts {
        page.add(&UPF_EVENTS, [event], *count);
    }
}
