//! The ARP and neighbour discovery caches.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::neighbour::{
    NeighbourExtFlags, NeighbourFlags, NeighbourHeader, NeighbourState,
};

use crate::Mac;
use crate::netlink::{Attrs, Netlink, attribute, destination, encode, ip_family, octets};

const NDA_FLAGS_EXT: u16 = 15;

/// A link's index, and an address on that link.
pub type NeighbourKey = (u32, IpAddr);

/// A neighbour that Linux would send to at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub mac: Mac,
    /// Whether Linux would confirm it on the next use, or else forget it in time.
    pub stale: bool,
}

#[derive(Default)]
pub(crate) struct Neighbours {
    pub usable: HashMap<NeighbourKey, Neighbour>,
    /// For each entry touched since [`Self::take_changes`], the MAC that it had then.
    reported: BTreeMap<NeighbourKey, Option<Mac>>,
}

impl Neighbours {
    /// Takes in an RTM_NEWNEIGH or RTM_DELNEIGH.
    pub fn apply(&mut self, kind: u16, payload: &[u8]) {
        if let Some((key, neighbour)) = parse(payload) {
            self.set(key, neighbour.filter(|_| kind == libc::RTM_NEWNEIGH));
        }
    }

    /// Replaces the whole cache with Linux's.
    pub fn dump(&mut self, netlink: &Netlink) -> io::Result<()> {
        let mut fresh: HashMap<_, _> = self.usable.keys().map(|&key| (key, None)).collect();
        netlink.dump(
            libc::RTM_GETNEIGH,
            &encode(&NeighbourHeader::default()),
            |payload| {
                fresh.extend(parse(payload));
            },
        )?;
        for (key, neighbour) in fresh {
            self.set(key, neighbour);
        }
        Ok(())
    }

    /// The entries whose MAC is not what it was at the last call, and the MAC now.
    pub fn take_changes(&mut self) -> Vec<(NeighbourKey, Option<Mac>)> {
        std::mem::take(&mut self.reported)
            .into_iter()
            .filter_map(|(key, before)| {
                let now = self.usable.get(&key).map(|neighbour| neighbour.mac);
                (now != before).then_some((key, now))
            })
            .collect()
    }

    fn set(&mut self, key: NeighbourKey, neighbour: Option<Neighbour>) {
        let before = match neighbour {
            Some(neighbour) => self.usable.insert(key, neighbour),
            None => self.usable.remove(&key),
        };
        self.reported
            .entry(key)
            .or_insert(before.map(|neighbour| neighbour.mac));
    }
}

fn parse(payload: &[u8]) -> Option<(NeighbourKey, Option<Neighbour>)> {
    use NeighbourState as State;
    let header = NeighbourHeader::parse(payload).ok()?;
    if ip_family(header.family).is_none() || header.flags.contains(NeighbourFlags::Proxy) {
        return None;
    }
    let attrs = Attrs::after(&header, payload);
    let neighbour = attrs
        .get(libc::NDA_LLADDR)
        .and_then(|mac| Mac::try_from(mac).ok())
        .filter(|mac| match header.state {
            State::Reachable | State::Stale | State::Delay | State::Probe | State::Permanent => {
                true
            }
            // Linux also makes these for multicast, broadcast and loopback.
            State::Noarp => mac[0] & 1 == 0 && *mac != Mac::default(),
            _ => false,
        })
        .map(|mac| Neighbour {
            mac,
            stale: header.state == State::Stale,
        });
    Some(((header.ifindex, attrs.ip(libc::NDA_DST)?), neighbour))
}

/// Has Linux treat a neighbour as if it had a packet for it.
pub(crate) fn refresh(netlink: &Netlink, ifindex: u32, address: IpAddr) -> io::Result<()> {
    let family = destination(address).0;
    let destination = attribute(libc::NDA_DST, &octets(address));
    let body = |flags| {
        let header = NeighbourHeader {
            family,
            ifindex,
            flags,
            ..NeighbourHeader::default()
        };
        [encode(&header).as_slice(), &destination].concat()
    };
    // NTF_USE makes an ordinary entry of a permanent or managed one. The mirror
    // may be behind, so ask Linux what this one is.
    let flags = match netlink.request(libc::RTM_GETNEIGH, 0, &body(NeighbourFlags::empty())) {
        Ok(entry) if is_ordinary(&entry) => Ok(0),
        Ok(_) => return Ok(()),
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(NLM_F_CREATE | NLM_F_EXCL),
        Err(error) => Err(error),
    };
    match flags
        .and_then(|flags| netlink.request(libc::RTM_NEWNEIGH, flags, &body(NeighbourFlags::Use)))
    {
        // The entry came or went meanwhile, or its link went: events will tell.
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::EEXIST | libc::ENOENT | libc::ENODEV)
            ) =>
        {
            Ok(())
        }
        result => result.map(drop),
    }
}

/// Whether an entry is one that Linux learnt and ages, and nobody else owns.
fn is_ordinary(payload: &[u8]) -> bool {
    NeighbourHeader::parse(payload).is_ok_and(|header| {
        let extended = Attrs::after(&header, payload)
            .u32(NDA_FLAGS_EXT)
            .unwrap_or(0);
        u16::from(header.state) & (libc::NUD_PERMANENT | libc::NUD_NOARP) == 0
            && !header.flags.contains(NeighbourFlags::ExtLearned)
            && !NeighbourExtFlags::from_bits_retain(extended)
                .intersects(NeighbourExtFlags::Managed | NeighbourExtFlags::ExtValidated)
    })
}
