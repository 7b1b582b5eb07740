//! Real traffic, read by another parser than the data path's.

use std::collections::HashMap;
use std::fs;
use std::net::IpAddr;

use etherparse::{Ipv6ExtensionSlice, NetSlice, SlicedPacket};
use fastrand::Rng;
use ipnet::IpNet;
use pcap_parser::{Block, Linktype, PcapBlockOwned, PcapError};
use twinpath_rules::rule::{Action, Endpoint, Protocol, Rule};

use crate::generate;
use crate::harness::{Case, check};
use crate::model::{Header, Packet, SCTP, TCP, UDP, icmp_for};

fn frames(file: &[u8]) -> Vec<Vec<u8>> {
    let mut reader = pcap_parser::create_reader(file.len() + 1, file).unwrap();
    let (mut frames, mut link) = (Vec::new(), Linktype::ETHERNET);
    loop {
        let (length, block) = match reader.next() {
            Ok(next) => next,
            Err(PcapError::Eof) => return frames,
            Err(PcapError::Incomplete(_)) => {
                reader.refill().unwrap();
                continue;
            }
            Err(error) => panic!("{error:?}"),
        };
        // A Linux cooked header ends in the EtherType, and is two bytes longer than Ethernet's.
        let skip = if link == Linktype::LINUX_SLL { 2 } else { 0 };
        match block {
            PcapBlockOwned::LegacyHeader(header) => link = header.network,
            PcapBlockOwned::NG(Block::InterfaceDescription(interface)) => link = interface.linktype,
            PcapBlockOwned::Legacy(packet) => frames.push(packet.data[skip..].to_vec()),
            PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
                frames.push(packet.data[skip..packet.caplen as usize].to_vec());
            }
            PcapBlockOwned::NG(_) => {}
        }
        reader.consume(length);
    }
}

/// The headers of first fragments, by addresses and id.
type Firsts = HashMap<(IpAddr, IpAddr, u32), Header>;

fn dissect(frame: &[u8], firsts: &mut Firsts) -> Option<Packet> {
    let net = SlicedPacket::from_ethernet(frame).unwrap().net?;
    let payload = net.ip_payload_ref()?;
    let (source, destination, protocol, fragment): (IpAddr, IpAddr, u8, _) = match &net {
        NetSlice::Ipv4(ip) => {
            let ip = ip.header();
            let fragment = (ip.identification().into(), ip.fragments_offset().value());
            // AH is looked through only where it is an extension header.
            (
                ip.source_addr().into(),
                ip.destination_addr().into(),
                ip.protocol().0,
                fragment,
            )
        }
        NetSlice::Ipv6(ip) => {
            let fragment = ip
                .extensions()
                .clone()
                .into_iter()
                .find_map(|header| match header {
                    Ipv6ExtensionSlice::Fragment(f) => {
                        Some((f.identification(), f.fragment_offset().value()))
                    }
                    _ => None,
                });
            let (source, destination) = (ip.header().source_addr(), ip.header().destination_addr());
            (
                source.into(),
                destination.into(),
                payload.ip_number.0,
                fragment.unwrap_or_default(),
            )
        }
        NetSlice::Arp(_) => return None,
    };

    let (id, offset) = fragment;
    let port = |at: usize| u16::from_be_bytes([payload.payload[at], payload.payload[at + 1]]);
    let header = match protocol {
        _ if offset > 0 => *firsts
            .get(&(source, destination, id))
            .unwrap_or(&Header::Unknown),
        TCP | UDP | SCTP => Header::Ports(port(0), port(2)),
        _ if protocol == icmp_for(source) => Header::Icmp(payload.payload[0]),
        _ => Header::Unknown,
    };
    if payload.fragmented && offset == 0 {
        firsts.insert((source, destination, id), header);
    }
    Some(Packet {
        source,
        destination,
        protocol,
        header,
    })
}

/// A rule that matches `packet`, of any kind.
fn rule_for(rng: &mut Rng, packet: &Packet) -> Rule {
    let exact = generate::exact_for(rng, packet);
    let mut rule = exact.unwrap_or(Rule {
        action: if rng.bool() {
            Action::Allow
        } else {
            Action::Drop
        },
        protocol: Protocol::Number(packet.protocol),
        from: Endpoint {
            net: Some(packet.source.into()),
            ports: None,
        },
        to: Endpoint {
            net: Some(packet.destination.into()),
            ports: None,
        },
        icmp_type: None,
        established: false,
    });
    if rng.u8(..3) == 0 {
        return rule;
    }
    for end in [&mut rule.from, &mut rule.to] {
        let shorter = |net: IpNet| IpNet::new(net.addr(), net.prefix_len() - rng.u8(..9)).unwrap();
        end.net = end
            .net
            .map(shorter)
            .map(|net| net.trunc())
            .filter(|_| rng.bool());
        end.ports = end.ports.filter(|_| rng.bool());
    }
    Rule {
        protocol: if rng.bool() {
            Protocol::Any
        } else {
            rule.protocol
        },
        ..rule
    }
}

#[test]
fn captures_agree_with_the_model() {
    let folder = twinpath_lab::require_shared!("captures");
    let mut paths: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().path())
        .collect();
    paths.retain(|path| {
        path.extension()
            .is_some_and(|ext| ext == "pcap" || ext == "pcapng")
    });
    paths.sort();
    assert!(!paths.is_empty());

    let mut rng = Rng::with_seed(20);
    for path in paths {
        let frames = frames(&fs::read(&path).unwrap());
        let mut firsts = Firsts::new();
        let packets: Vec<_> = frames
            .iter()
            .map(|frame| dissect(frame, &mut firsts))
            .collect();
        let ip: Vec<_> = packets.iter().flatten().collect();
        for (default, count) in [(Action::Allow, 4), (Action::Drop, 30)] {
            let mut rules = generate::rules(&mut rng, generate::anything, 100, 50);
            for _ in 0..count {
                let packet = ip[rng.usize(..ip.len())];
                rules.push(rule_for(&mut rng, packet));
            }
            rng.shuffle(&mut rules);
            let cases = frames
                .iter()
                .zip(&packets)
                .map(|(frame, packet)| match packet {
                    Some(packet) => Case::new(&rules, *packet, frame.clone()),
                    None => Case {
                        frame: frame.clone(),
                        packet: None,
                        first_match: None,
                    },
                });
            let cases: Vec<_> = cases.collect();
            assert!(cases.iter().any(|case| case.first_match.is_some()));
            check(&path.to_string_lossy(), default, &rules, &cases);
        }
    }
}
