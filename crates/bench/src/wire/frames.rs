//! The bytes of the generator's frames, and the order in which flows take their turns.

use std::iter;
use std::net::Ipv4Addr;

use anyhow::Result;
use etherparse::PacketBuilder;
use twinpath_datapath::layout::{STAMP_MAGIC, STAMP_STRAY, STAMP_TIMED, sink_stamp};
use twinpath_lab::Mac;

use super::stream::{Fate, Stream, TUNNEL_BYTES};
use crate::gtpu;

const FCS: usize = 4;
const ETHERNET: usize = 14;
const IP_AND_UDP: usize = 28;
const TEID_AT: usize = ETHERNET + IP_AND_UDP + 4;
const STAMP: usize = size_of::<sink_stamp>();
/// The mix repeats after no fewer packets, so that a branch predictor does not learn it.
const SCHEDULE: usize = 1 << 14;

/// An endless sequence of frames.
pub(super) struct Frames {
    sources: Vec<Source>,
    /// Indices of `sources`, each as often as its weight says.
    schedule: Vec<u16>,
    turn: usize,
    sequence: u32,
}

struct Source {
    stream: Stream,
    /// A frame whose inner addresses, ports and checksums are zero.
    template: Vec<u8>,
    ip_at: usize,
    /// What the template's words add to the two checksums.
    ip_sum: u32,
    udp_sum: u32,
    flow: u32,
    /// It shares no factor with the number of flows, so each lap has each flow once.
    stride: u32,
}

impl Frames {
    /// `macs` has the source and the destination for each port.
    pub fn new(streams: &[Stream], macs: &[(Mac, Mac)]) -> Result<Self> {
        let mut sources = Vec::new();
        let mut schedule = Vec::new();
        for stream in streams.iter().filter(|stream| stream.weight > 0) {
            stream.check(macs.len())?;
            schedule.extend(iter::repeat_n(sources.len() as u16, stream.weight as usize));
            sources.push(Source::new(stream, macs[stream.port])?);
        }
        let mut schedule = schedule.repeat(SCHEDULE.div_ceil(schedule.len().max(1)));
        fastrand::Rng::with_seed(1).shuffle(&mut schedule);
        Ok(Self {
            sources,
            schedule,
            turn: 0,
            sequence: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// The stream and the flow of the next frame.
    #[inline]
    pub fn peek(&self) -> (&Stream, u32) {
        let source = &self.sources[usize::from(self.schedule[self.turn])];
        (&source.stream, source.flow)
    }

    /// Writes the next frame to the start of `room`, and gives its length.
    #[inline]
    pub fn write(&mut self, room: &mut [u8], trial: u8, sent_ns: Option<u32>) -> usize {
        let (index, count) = (self.schedule[self.turn], self.sources.len() as u64);
        self.turn += 1;
        if self.turn == self.schedule.len() {
            self.turn = 0;
        }
        self.sequence = self.sequence.wrapping_add(1);
        let source = &mut self.sources[usize::from(index)];
        let stray = match source.stream.fate {
            Fate::Pass => 0,
            Fate::Drop | Fate::Local => STAMP_STRAY,
        };
        let flow = u64::from(source.flow) * count + u64::from(index);
        let stamp = sink_stamp {
            magic: STAMP_MAGIC,
            trial,
            flags: (stray | sent_ns.map_or(0, |_| STAMP_TIMED)) as u8,
            flow: flow.min(u16::MAX.into()) as u16,
            sequence: self.sequence,
            sent_ns: sent_ns.unwrap_or(0),
        };
        source.write(&mut room[..source.template.len()], &stamp);
        source.template.len()
    }
}

impl Source {
    fn new(stream: &Stream, (from, to): (Mac, Mac)) -> Result<Self> {
        let ip_at = ETHERNET + stream.tunnel.map_or(0, |_| TUNNEL_BYTES);
        let payload = vec![0; stream.size - FCS - ip_at - IP_AND_UDP];
        let frame = |source: Ipv4Addr, destination: Ipv4Addr, port, payload: &[u8]| {
            let mut frame = Vec::new();
            PacketBuilder::ethernet2(from, to)
                .ipv4(source.octets(), destination.octets(), 64)
                .udp(port, port)
                .write(&mut frame, payload)?;
            frame[ETHERNET + 26..][..2].fill(0);
            anyhow::Ok(frame)
        };
        let mut template = frame(Ipv4Addr::UNSPECIFIED, Ipv4Addr::UNSPECIFIED, 0, &payload)?;
        if let Some(tunnel) = stream.tunnel {
            let message = gtpu::uplink(0, tunnel.qfi, &template[ETHERNET..]);
            template = frame(tunnel.source, tunnel.destination, gtpu::PORT, &message)?;
        }
        template[ip_at + 10..][..2].fill(0);

        let flows = stream.flows;
        let golden = (f64::from(flows) * 0.618) as u32;
        let stride = (golden..flows).find(|&stride| gcd(stride, flows) == 1);
        Ok(Self {
            ip_sum: sum(&template[ip_at..][..20]),
            // The protocol, and the length in both the pseudo-header and the header.
            udp_sum: 17 + 2 * (8 + payload.len() as u32),
            stream: stream.clone(),
            template,
            ip_at,
            flow: 0,
            stride: stride.unwrap_or(1),
        })
    }

    #[inline]
    fn write(&mut self, frame: &mut [u8], stamp: &sink_stamp) {
        frame.copy_from_slice(&self.template);
        if let Some(tunnel) = &self.stream.tunnel {
            let teid = tunnel.teid.wrapping_add(self.flow);
            frame[TEID_AT..][..4].copy_from_slice(&teid.to_be_bytes());
        }
        let stamp = bytemuck::bytes_of(stamp);
        let stamp_at = frame.len() - STAMP;
        frame[stamp_at..].copy_from_slice(stamp);

        let (source, destination) = self.stream.flow(self.flow);
        let (from, to) = (source.ip().to_bits(), destination.ip().to_bits());
        let addresses = (from >> 16) + (from & 0xffff) + (to >> 16) + (to & 0xffff);
        let ports = u32::from(source.port()) + u32::from(destination.port());
        // RFC 1071 2 (B): at an odd offset, the bytes of a sum change places.
        let stamped = fold(sum(stamp)).rotate_left(8 * (stamp_at as u32 % 2));
        let udp = !fold(self.udp_sum + addresses + ports + u32::from(stamped));

        let ip = &mut frame[self.ip_at..][..IP_AND_UDP];
        ip[10..12].copy_from_slice(&(!fold(self.ip_sum + addresses)).to_be_bytes());
        ip[12..16].copy_from_slice(&from.to_be_bytes());
        ip[16..20].copy_from_slice(&to.to_be_bytes());
        ip[20..22].copy_from_slice(&source.port().to_be_bytes());
        ip[22..24].copy_from_slice(&destination.port().to_be_bytes());
        ip[26..28].copy_from_slice(&if udp == 0 {
            [0xff; 2]
        } else {
            udp.to_be_bytes()
        });

        let left = self.stream.flows - self.stride;
        self.flow = match self.flow.checked_sub(left) {
            Some(wrapped) => wrapped,
            None => self.flow + self.stride,
        };
    }
}

#[inline]
fn sum(bytes: &[u8]) -> u32 {
    let (mut sum, mut at) = (0, 0);
    while at + 1 < bytes.len() {
        sum += (bytes[at] as u32) << 8 | bytes[at + 1] as u32;
        at += 2;
    }
    sum
}

#[inline]
fn fold(sum: u32) -> u16 {
    let sum = (sum >> 16) + (sum & 0xffff);
    ((sum >> 16) + (sum & 0xffff)) as u16
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use etherparse::{Ipv4Header, UdpHeader};

    use super::*;
    use crate::wire::Tunnel;

    const MACS: [(Mac, Mac); 1] = [([2; 6], [4; 6])];

    /// The source and the payload of a packet whose lengths and checksums are right.
    fn checked(packet: &[u8]) -> (([u8; 4], u16), &[u8]) {
        let (ip, rest) = Ipv4Header::from_slice(packet).unwrap();
        let (udp, payload) = UdpHeader::from_slice(rest).unwrap();
        assert_eq!(usize::from(ip.total_len), packet.len());
        assert_eq!(ip.header_checksum, ip.calc_header_checksum());
        if udp.destination_port != gtpu::PORT {
            assert_eq!(udp.checksum, udp.calc_checksum_ipv4(&ip, payload).unwrap());
        }
        ((ip.source, udp.source_port), payload)
    }

    #[test]
    fn each_lap_has_each_flow_once_with_right_checksums() -> Result<()> {
        for (size, flows) in [(64, 1), (64, 2), (65, 1000), (1518, 12), (1517, 77)] {
            let stream = Stream {
                size,
                flows,
                addresses: 10,
                ..Stream::new(Fate::Pass)
            };
            let mut frames = Frames::new(&[stream], &MACS)?;
            let mut room = [0xaa; 2048];
            let sources: HashSet<_> = (0..flows)
                .map(|at| {
                    assert_eq!(frames.write(&mut room, 7, Some(at * 99_991)), size - FCS);
                    checked(&room[ETHERNET..size - FCS]).0
                })
                .collect();
            assert_eq!(sources.len(), flows as usize);
        }
        Ok(())
    }

    #[test]
    fn each_flow_has_its_own_tunnel() -> Result<()> {
        let stream = Stream {
            size: 512,
            flows: 9,
            tunnel: Some(Tunnel {
                source: Ipv4Addr::new(192, 0, 2, 2),
                destination: Ipv4Addr::new(192, 0, 2, 1),
                teid: 100,
                qfi: 9,
            }),
            ..Stream::new(Fate::Pass)
        };
        let (mut frames, mut room) = (Frames::new(&[stream], &MACS)?, [0; 2048]);
        for _ in 0..9 {
            let len = frames.write(&mut room, 0, None);
            let message = checked(&room[ETHERNET..len]).1;
            let Some((teid, gtpu::Downlink::Packet(inner))) = gtpu::read(message) else {
                panic!("no G-PDU");
            };
            assert_eq!(checked(inner).0.0, [198, 18, 0, (teid - 100) as u8]);
        }
        Ok(())
    }

    #[test]
    fn streams_mix_by_their_weights() -> Result<()> {
        let streams = [(Fate::Pass, 1), (Fate::Drop, 3), (Fate::Local, 0)];
        let streams = streams.map(|(fate, weight)| Stream {
            weight,
            ..Stream::new(fate)
        });
        let mut frames = Frames::new(&streams, &MACS)?;
        let mut counts = [0; 3];
        for _ in 0..SCHEDULE {
            counts[frames.peek().0.fate as usize] += 1;
            frames.write(&mut [0; 64], 0, None);
        }
        assert_eq!(counts, [SCHEDULE / 4, SCHEDULE / 4 * 3, 0]);
        Ok(())
    }
}
