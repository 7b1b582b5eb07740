//! Real GTP-U, with sessions that are made to fit it.

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use pcap_parser::{Block, Linktype, PcapBlockOwned, PcapError};
use twinpath_lab::require_shared;
use twinpath_upf::plane::Settings;

use crate::build::*;
use crate::rig::{Fate::*, *};

/// Each with its time, which is zero in pcapng.
pub fn frames(file: &[u8]) -> Vec<(Duration, Vec<u8>)> {
    let mut reader = pcap_parser::create_reader(file.len() + 1, file).unwrap();
    // A Linux cooked header ends in the EtherType, and is two bytes longer than Ethernet's.
    let skip = |link| if link == Linktype::LINUX_SLL { 2 } else { 0 };
    let (mut frames, mut start) = (Vec::new(), 0);
    loop {
        match reader.next() {
            Ok((length, block)) => {
                match block {
                    PcapBlockOwned::LegacyHeader(header) => start = skip(header.network),
                    PcapBlockOwned::NG(Block::InterfaceDescription(i)) => start = skip(i.linktype),
                    PcapBlockOwned::Legacy(packet) => {
                        let time = Duration::from_secs(packet.ts_sec.into())
                            + Duration::from_micros(packet.ts_usec.into());
                        frames.push((time, packet.data[start..].to_vec()));
                    }
                    PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
                        let frame = &packet.data[start..packet.caplen as usize];
                        frames.push((Duration::ZERO, frame.to_vec()));
                    }
                    PcapBlockOwned::NG(_) => {}
                }
                reader.consume(length);
            }
            Err(PcapError::Eof) => return frames,
            Err(PcapError::Incomplete(_)) => reader.refill().unwrap(),
            Err(error) => panic!("{error:?}"),
        }
    }
}

pub fn addresses(packet: &SlicedPacket<'_>) -> (IpAddr, IpAddr) {
    match packet.net.as_ref().unwrap() {
        NetSlice::Ipv4(ip) => (
            ip.header().source_addr().into(),
            ip.header().destination_addr().into(),
        ),
        NetSlice::Ipv6(ip) => (
            ip.header().source_addr().into(),
            ip.header().destination_addr().into(),
        ),
        NetSlice::Arp(_) => unreachable!("it is IP"),
    }
}

/// Each G-PDU must unwrap as etherparse reads it, and its payload must wrap to the same again.
fn check(name: &str, expected: usize) {
    let file = fs::read(require_shared!(&format!("captures/{name}"))).unwrap();
    let mut pdus = Vec::new();
    for (_, frame) in frames(&file) {
        let Ok(sliced) = SlicedPacket::from_ethernet(&frame) else {
            continue;
        };
        match &sliced.transport {
            Some(TransportSlice::Udp(udp)) if udp.destination_port() == 2152 => {
                // One sender leaves bytes behind its message.
                let length = u16::from_be_bytes([udp.payload()[2], udp.payload()[3]]);
                let message = &udp.payload()[..8 + usize::from(length)];
                pdus.push((addresses(&sliced).1, Gtpu::parse(message), frame.clone()));
            }
            _ => {}
        }
    }
    assert_eq!(pdus.len(), expected);
    let mut n3: Vec<_> = pdus
        .iter()
        .map(|(receiver, ..)| *receiver)
        .chain([N3])
        .collect();
    n3.sort();
    n3.dedup();
    with(&Settings { n3, ..settings() }, |rig| {
        for (_, pdu, frame) in &pdus {
            let (source, destination) = addresses(&SlicedPacket::from_ip(&pdu.payload).unwrap());
            let qfi = pdu
                .extensions
                .first()
                .map(|(_, container)| container[1] & 0x3f);
            let mut rules = session_of(&[source], pdu.teid);
            rules.pdrs[UPLINK].qfis = qfi.map_or(0, |qfi| 1 << qfi);
            rig.install(&rules);
            assert_eq!(rig.send(frame), Plain(pdu.payload.clone()));
            rig.install(&session_of(&[destination], pdu.teid));
            assert_eq!(rig.down(&pdu.payload), Tunnel(downlink(&pdu.payload)));
        }
    });
}

#[test]
fn n3_with_containers() {
    check("n3_example.pcap", 92);
}

#[test]
fn ipv6_behind_two_vlan_tags() {
    check("ipv6_in_gtp.pcap", 2);
}

#[test]
fn free5gc() {
    check("free5gc.pcap", 2);
}
