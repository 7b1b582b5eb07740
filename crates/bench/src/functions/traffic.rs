//! The flows, and the packets that stand for them.

use std::net::{Ipv4Addr, SocketAddrV4};

use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder, PacketBuilderStep};
use fastrand::Rng;
use twinpath_datapath::layout::{baseline_key, bench_fields};

use super::network::MAC;

/// Too long for a branch predictor to learn.
const LEAST_SEQUENCE: usize = 1 << 16;
/// Makes a frame of 64 bytes with its check sequence.
const PAYLOAD: [u8; 18] = [0; 18];
const TTL: u8 = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Flow {
    pub src: SocketAddrV4,
    pub dst: SocketAddrV4,
}

/// One that a router forwards from and to, and that is not on its own link.
pub(super) fn random_endpoint(rng: &mut Rng) -> SocketAddrV4 {
    loop {
        let address = Ipv4Addr::from(rng.u32(1 << 24..224 << 24));
        if !(address.is_loopback() || address.is_link_local() || address.is_documentation()) {
            return SocketAddrV4::new(address, rng.u16(1..));
        }
    }
}

/// The frame that each flow's fields are written into. Nothing checks its UDP checksum, which is
/// there to be updated.
pub(super) fn frame() -> Vec<u8> {
    frame_with(PAYLOAD.len())
}

pub(super) fn frame_with(payload: usize) -> Vec<u8> {
    let any = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 1);
    Flow { src: any, dst: any }.frame(&vec![0; payload])
}

impl Flow {
    /// The start of a frame to the first port.
    pub fn headers(&self) -> PacketBuilderStep<IpHeaders> {
        let (src, dst) = (self.src.ip().octets(), self.dst.ip().octets());
        PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], MAC).ipv4(src, dst, TTL)
    }

    pub fn frame(&self, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        (self.headers().udp(self.src.port(), self.dst.port()))
            .write(&mut frame, payload)
            .expect("a small packet, into memory");
        frame
    }

    /// With 96 random bits, two of them are never equal.
    pub fn random(rng: &mut Rng) -> Self {
        Self {
            src: random_endpoint(rng),
            dst: random_endpoint(rng),
        }
    }

    pub fn fields(&self) -> bench_fields {
        self.fields_with(PAYLOAD.len())
    }

    /// For a packet with a payload of this size, whose header is as `etherparse` makes it.
    pub fn fields_with(&self, payload: usize) -> bench_fields {
        let (src, dst) = (self.src.ip().octets(), self.dst.ip().octets());
        let ip = Ipv4Header::new(8 + payload as u16, TTL, IpNumber::UDP, src, dst);
        bench_fields {
            ttl: TTL,
            protocol: IpNumber::UDP.0,
            checksum: ip.expect("a small packet").calc_header_checksum().to_be(),
            src_be: u32::from_ne_bytes(src),
            dst_be: u32::from_ne_bytes(dst),
            sport_be: self.src.port().to_be(),
            dport_be: self.dst.port().to_be(),
        }
    }

    pub fn baseline_key(&self) -> baseline_key {
        let fields = self.fields();
        baseline_key {
            src_be: fields.src_be,
            dst_be: fields.dst_be,
            ports_be: bytemuck::cast([fields.sport_be, fields.dport_be]),
            protocol: fields.protocol.into(),
        }
    }
}

/// Every flow equally often, in random order.
pub(super) fn sequence(flows: &[Flow], rng: &mut Rng) -> Vec<bench_fields> {
    shuffled(flows.len(), |at| flows[at].fields(), rng)
}

/// Each of `count` items equally often, in random order.
pub(super) fn shuffled<T>(count: usize, item: impl Fn(usize) -> T, rng: &mut Rng) -> Vec<T> {
    let length = LEAST_SEQUENCE.next_multiple_of(count);
    let mut sequence: Vec<_> = (0..count).cycle().take(length).map(item).collect();
    rng.shuffle(&mut sequence);
    sequence
}
