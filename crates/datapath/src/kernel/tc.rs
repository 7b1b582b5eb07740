//! Attaches programs to an interface's TC hooks: by TCX, or by clsact before Linux 6.6.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use libbpf_rs::libbpf_sys as bpf;

use super::Program;
use super::clsact::Filter;
use crate::bpf::syscall::own;
use crate::pins::{Found, Link, Pins};
use crate::{Dataplane, Result};

/// Where a program stands on an interface, which has one in each place at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcPlace<'a> {
    /// At a port's egress, before all others, twinpath's or not.
    Egress,
    /// After that one, and so it sees packets as they leave.
    AfterEgress,
    /// At a port's ingress, before all others.
    Ingress,
    /// At the ingress of a device beneath VLANs, which may be a port too.
    Lower,
    /// First at the egress of an interface that is no port of the instance of this name, and so may
    /// have other instances' programs too.
    Shared(&'a str),
}

impl TcPlace<'_> {
    fn attach_type(self) -> bpf::bpf_attach_type {
        match self {
            Self::Ingress | Self::Lower => bpf::BPF_TCX_INGRESS,
            _ => bpf::BPF_TCX_EGRESS,
        }
    }
}

/// A program at a TC hook, until this is dropped.
///
/// The program must return `TC_ACT_UNSPEC` for a packet that it keeps, or no other program or
/// filter on the hook would see it.
pub struct TcHook(Hook);

enum Hook {
    Tcx(Link),
    Clsact(Filter),
}

impl TcHook {
    /// Attaches `program`, in the place of any that a killed instance left.
    pub fn attach(program: &Program, ifindex: u32, place: TcPlace) -> Result<Self> {
        Self::with(program, ifindex, place, None)
    }

    /// Likewise, to outlive the process if `dataplane` is pinned.
    pub fn lasting(
        dataplane: &Dataplane,
        program: &Program,
        ifindex: u32,
        place: TcPlace,
    ) -> Result<Self> {
        let pins = dataplane.pins();
        let inherit = |pins| Link::inherit_tcx(pins, ifindex, place.attach_type());
        let Some(link) = pins.and_then(inherit) else {
            return Self::with(program, ifindex, place, pins);
        };
        let hook = Self(Hook::Tcx(link));
        hook.replace(program).map(|()| hook)
    }

    fn with(
        program: &Program,
        ifindex: u32,
        place: TcPlace,
        pins: Option<&Arc<Pins>>,
    ) -> Result<Self> {
        let options = bpf::bpf_link_create_opts {
            sz: size_of::<bpf::bpf_link_create_opts>() as _,
            flags: match place {
                TcPlace::AfterEgress => bpf::BPF_F_AFTER,
                _ => bpf::BPF_F_BEFORE,
            },
            ..Default::default()
        };
        let (fd, hook) = (program.as_fd().as_raw_fd(), place.attach_type());
        // SAFETY: the options are valid for the call.
        let result = unsafe { bpf::bpf_link_create(fd, ifindex as i32, hook, &options) };
        match own(result, || "attach a program at TC".into()) {
            Ok(link) => Ok(Self(Hook::Tcx(Link::new(link, pins)?))),
            Err(error) if error.errno() == Some(libc::EINVAL) => {
                let mut filter = Filter::attach(program, ifindex, place)?;
                filter.pins = pins.cloned();
                Ok(Self(Hook::Clsact(filter)))
            }
            Err(error) => Err(error),
        }
    }

    /// Swaps the program between two packets.
    pub fn replace(&self, program: &Program) -> Result<()> {
        match &self.0 {
            Hook::Tcx(link) => link.replace(program, "replace the program at TC"),
            Hook::Clsact(filter) => filter.replace(program),
        }
    }

    /// The places that a port's programs can have.
    pub const OF_A_PORT: [TcPlace<'static>; 3] =
        [TcPlace::Egress, TcPlace::AfterEgress, TcPlace::Ingress];

    /// Removes the filters that a killed instance left in these places of an interface.
    pub fn remove_stale(ifindex: u32, places: &[TcPlace]) -> Result<()> {
        (places.iter()).try_for_each(|&place| Filter::remove_stale(ifindex, place))
    }
}

/// Takes links off their interfaces, and with them the clsact filters of those in this namespace.
pub fn remove_links(links: Vec<Found>) -> Result<()> {
    for link in links {
        if link.mode.is_some() {
            TcHook::remove_stale(link.ifindex, &TcHook::OF_A_PORT)?;
            TcHook::remove_stale(link.ifindex, &[TcPlace::Lower])?;
        }
        link.remove()?;
    }
    Ok(())
}
