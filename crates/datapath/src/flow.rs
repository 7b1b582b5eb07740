//! A 5-tuple as a Rust value.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::entry;
use crate::layout::{tp_addr, tp_flow, tp_seed};

/// A flow with ports. Both addresses are of one IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    /// The IP protocol number.
    pub protocol: u8,
    pub src: SocketAddr,
    pub dst: SocketAddr,
}

/// An address as the parser leaves it.
pub fn raw_addr(address: IpAddr) -> tp_addr {
    let mut bytes = [0; 16];
    match address {
        IpAddr::V4(address) => bytes[..4].copy_from_slice(&address.octets()),
        IpAddr::V6(address) => bytes = address.octets(),
    }
    bytemuck::cast(bytes)
}

pub(crate) fn family(address: IpAddr) -> u8 {
    if address.is_ipv4() { 4 } else { 6 }
}

impl tp_flow {
    /// A key from two addresses, and the bytes of `tp_flow.word`.
    pub(crate) fn new(src: tp_addr, dst: tp_addr, word: [u8; 8]) -> Self {
        let ([a, b], [c, d]) = (src.word, dst.word);
        bytemuck::cast([a, b, c, d, u64::from_ne_bytes(word)])
    }

    pub(crate) fn word(&self) -> [u8; 8] {
        bytemuck::cast::<_, [[u8; 8]; 5]>(*self)[4]
    }

    /// One of this flow's addresses.
    pub(crate) fn address(&self, raw: tp_addr) -> IpAddr {
        let [.., family, _, _] = self.word();
        match family {
            4 => Ipv4Addr::from((raw.word[0] as u32).to_ne_bytes()).into(),
            _ => Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(raw)).into(),
        }
    }

    /// What `tp_hash_flow` gives in either engine.
    pub fn hash(&self, seed: &tp_seed) -> u64 {
        // SAFETY: it only reads the two values.
        unsafe { entry::tp_control_hash(seed, self) }
    }
}

impl Flow {
    /// The flow of the replies.
    pub fn reverse(self) -> Self {
        Self {
            src: self.dst,
            dst: self.src,
            ..self
        }
    }
}

impl From<Flow> for tp_flow {
    fn from(Flow { protocol, src, dst }: Flow) -> Self {
        let ([a, b], [c, d]) = (src.port().to_be_bytes(), dst.port().to_be_bytes());
        let word = [a, b, c, d, protocol, family(dst.ip()), 0, 1];
        Self::new(raw_addr(src.ip()), raw_addr(dst.ip()), word)
    }
}

impl From<tp_flow> for Flow {
    fn from(raw: tp_flow) -> Self {
        let [a, b, c, d, protocol, ..] = raw.word();
        Self {
            protocol,
            src: SocketAddr::new(raw.address(raw.src), u16::from_be_bytes([a, b])),
            dst: SocketAddr::new(raw.address(raw.dst), u16::from_be_bytes([c, d])),
        }
    }
}
