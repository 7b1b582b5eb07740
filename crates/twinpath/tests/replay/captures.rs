//! Real traffic, through a chain that is made from it.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use twinpath_lab::{require_program, require_shared};

use crate::folder::{Ended, Folder, Record};

const PROTOCOLS: [&str; 5] = ["ip", "tcp", "udp", "icmp", "icmpv6"];

fn captures(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().path());
    let is_capture = |path: &PathBuf| {
        path.extension()
            .is_some_and(|e| e == "pcap" || e == "pcapng")
    };
    let captures: Vec<_> = files.filter(is_capture).collect();
    assert!(!captures.is_empty());
    captures
}

/// The receiver, with the protocol and port if the packet shows them.
fn receiver(record: &Record) -> Option<(IpAddr, Option<(&'static str, u16)>)> {
    let packet = LaxSlicedPacket::from_ethernet(&record.data).ok()?;
    let address = match packet.net? {
        LaxNetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
        LaxNetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
        _ => return None,
    };
    let port = match packet.transport {
        Some(TransportSlice::Tcp(tcp)) => Some(("tcp", tcp.destination_port())),
        Some(TransportSlice::Udp(udp)) => Some(("udp", udp.destination_port())),
        _ => None,
    };
    Some((address, port))
}

/// A chain in which every receiver is a service. Gives it, and how many packets are for them.
fn balance_all(records: &[Record]) -> (String, u64) {
    let mut config = String::from("[dataplane]\nmax_sessions = 1000\n");
    config += "[[interface]]\nname = 'in0'\nchain = ['firewall', 'balancer']\n";
    let service = |record| {
        let (address, port) = receiver(record).filter(|(address, _)| !address.is_multicast())?;
        port.map(|(protocol, port)| (protocol, SocketAddr::new(address, port)))
    };
    let services: Vec<_> = records.iter().filter_map(service).collect();
    for (protocol, address) in BTreeSet::from_iter(&services) {
        let backends = match address.is_ipv4() {
            true => "'198.51.100.2:8080', '198.51.100.3'",
            false => "'[2001:db8::2]:8080', '2001:db8::3'",
        };
        config += &format!("[[balancer.service]]\naddress = '{address}'\n");
        config += &format!("protocol = '{protocol}'\nbackends = [{backends}]\n");
    }
    (config, services.len() as u64)
}

/// For each packet, what tshark says of each of its checksums, after reassembly: 1 is good.
fn checksums(tshark: &Path, capture: &Path) -> Vec<String> {
    let mut command = Command::new(tshark);
    command.arg("-nr").arg(capture).args(["-T", "fields"]);
    for protocol in &PROTOCOLS[..3] {
        command.args(["-o", &format!("{protocol}.check_checksum:TRUE")]);
    }
    for protocol in PROTOCOLS {
        command.args(["-e", &format!("{protocol}.checksum.status")]);
    }
    // What is inside a tunnel is found by its port, which a translation changes.
    let ended = Ended::of(command.args(["-E", "occurrence=f"]));
    assert_eq!(ended.status, 0, "{}", ended.errors);
    ended.output.lines().map(String::from).collect()
}

fn with_capture(capture: &Path) -> (Folder, Vec<Record>) {
    let folder = Folder::new("");
    folder.write("in.pcap", fs::read(capture).unwrap());
    let records = folder.records("in.pcap");
    (folder, records)
}

#[test]
fn the_engines_agree_on_every_capture() {
    for capture in captures(&require_shared!("captures")) {
        let (folder, records) = with_capture(&capture);
        let (balancing, _) = balance_all(&records);
        let (blocked, port) = records.iter().rev().find_map(receiver).unwrap();
        let rule = match port {
            Some((protocol, port)) => format!("drop {protocol} to {blocked} port {port}"),
            None => format!("drop to {blocked}"),
        };
        let matches = |to: &(IpAddr, _)| to.0 == blocked && (port.is_none() || to.1 == port);
        let matching = records.iter().filter_map(receiver).filter(matches).count() as u64;
        folder.write(
            "edge.toml",
            format!("{balancing}[firewall]\nrules = ['{rule}']\n"),
        );

        let replayed = folder.replay("");
        let [packets, dropped, ..] = replayed.verdicts();
        assert_eq!(packets, records.len() as u64, "{capture:?}");
        assert_eq!(
            replayed.report["drops"]["firewall.rule"], dropped,
            "{capture:?}"
        );
        // Fragments may match too, although they do not show it.
        assert!(dropped >= matching, "{capture:?}");
    }
}

#[test]
fn tshark_finds_every_checksum_as_good_as_it_was() {
    let tshark = require_program!("tshark");
    let mut good_and_changed = 0;
    for capture in captures(&require_shared!("captures")) {
        let (folder, records) = with_capture(&capture);
        let (config, for_services) = balance_all(&records);
        folder.write("edge.toml", config);

        let replayed = folder.replay("");
        let [_, dropped, _, forwarded] = replayed.verdicts();
        assert!(
            dropped == 0 && forwarded >= for_services,
            "{capture:?}: {}",
            replayed.report
        );
        let changed: Vec<_> = records
            .iter()
            .zip(&replayed.packets)
            .map(|(a, b)| a != b)
            .collect();
        assert_eq!(
            changed.iter().filter(|&&is| is).count() as u64,
            forwarded,
            "{capture:?}"
        );

        let [before, after] =
            [&capture, &folder.path("out.pcap")].map(|file| checksums(&tshark, file));
        assert_eq!(before, after, "{capture:?}");
        let is_good = |line: &String| line.split('\t').skip(1).any(|status| status == "1");
        good_and_changed += after
            .iter()
            .zip(changed)
            .filter(|&(line, is)| is && is_good(line))
            .count();
    }
    assert!(good_and_changed > 0);
}
