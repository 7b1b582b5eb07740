//! The stored form of plain values and of rules. Any change to it is a new [`VERSION`](super::VERSION).
//!
//! Numbers wider than a byte are LEB128. A list begins with its length, an option or a choice with
//! a byte that says which. A struct is its fields, in the order in which [`stored!`] lists them.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use ipnet::IpNet;
use twinpath_pfcp::ie::{self, NodeId};

use crate::n4::draft::Names;
use crate::n4::flows::{Flows, Listed};
use crate::n4::{Count, Marks, Seid, Usage};
use crate::rules::*;

pub(in crate::n4) trait Stored: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Advances `input`. `None` if that does not begin with such a value.
    fn get(input: &mut &[u8]) -> Option<Self>;
}

/// As [`Stored::get`], where the type can be inferred.
pub(in crate::n4) fn get<T: Stored>(input: &mut &[u8]) -> Option<T> {
    T::get(input)
}

/// Stores structs by these fields. Those after a `;` are not stored, and get the value given.
macro_rules! stored {
    ($($type:ty { $($field:tt),+ $(; $($other:ident: $value:expr),+)? })+) => {$(
        impl $crate::n4::stored::codec::Stored for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::n4::stored::codec::Stored::put(&self.$field, out);)+
            }

            #[allow(clippy::init_numbered_fields)]
            fn get(input: &mut &[u8]) -> Option<Self> {
                Some(Self {
                    $($field: $crate::n4::stored::codec::get(input)?,)+
                    $($($other: $value,)+)?
                })
            }
        }
    )+};
}
pub(in crate::n4) use stored;

/// Stores enums whose variants have one field at most.
macro_rules! choices {
    ($($type:ty { $($tag:literal => $variant:ident $(($inner:ident))?),+ })+) => {$(
        impl Stored for $type {
            fn put(&self, out: &mut Vec<u8>) {
                match self {$(
                    Self::$variant $(($inner))? => {
                        out.push($tag);
                        $($inner.put(out);)?
                    }
                )+}
            }

            fn get(input: &mut &[u8]) -> Option<Self> {
                match u8::get(input)? {
                    $($tag => {
                        $(let $inner = get(input)?;)?
                        Some(Self::$variant $(($inner))?)
                    })+
                    _ => None,
                }
            }
        }
    )+};
}

/// Stores types as others.
macro_rules! converted {
    ($($type:ty as $other:ty: |$it:ident| $to:expr, |$read:pat_param| $from:expr;)+) => {$(
        impl Stored for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let $it = self;
                <$other>::put(&$to, out);
            }

            fn get(input: &mut &[u8]) -> Option<Self> {
                let $read = <$other>::get(input)?;
                $from
            }
        }
    )+};
}

impl Stored for u8 {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        let (&byte, rest) = input.split_first()?;
        *input = rest;
        Some(byte)
    }
}

impl Stored for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        let mut rest = *self;
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = u8::get(input)?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }
}

impl<const N: usize> Stored for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        let (&bytes, rest) = input.split_first_chunk()?;
        *input = rest;
        Some(bytes)
    }
}

impl<T: Stored> Stored for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        match get(input)? {
            true => get(input).map(Some),
            false => Some(None),
        }
    }
}

impl<A: Stored, B: Stored> Stored for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        Some((get(input)?, get(input)?))
    }
}

impl<T: Stored> Stored for Box<T> {
    fn put(&self, out: &mut Vec<u8>) {
        T::put(self, out);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        get(input).map(Self::new)
    }
}

fn put_list<T: Stored>(items: &[T], out: &mut Vec<u8>) {
    items.len().put(out);
    items.iter().for_each(|item| item.put(out));
}

impl<T: Stored> Stored for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self, out);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        let len = usize::get(input).filter(|&len| len <= input.len())?;
        let mut items = Self::with_capacity(len);
        for _ in 0..len {
            items.push(get(input)?);
        }
        Some(items)
    }
}

impl<T: Stored> Stored for Box<[T]> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self, out);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        Vec::get(input).map(Vec::into_boxed_slice)
    }
}

impl<const N: usize> Stored for Indices<N> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list::<u8>(self, out);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        let len = get(input)?;
        let (indices, rest) = input.split_at_checked(len)?;
        *input = rest;
        Self::new(indices)
    }
}

impl<K: Stored + Eq + Hash, V: Stored> Stored for HashMap<K, V> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        for (key, value) in self {
            key.put(out);
            value.put(out);
        }
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        Vec::<(K, V)>::get(input).map(Self::from_iter)
    }
}

fn scope(address: &SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

converted! {
    bool as u8: |it| u8::from(*it), |byte| (byte <= 1).then_some(byte == 1);
    u16 as u64: |it| u64::from(*it), |number| number.try_into().ok();
    u32 as u64: |it| u64::from(*it), |number| number.try_into().ok();
    usize as u64: |it| *it as u64, |number| number.try_into().ok();
    Ipv4Addr as [u8; 4]: |it| it.octets(), |octets| Some(octets.into());
    Ipv6Addr as [u8; 16]: |it| it.octets(), |octets| Some(octets.into());
    IpNet as (IpAddr, u8): |it| (it.addr(), it.prefix_len()), |(ip, len)| IpNet::new(ip, len).ok();
    SocketAddr as (IpAddr, (u16, u32)): |it| (it.ip(), (it.port(), scope(it))),
        |(ip, (port, scope))| Some(match ip {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, scope).into(),
        });
}

choices! {
    IpAddr { 4 => V4(address), 6 => V6(address) }
    NodeId { 0 => Address(address), 1 => Name(name) }
    Interface { 0 => Access, 1 => Core, 2 => ControlPlane }
    Action { 0 => Drop, 1 => Forward, 2 => Buffer }
    Flows { 0 => Any, 1 => Listed(listed), 2 => Application(id) }
}

stored! {
    ie::RecoveryTimeStamp { 0 }
    ie::MeasurementMethod { 0 }
    ie::MeasurementInformation { 0 }
    ie::ReportingTriggers { 0 }
    ie::UsageReportTrigger { 0 }
    Seid { 0 }
    Count { bytes, packets }
    Usage { uplink, downlink }
    Marks { total, uplink, downlink }

    Rules { subscriber, network, buffer_packets, pdrs, fars, qers, urrs }
    Subscriber { ipv4, ipv6 }
    Pdr {
        id, precedence, source, teid, network, ipv4, ipv6, qfis, filters,
        remove_tunnel, remove_container, far, qers, urrs
    }
    Filter { protocol, source, destination, tos, spi, flow_label }
    Endpoint { prefix, ports }
    Ports { first, last }
    Tos { value, mask }
    Far { id, action, notify, destination, network, tunnel, dscp }
    Tunnel { address, teid }
    Qer { id, uplink_open, downlink_open, uplink_kbps, downlink_kbps, qfi, rqi, ppi }
    Urr { id, before_qos, inactive }
    Names { bar, chosen, flows, restored, forgetful }
    Listed { id, reference, filters }
}
