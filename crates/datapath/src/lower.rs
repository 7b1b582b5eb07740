//! The tables by which frames cross the devices beneath bonds and VLANs. See `core/lower.h`.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytemuck::Zeroable;
use libbpf_rs::libbpf_sys as bpf;
pub use twinpath_linux::Tag;

use crate::bpf::syscall::{MapShape, create_map};
use crate::jump::Jump;
use crate::layout::{self, tp_exit, tp_lower, tp_member, tp_queue};
use crate::pins::Pins;
use crate::{Array, ArrayMut, Memory, Result};

/// The most devices beneath the bonds and VLANs of one instance.
pub const MAX_LOWERS: usize = layout::TP_MAX_LOWERS as usize;

/// An interface whose frames arrive at a lower device.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its number.
    pub interface: u16,
    /// Without one, it has all frames that are no other interface's.
    pub tag: Option<Tag>,
    /// They meet its chain, but only Linux may forward them.
    pub standby: bool,
}

/// A lower device that an interface sends by.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// Its number among the lower devices.
    pub lower: u16,
    /// Linux's number for it.
    pub ifindex: u32,
    /// Native XDP can send through it.
    pub takes_xdp_frames: bool,
}

/// What all lower devices and stacked interfaces of a dataplane share.
pub struct LowerTables {
    /// The port that the first lower device is.
    first_port: u16,
    pub(crate) ways: Array,
    pub(crate) exits: Array,
    /// By lower device, the frames that were dropped for a tag that XDP had not seen.
    pub(crate) hidden: Array,
    pub(crate) queues: Array,
    pub(crate) sockets: OwnedFd,
    /// By interface, the head of its chain.
    pub(crate) chains: Arc<Jump>,
}

impl LowerTables {
    pub(crate) fn new(memory: Memory, interfaces: usize, pins: Option<&Arc<Pins>>) -> Result<Self> {
        let queues = layout::TP_MAX_LOWERS * layout::TP_LOWER_QUEUES;
        let shape = MapShape {
            kind: bpf::BPF_MAP_TYPE_XSKMAP,
            entries: queues,
            ..MapShape::default()
        };
        Ok(Self {
            first_port: interfaces as u16,
            ways: ArrayMut::<tp_lower>::new(memory, MAX_LOWERS)?.share(),
            hidden: ArrayMut::<u64>::new(memory, MAX_LOWERS)?.share(),
            exits: ArrayMut::<tp_exit>::new(memory, interfaces)?.share(),
            queues: ArrayMut::<tp_queue>::new(memory, queues as usize)?.share(),
            sockets: create_map(c"tp_sockets", &shape, || "create a socket map".into())?,
            chains: Arc::new(Jump::of(interfaces as u32)?.lasting(pins)?),
        })
    }

    /// The number among all ports of the lower device `lower`.
    pub fn port(&self, lower: u16) -> u16 {
        self.first_port + lower
    }

    /// Says whose frames arrive at a lower device. All others go to Linux.
    pub fn set_arrivals(&self, lower: u16, arrivals: &[Arrival]) {
        let way = |it: &Arrival| {
            let flags = [
                (it.tag.is_some(), layout::TP_WAY_POP),
                (it.standby, layout::TP_WAY_STANDBY),
            ];
            let flags = flags.iter().filter(|(on, _)| *on).map(|(_, flag)| flag);
            (it.interface + 1) | flags.sum::<u32>() as u16
        };
        let mut ways = tp_lower::zeroed();
        ways.untagged = arrivals.iter().find(|it| it.tag.is_none()).map_or(0, way);
        ways.tagged.as_flattened_mut().fill(ways.untagged);
        for arrival in arrivals {
            if let Some(Tag { id, service }) = arrival.tag {
                ways.tagged[usize::from(service)][usize::from(id)] = way(arrival);
                ways.guard = arrival.interface + 1;
            }
        }
        self.ways.write(lower.into(), &ways);
    }

    /// Says how frames leave a stacked interface. With no `members`, Linux sends them.
    pub fn set_exit(&self, interface: u16, tag: Option<Tag>, bonded: bool, members: &[Member]) {
        let mut exit = tp_exit {
            tag: tag.map_or(0, |tag| u32::from_ne_bytes(tag.bytes())),
            members: members.len() as u16,
            stacked: 1,
            bonded: bonded.into(),
            ..tp_exit::zeroed()
        };
        for (slot, member) in exit.member.iter_mut().zip(members.iter().cycle()) {
            *slot = tp_member {
                ifindex: member.ifindex,
                port: self.port(member.lower),
                takes_xdp_frames: member.takes_xdp_frames.into(),
            };
        }
        self.exits.write(interface.into(), &exit);
    }

    /// Has an interface send by its own device again.
    pub fn clear_exit(&self, interface: u16) {
        self.exits.write(interface.into(), &tp_exit::zeroed());
    }

    /// The interface that has sent `frame` out of the lower device that is `port`.
    pub fn sender(&self, port: u16, frame: &[u8]) -> Option<u16> {
        let exits = (0..self.first_port).map(|at| (at, self.exits.read::<tp_exit>(at.into())));
        let by_port =
            exits.filter(|(_, it)| it.members > 0 && it.member.iter().any(|m| m.port == port));
        let fits = |tag: u32| tag == 0 || frame.get(12..16) == Some(&tag.to_ne_bytes()[..]);
        let fitting = by_port.filter(|(_, exit)| fits(exit.tag));
        fitting.max_by_key(|(_, exit)| exit.tag).map(|(at, _)| at)
    }

    /// How many frames of the lower device `lower` were dropped, as XDP had not seen their tags.
    pub fn hidden_tags(&self, lower: u16) -> u64 {
        self.hidden.read(lower.into())
    }
}
