//! NAT. The requirements that tests name are those of RFC 4787, 5382 and 5508.

mod ageing;
mod allocation;
mod fairness;
mod fragments;
mod generated;
mod icmp;
mod mapping;
mod stress;
mod unmapped;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::{Deref, DerefMut};

use twinpath_datapath::{Flow, Verdict, seconds};
use twinpath_nat::tables::{Forward, Nat, Settings, Tables};

use crate::frames::*;
use crate::network::Version::V4;
use crate::network::{BACKENDS, CLIENTS};
use crate::twin::{Plan, Twin};

const ICMP: u8 = 1;
const POOL: [Ipv4Addr; 2] = [Ipv4Addr::new(203, 0, 113, 1), Ipv4Addr::new(203, 0, 113, 2)];

fn v4(address: SocketAddr) -> SocketAddrV4 {
    match address {
        SocketAddr::V4(address) => address,
        SocketAddr::V6(_) => panic!("NAT is for IPv4"),
    }
}

fn inside(host: u8, port: u16) -> SocketAddr {
    (V4.host(BACKENDS, host), port).into()
}

fn remote(host: u8, port: u16) -> SocketAddr {
    (V4.host(CLIENTS, host), port).into()
}

/// With one address.
pub fn settings() -> Settings {
    let inside = V4.network(BACKENDS).to_string().parse().unwrap();
    Settings::new(vec![inside], vec![POOL[0]])
}

fn forward(protocol: u8, port: u16, to: SocketAddr) -> Forward {
    Forward {
        protocol,
        outside: SocketAddrV4::new(POOL[0], port),
        inside: v4(to),
    }
}

/// A packet of `flow`. For ICMP it is an echo request, or with `SYN | ACK` the reply.
fn packet(flow: Flow, flags: u8) -> Ip {
    if (flow.protocol, flags) == (TCP, RST) {
        return reset_after_data(flow);
    } else if flow.protocol != ICMP {
        return segment(flow, flags, PAYLOAD);
    }
    let (kind, asker) = match flags == SYN | ACK {
        true => (0, flow.dst),
        false => (8, flow.src),
    };
    let value = u32::from(asker.port()) << 16 | 7;
    icmp(flow.src.ip(), flow.dst.ip(), [kind, 0], value, &[9; 99])
}

/// The source of a frame that [`packet`] could have made, without a SYN and an ACK.
fn source_of(frame: &[u8]) -> SocketAddr {
    let ip = &frame[L3..];
    let port = if ip[9] == ICMP { 24 } else { 20 };
    let address = IpAddr::from(<[u8; 4]>::try_from(&ip[12..16]).unwrap());
    (address, u16::from_be_bytes([ip[port], ip[port + 1]])).into()
}

/// A NAT in each engine, on a host that has none of its addresses.
struct Rig {
    twin: Twin,
    nats: Vec<Nat>,
}

impl Deref for Rig {
    type Target = Twin;

    fn deref(&self) -> &Twin {
        &self.twin
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Twin {
        &mut self.twin
    }
}

impl Rig {
    fn new(settings: Settings) -> Self {
        Self::on(Plan::of([]), settings)
    }

    fn on(plan: Plan, settings: Settings) -> Self {
        let mut rig = Self {
            twin: plan.start(),
            nats: Vec::new(),
        };
        rig.reload(settings);
        rig
    }

    /// Gives the number of sessions that it ended.
    fn reload(&mut self, settings: Settings) -> usize {
        let mut old = std::mem::take(&mut self.nats).into_iter();
        self.twin.set_chain(|side| {
            let capacity = side.sessions.capacity() as u32;
            let tables = match old.next() {
                Some(old) => old.tables().clone(),
                None => Tables::new(&side.dataplane, capacity).unwrap(),
            };
            let nat = Nat::compile(&side.dataplane, settings.clone(), &["eth0"], tables).unwrap();
            nat.set_host(&BTreeSet::new(), &BTreeSet::new());
            let chain = vec![nat.instance().clone()];
            self.nats.push(nat);
            chain
        });
        self.ask(Nat::end_stale)
    }

    /// What the NAT of every engine answers now.
    #[track_caller]
    fn ask<T: PartialEq + std::fmt::Debug>(&self, ask: impl Fn(&Nat, u32) -> T) -> T {
        let mut nats = self.nats.iter();
        self.agreed(|_| ask(nats.next().unwrap(), seconds(self.now_ns)))
    }

    fn mappings(&self) -> usize {
        self.ask(|nat, now| nat.tables().mappings.entries(now).count())
    }

    fn sessions(&self) -> usize {
        self.ask(|nat, now| nat.tables().sessions.entries(now).count())
    }

    /// Sends a packet out, and gives its flow as the outside sees it, unless it is dropped.
    #[track_caller]
    fn try_out(&mut self, flow: Flow, flags: u8) -> Option<Flow> {
        let (verdict, frame) = self.send_frame(packet(flow, flags).frame());
        if verdict == Verdict::Drop {
            return None;
        }
        let src = source_of(&frame);
        let seen = Flow { src, ..flow };
        assert!(POOL.contains(v4(src).ip()), "{flow:?} left as {seen:?}");
        assert_eq!(
            (verdict, frame),
            (Verdict::Bounce, packet(seen, flags).frame())
        );
        Some(seen)
    }

    #[track_caller]
    fn open(&mut self, flow: Flow) -> Flow {
        self.try_out(flow, SYN).expect("a mapping")
    }

    /// Checks that a packet of `flow` leaves as one of `seen`.
    #[track_caller]
    fn out(&mut self, flow: Flow, seen: Flow, flags: u8) {
        self.translates(&packet(flow, flags), &packet(seen, flags));
    }

    /// Checks that a reply to `seen` arrives as one to `flow`.
    #[track_caller]
    fn back(&mut self, flow: Flow, seen: Flow, flags: u8) {
        self.out(seen.reverse(), flow.reverse(), flags);
    }

    /// Opens `flow`, and has it answered.
    #[track_caller]
    fn connect(&mut self, flow: Flow) -> Flow {
        let seen = self.open(flow);
        self.back(flow, seen, SYN | ACK);
        self.out(flow, seen, ACK);
        seen
    }
}
