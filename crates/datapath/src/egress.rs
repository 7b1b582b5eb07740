//! The tables of the egress stage: routes, ports, neighbours, and what the host has in the way.

mod fib;
mod host;
mod ipsec;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use ipnet::IpNet;

pub use self::fib::Fib;
pub use self::host::{Arrival, Device, Host, RpFilter, Upper};
pub(crate) use self::ipsec::has_ipsec;
pub use self::ipsec::{Direction, IpsecPolicy};
use crate::flow::family;
use crate::function::EGRESS;
use crate::layout::{
    self, egress_device, egress_hop, egress_limit, egress_port, egress_settings, tp_addr, tp_exit,
    tp_flow, tp_trie_slot,
};
use crate::lease::Lease;
use crate::{Array, Dataplane, FunctionInstance, Inserted, Result, Table, raw_addr};

/// Neighbours beyond these are reached through Linux.
const MAX_NEIGHBOURS: u32 = 65_536;

/// An interface that chains run on.
#[derive(Clone, Copy, Debug, Default)]
pub struct EgressPort {
    /// What frames for its own address arrive at: itself, or its bridge.
    pub device: Device,
    pub ifindex: u32,
    /// The source of the ICMP errors that leave by it, IPv4 and IPv6.
    pub icmp_sources: [Option<IpAddr>; 2],
    /// It runs generic XDP.
    pub generic: bool,
    /// Native XDP can send through it.
    pub takes_xdp_frames: bool,
    /// Linux has VLAN devices on it.
    pub has_vlans: bool,
    pub mtu: u32,
}

/// One way to a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hop {
    pub ifindex: u32,
    /// The number of the port that it is, or as a macvlan sends by.
    pub port: Option<u16>,
    /// `None` if the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// The longest IP packet.
    pub mtu: u32,
    /// Its share of the route's flows, from 1.
    pub weight: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// To this host.
    Local,
    /// Wherever Linux sends it.
    Linux,
    /// Over one of these, of which there is at least one.
    Via(Vec<Hop>),
}

/// The MAC addresses of the neighbours, which change while packets read them.
pub struct Neighbours(Table, Lease, Array);

fn neighbour_key(ifindex: u32, address: IpAddr) -> tp_flow {
    let [a, b, c, d] = ifindex.to_ne_bytes();
    tp_flow::new(
        tp_addr::zeroed(),
        raw_addr(address),
        [a, b, c, d, 0, family(address), 0, 0],
    )
}

impl Neighbours {
    pub fn new(dataplane: &Dataplane) -> Result<Self> {
        Self::with_room(dataplane, MAX_NEIGHBOURS)
    }

    fn with_room(dataplane: &Dataplane, room: u32) -> Result<Self> {
        let hints = dataplane.array::<u64>(layout::EGRESS_NEIGHBOUR_HINTS.min(room) as usize)?;
        Ok(Self(
            dataplane.plain_table(room)?,
            Lease::new(dataplane)?,
            hints.share(),
        ))
    }

    /// For how long they hold, and the routes that lead to them.
    pub fn lease(&self) -> &Lease {
        &self.1
    }

    /// Adds, changes or removes a neighbour. While it changes, packets for it go through Linux.
    /// False if there was no room for it.
    pub fn set(&self, ifindex: u32, address: IpAddr, mac: Option<[u8; 6]>) -> bool {
        let key = neighbour_key(ifindex, address);
        if let Some(old) = self.0.get(&key, 0) {
            self.0.remove(&old);
        }
        let Some([a, b, c, d, e, f]) = mac else {
            return true;
        };
        let mut value = tp_flow::zeroed();
        value.src.word[0] = u64::from_ne_bytes([a, b, c, d, e, f, 0, 0]);
        self.0
            .insert([key, value], layout::TP_ASSURED, layout::TP_FOREVER, 0)
            == Inserted::Yes
    }

    /// The neighbours that packets have gone to since the last call.
    pub fn take_used(&self) -> Vec<(u32, IpAddr)> {
        let used = self
            .0
            .entries(0)
            .filter(|n| n.state() & layout::EGRESS_NEIGHBOUR_USED != 0);
        let named = used.map(|neighbour| {
            self.0.set_state(&neighbour, layout::TP_ASSURED);
            let key = neighbour.key();
            let [a, b, c, d, ..] = key.word();
            (u32::from_ne_bytes([a, b, c, d]), key.address(key.dst))
        });
        named.collect()
    }
}

/// An egress stage whose routes do not change.
pub fn instance(
    dataplane: &Dataplane,
    neighbours: &Neighbours,
    ports: &[EgressPort],
    host: &Host,
    routes: impl IntoIterator<Item = (IpNet, Target)>,
) -> Result<FunctionInstance> {
    let all = Vec::from_iter(routes);
    let local = Vec::from_iter(all.iter().filter(|it| it.1 == Target::Local).cloned());
    let fib = Fib::new(
        dataplane,
        neighbours,
        (ports, host),
        &local,
        Some(all.into_iter()),
    )?;
    Ok(fib.instance().clone())
}

/// The addresses that `deferred_stand_in()` gives for an interface.
pub fn stand_ins(ifindex: u32, ipv4: bool) -> IpNet {
    let low = u32::from(ifindex as u16) << 8;
    let prefix = u128::from(layout::EGRESS_STAND_IN_PREFIX.swap_bytes()) << 64;
    match ipv4 {
        true => IpNet::new_assert(Ipv4Addr::from(low).into(), 24),
        false => IpNet::new_assert(Ipv6Addr::from(prefix | u128::from(low)).into(), 120),
    }
}

/// An egress stage without routes, for a chain that has no interfaces.
pub fn offline(dataplane: &Dataplane) -> Result<FunctionInstance> {
    without_routes(dataplane, false)
}

/// Likewise, for a chain whose caller gives Linux what it sends. A packet gets back the source that
/// it had, which is translated again as it leaves.
pub fn for_linux(dataplane: &Dataplane) -> Result<FunctionInstance> {
    without_routes(dataplane, true)
}

fn without_routes(dataplane: &Dataplane, feeds_linux: bool) -> Result<FunctionInstance> {
    let settings = egress_settings {
        offline: 1,
        feeds_linux: feeds_linux.into(),
        ..Zeroable::zeroed()
    };
    let (neighbours, host) = (Neighbours::with_room(dataplane, 1)?, Host::default());
    let routes = Routes {
        trie: dataplane.array::<tp_trie_slot>(1)?.share(),
        hops: dataplane.array::<egress_hop>(1)?.share(),
        has_all_sources: false,
    };
    assemble(dataplane, settings, &neighbours, &[], &host, routes)
}

/// What the host has put in the way since an egress stage was made.
#[derive(Default)]
pub struct Obstacles<'a> {
    /// As they are now.
    pub devices: &'a [Device],
    /// What [`IpsecPolicy::added`] gives.
    pub policies: &'a [IpsecPolicy],
    /// One of those covers the tunnels that the UPF ends, which the stage does not get to see.
    pub covers_tunnels: bool,
}

/// Has a running egress stage heed `new` at once. A new stage would take time to build and to
/// verify, and packets would pass meanwhile.
pub fn tighten(instance: &FunctionInstance, new: &Obstacles) {
    ipsec::append(instance, new.policies);
    let ipsec = ipsec_flags(!new.policies.is_empty(), new.covers_tunnels);
    add_flags(instance, |ifindex| {
        let same = new.devices.iter().filter(|it| it.ifindex == ifindex);
        same.fold(ipsec, |all, it| all | it.raw(true, false).flags)
    });
}

/// Sets more flags of a running stage's devices. Two threads may do so at once.
fn add_flags(instance: &FunctionInstance, flags_of: impl Fn(u32) -> u16) {
    for array in ["ports", "uppers"].map(|name| instance.array(name)) {
        // A port begins with its device, and that with its address and flags.
        let stride = array.element_size() / size_of::<egress_device>();
        for at in (0..array.count()).map(|element| element * stride) {
            let flags = flags_of(array.read::<egress_device>(at).ifindex);
            let word = &array.words()[at * size_of::<egress_device>() / 8];
            word.fetch_or(bytemuck::cast([0, 0, 0, flags]), Relaxed);
        }
    }
}

fn ipsec_flags(protects: bool, covers_tunnels: bool) -> u16 {
    let tunnels = layout::EGRESS_NO_TUNNELS * u32::from(covers_tunnels);
    (layout::EGRESS_IPSEC * u32::from(protects) | tunnels) as u16
}

struct Routes {
    trie: Array,
    hops: Array,
    /// Every IPv4 host has a route.
    has_all_sources: bool,
}

fn assemble(
    dataplane: &Dataplane,
    mut settings: egress_settings,
    neighbours: &Neighbours,
    ports: &[EgressPort],
    host: &Host,
    routes: Routes,
) -> Result<FunctionInstance> {
    let mut uppers = Vec::new();
    let has_ipsec = host.policies.iter().any(|policy| policy.protects);
    let raw = |(number, port): (u16, &EgressPort)| {
        let first = uppers.len();
        let above = host.uppers.iter().filter(|upper| upper.port == number);
        let above = above.take(layout::EGRESS_MAX_UPPERS as usize);
        uppers.extend(above.map(|it| it.device.raw(it.is_direct, routes.has_all_sources)));
        let mut own = port.device.raw(true, routes.has_all_sources);
        own.flags |= ipsec_flags(has_ipsec, host.covers_tunnels);
        egress_port {
            own,
            ifindex: port.ifindex,
            mtu: port.mtu,
            first_upper: first as u16,
            uppers: (uppers.len() - first) as u16,
            generic: port.generic.into(),
            takes_xdp_frames: port.takes_xdp_frames.into(),
            has_vlans: port.has_vlans.into(),
            address: (port.icmp_sources).map(|source| source.map_or(tp_addr::zeroed(), raw_addr)),
        }
    };
    let ports: Vec<_> = (0..).zip(ports).map(raw).collect();
    settings.has_many_routes = (routes.trie.bytes() > crate::trie::CACHED_BYTES).into();
    settings.stacked = dataplane.lowers().is_some().into();

    let exits = match dataplane.lowers() {
        Some(lowers) => lowers.exits.clone(),
        None => dataplane.array::<tp_exit>(1)?.share(),
    };
    let own = [
        ("mirror_lease", neighbours.lease().0.clone()),
        ("neighbour_hints", neighbours.2.clone()),
        ("routes", routes.trie),
        ("hops", routes.hops),
        ("ports", dataplane.array_of(&ports)?),
        ("uppers", dataplane.array_of(&uppers)?),
        ("icmp_limit", dataplane.array::<egress_limit>(1)?.share()),
        ("exits", exits),
        dataplane.host_conntrack().array(),
    ];
    let arrays = (own.into_iter().map(|(name, array)| (name.into(), array)))
        .chain(neighbours.0.arrays("neighbours"))
        .chain(dataplane.deferred.arrays("deferred"))
        .chain(ipsec::arrays(dataplane, host.policies)?);
    FunctionInstance::new(dataplane, &EGRESS, &settings, arrays)
}
