//! What the egress stage must know of the host, beside its routes and neighbours.

use super::IpsecPolicy;
use crate::layout::{self, egress_device};

/// The reverse-path filter of RFC 3704, from the mildest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RpFilter {
    /// Any source will do.
    #[default]
    Off,
    /// There must be a route to the source.
    Loose,
    /// The route to the source must leave by the interface that the packet came in by.
    Strict,
}

/// What Linux would do with a packet that arrives at a device to be forwarded, from the mildest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arrival {
    /// Forward it.
    #[default]
    Open,
    /// One of the next two, but the fast path is to take no notice.
    Ignored,
    /// Drop it, as forwarding is off.
    Closed,
    /// Show it to rules or filters.
    Filtered,
}

/// A device that frames are addressed to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Device {
    pub mac: [u8; 6],
    /// The interface that Linux takes those frames to have arrived at.
    pub ifindex: u32,
    /// For IPv4 and IPv6.
    pub arrival: [Arrival; 2],
    /// Likewise: a qdisc or a filter must see what leaves by it.
    pub shaped: [bool; 2],
    /// Rules must see what arrives by it and is then wrapped.
    pub filters_tunnels: bool,
    /// For IPv4.
    pub rp_filter: RpFilter,
}

/// A device above a port, with an address of its own.
#[derive(Clone, Copy, Debug)]
pub struct Upper {
    /// The number of that port.
    pub port: u16,
    pub device: Device,
    /// The fast path can stand in for it, as for a macvlan. Else Linux gets its frames.
    pub is_direct: bool,
}

/// The default is a host with nothing in the way.
#[derive(Clone, Debug, Default)]
pub struct Host<'a> {
    pub uppers: Vec<Upper>,
    /// In the order in which Linux tries them.
    pub policies: &'a [IpsecPolicy],
    /// One of them covers the tunnels that the UPF ends.
    pub covers_tunnels: bool,
    /// The device that subscribers' addresses are routed to.
    pub tun: Option<u32>,
    /// Interfaces at which a source that was deferred would not be translated.
    pub unhooked: Vec<u32>,
}

impl Device {
    /// `has_all_sources` says that every unicast address has a route, so that a loose filter is idle.
    pub(super) fn raw(&self, is_direct: bool, has_all_sources: bool) -> egress_device {
        let by_family = |family: usize| {
            let arrival = match self.arrival[family] {
                Arrival::Open => 0,
                Arrival::Ignored => layout::EGRESS_IGNORED,
                Arrival::Closed => layout::EGRESS_CLOSED,
                Arrival::Filtered => layout::EGRESS_FILTERED,
            };
            (arrival | layout::EGRESS_SHAPED * u32::from(self.shaped[family])) << family
        };
        let rp_filter = match self.rp_filter {
            RpFilter::Strict => layout::EGRESS_RP_STRICT,
            RpFilter::Loose if !has_all_sources => layout::EGRESS_RP_LOOSE,
            _ => 0,
        };
        let indirect = layout::EGRESS_INDIRECT * u32::from(!is_direct);
        let tunnels = layout::EGRESS_FILTERS_TUNNELS * u32::from(self.filters_tunnels);
        egress_device {
            mac: bytemuck::cast(self.mac),
            flags: (by_family(0) | by_family(1) | rp_filter | indirect | tunnels) as u16,
            ifindex: self.ifindex,
            unused: 0,
        }
    }
}
