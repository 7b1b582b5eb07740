//! Generated conversations between made-up hosts behind the client and behind the servers.
//!
//! Those two namespaces only answer for their own addresses, as gateways. The test plays every
//! host, and answers what really came out, as it cannot know the ports that NAT will choose.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use etherparse::IpNumber;
use twinpath_lab::{Mac, PacketPort};

use super::packets::{ACK, Datagram, Reassembler, SYN};
use crate::fixture::*;

/// Behind the client.
pub const INSIDE: Subnet = ["198.18.1.", "2001:db8:a::"];
/// Behind the servers.
pub const OUTSIDE: Subnet = ["198.18.2.", "2001:db8:b::"];
/// Behind the client, for the packets that mark the end of a burst. Nothing is to touch them.
pub const MARKERS: Subnet = ["198.18.3.", "2001:db8:c::"];
/// Service addresses, and the pool.
pub const PUBLIC: Subnet = ["203.0.113.", "2001:db8:d::"];
const UNROUTED: Subnet = ["198.18.9.", "2001:db8:e::"];
/// The numbers of the hosts, on either side, and of the services.
pub const HOSTS: [u8; 6] = [11, 12, 13, 14, 15, 16];
/// An IPsec policy may cover a packet for these only once its source is translated. Twinpath drops
/// that at once, where Linux would first report the end of its TTL.
const COVERED_LATE: [u8; 2] = [13, 14];
/// Any filter may go by the last two.
pub const PORTS: [u16; 4] = [80, 443, 7001, 7002];
const MARKER_PORT: u16 = 9;
const FLOWS: u16 = 200;
/// Fewer than Linux keeps for a neighbour while it resolves it.
const BURST: usize = 8;
pub const CLIENT: usize = 0;
pub const SERVERS: usize = 1;

pub fn address(subnet: Subnet, family: usize, number: u8) -> IpAddr {
    format!("{}{number}", subnet[family]).parse().unwrap()
}

pub fn prefixes([v4, v6]: Subnet) -> [String; 2] {
    [format!("{v4}0/24"), format!("{v6}/64")]
}

/// What the conversations of one run are like.
#[derive(Clone, Copy)]
pub struct Script {
    /// Seeds them. Those of two runs have no port in common.
    pub run: u16,
    /// TCP and UDP are for [`PUBLIC`] addresses.
    pub services: bool,
    /// Fragments may be for a port that is filtered.
    pub filtered_fragments: bool,
    /// The host forgets its neighbours before each burst.
    pub cold: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Plot {
    /// Two requests, each answered.
    Exchange,
    Fragmented,
    /// The request is answered with an ICMP error.
    Refused,
    /// Its TTL ends at the host.
    Expiring,
    /// Nobody answers these two.
    Forged,
    Unsolicited,
}

struct Flow {
    /// Fills its payloads, and is its first packet's source port.
    number: u16,
    plot: Plot,
    protocol: IpNumber,
    /// The side that it begins on, and the ends of its next packet there.
    side: usize,
    ends: (SocketAddr, SocketAddr),
}

impl Flow {
    fn generate(script: Script, number: u16, random: &mut fastrand::Rng) -> Self {
        use Plot::*;
        let plots = [
            Exchange,
            Exchange,
            Exchange,
            Fragmented,
            Refused,
            Expiring,
            Forged,
            Unsolicited,
        ];
        let plot = random.choice(plots).unwrap();
        let protocol = match plot {
            Refused => IpNumber::UDP,
            Fragmented => random.choice([IpNumber::UDP, IpNumber::ICMP]).unwrap(),
            _ => (random.choice([IpNumber::TCP, IpNumber::UDP, IpNumber::ICMP])).unwrap(),
        };
        let far = match script.services && protocol != IpNumber::ICMP {
            true => PUBLIC,
            false => OUTSIDE,
        };
        let (side, from, to) = match plot {
            Forged => {
                let lies = [(CLIENT, OUTSIDE), (CLIENT, UNROUTED), (SERVERS, UNROUTED)];
                let (side, from) = random.choice(lies).unwrap();
                (side, from, [far, INSIDE][side])
            }
            Unsolicited => (SERVERS, OUTSIDE, INSIDE),
            _ => (CLIENT, INSIDE, far),
        };
        let ports = match plot == Fragmented && !script.filtered_fragments {
            true => &PORTS[..2],
            false => &PORTS,
        };
        let (family, port) = (random.usize(..3) / 2, *random.choice(ports).unwrap());
        let mut hosts = Vec::from(HOSTS);
        let from = address(from, family, *random.choice(&hosts).unwrap());
        hosts.retain(|it| plot != Expiring || !COVERED_LATE.contains(it));
        let to = address(to, family, *random.choice(&hosts).unwrap());
        Self {
            number,
            plot,
            protocol,
            side,
            ends: ((from, number).into(), (to, port).into()),
        }
    }

    /// Its packet of this round, which answers `heard` after the first.
    fn packet(&self, round: u32, heard: Option<&Datagram>) -> Option<Datagram> {
        let (from, to) = match (self.plot, heard) {
            (_, None) => self.ends,
            (Plot::Refused, Some(heard)) => return Some(heard.refusal()),
            (Plot::Exchange | Plot::Fragmented, Some(heard)) => (heard.ends().1, heard.ends().0),
            _ => return None,
        };
        let words = if self.plot == Plot::Fragmented {
            1200
        } else {
            10
        };
        let payload = self.number.to_be_bytes().repeat(words);
        let first = u32::from(self.number) << 16;
        let mut packet = match (self.protocol, round) {
            (IpNumber::UDP, _) => Datagram::udp(from, to, &payload),
            (IpNumber::TCP, 0) => Datagram::tcp(from, to, [first, 0], SYN, &[]),
            (IpNumber::TCP, 1) => Datagram::tcp(from, to, [first, first + 1], SYN | ACK, &[]),
            (IpNumber::TCP, _) => Datagram::tcp(from, to, [first + 1; 2], ACK, &payload),
            _ => Datagram::echo(from.ip(), to.ip(), from.port(), round % 2 == 1, &payload),
        };
        if self.plot == Plot::Expiring {
            packet.ttl = 1;
        }
        Some(packet)
    }

    fn has(&self, packet: &Datagram) -> bool {
        let at = match packet.protocol {
            IpNumber::TCP => 4,
            _ => packet.body.len() - 2,
        };
        packet.quoted().is_none() && packet.word(at) == self.number
    }
}

/// Both cables of a host.
pub struct Stage {
    pub net: Network,
    ports: [PacketPort; 2],
    macs: [[Mac; 2]; 2],
    reassemblers: [Reassembler; 2],
    sent: u16,
    /// What has come out, with its side.
    pub heard: Vec<(usize, Datagram)>,
    /// The sides and flows of the fragments that have come out, whether or not the rest has.
    fragments: BTreeSet<(usize, u16)>,
}

impl Stage {
    pub fn new() -> Result<Self> {
        let net = Network::new()?;
        for (subnet, via) in [(INSIDE, FRONT), (MARKERS, FRONT), (OUTSIDE, BACK)] {
            let [v4, v6] = prefixes(subnet);
            add_routes(&net.host, [&v4, &v6], via, 2)?;
        }
        for gateway in [&net.client, &net.servers] {
            gateway.set_sysctl("net.ipv4.ip_forward", "0")?;
        }
        net.host.set_sysctl("net.ipv4.icmp_ratemask", "0")?;
        net.host.set_sysctl("net.ipv6.icmp.ratelimit", "0")?;
        Ok(Self {
            ports: [net.client_link.port()?, net.server_link.port()?],
            macs: [
                [net.in0.mac(), net.client_link.mac()],
                [net.out0.mac(), net.server_link.mac()],
            ],
            reassemblers: Default::default(),
            sent: 0,
            heard: Vec::new(),
            fragments: BTreeSet::new(),
            net,
        })
    }

    pub fn send(&mut self, side: usize, packet: &Datagram) -> Result<()> {
        self.sent += 1;
        let frames = packet.frames(self.macs[side], self.sent);
        frames.iter().try_for_each(|it| self.ports[side].send(it))
    }

    /// Sends a marker of each family each way, and takes in all that comes out before them.
    pub fn settle(&mut self) -> Result<()> {
        for (side, family) in [(CLIENT, 0), (CLIENT, 1), (SERVERS, 0), (SERVERS, 1)] {
            let ends = [MARKERS, OUTSIDE].map(|it| (address(it, family, 1), MARKER_PORT).into());
            let marker = Datagram::udp(ends[side], ends[1 - side], b"marker");
            self.send(side, &marker)?;
            let out = 1 - side;
            loop {
                let frame = self.ports[out].recv(PATIENCE)?;
                let frame = frame.context("a marker was lost")?;
                let (packet, is_fragment) = self.reassemblers[out].add(&frame);
                if let Some(&number) = frame.last_chunk().filter(|_| is_fragment) {
                    self.fragments.insert((out, u16::from_be_bytes(number)));
                }
                match packet {
                    Some(it) if it.body == marker.body => break,
                    // Neighbour discovery and multicast listeners.
                    Some(it) if it.protocol == IpNumber::IPV6_ICMP && it.body[0] > 129 => {}
                    packet => self.heard.extend(packet.map(|it| (out, it))),
                }
            }
        }
        Ok(())
    }

    /// Gives a sorted line for each datagram that has come out of the host. `catch_up` returns
    /// once the forwarder knows the host's neighbours as they are.
    pub fn play(
        &mut self,
        script: Script,
        pool: &[IpAddr],
        catch_up: impl Fn() -> Result<()>,
    ) -> Result<Vec<String>> {
        let mut random = fastrand::Rng::with_seed(script.run.into());
        let numbers = (0..FLOWS).map(|at| 32_000 + script.run * FLOWS + at);
        let flows = Vec::from_iter(numbers.map(|it| Flow::generate(script, it, &mut random)));
        self.settle()?;
        catch_up()?;
        let mut all = Vec::new();
        for round in 0..4 {
            let last = std::mem::take(&mut self.heard);
            let packets = flows.iter().filter_map(|flow| {
                let heard = last.iter().find(|(_, packet)| flow.has(packet));
                match heard {
                    _ if round == 0 => Some((flow.side, flow.packet(round, None)?)),
                    Some((side, heard)) => Some((*side, flow.packet(round, Some(heard))?)),
                    None => None,
                }
            });
            for burst in Vec::from_iter(packets).chunks(BURST) {
                if script.cold {
                    self.net.in0.flush_neighbours()?;
                    self.net.out0.flush_neighbours()?;
                    catch_up()?;
                }
                (burst.iter()).try_for_each(|(side, packet)| self.send(*side, packet))?;
                self.settle()?;
            }
            // The fast path and the slow one may overtake each other.
            std::thread::sleep(twinpath_lab::scaled(Duration::from_millis(30)));
            self.settle()?;
            all.extend(last);
        }
        all.append(&mut self.heard);
        let place = |side: usize| ["in0", "out0"][side];
        let whole =
            (all.iter()).map(|(side, it)| format!("{}: {}", place(*side), it.describe(pool)));
        let fragments = std::mem::take(&mut self.fragments).into_iter();
        let fragments = fragments.map(|(side, it)| format!("{}: fragments of {it}", place(side)));
        let mut lines = Vec::from_iter(whole.chain(fragments));
        lines.sort();
        Ok(lines)
    }
}
