//! Attaches programs to what Linux sends out of an interface: by TCX, or by clsact before 6.6.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use libbpf_rs::libbpf_sys as bpf;

use super::Program;
use super::clsact::Filter;
use super::pins::{Link, Pins};
use super::syscall::own;
use crate::{Dataplane, Result};

/// Where a program stands among those of one interface, which has one of each at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcOrder {
    /// Before all others, twinpath's or not.
    First,
    /// After that one, and so it sees packets as they leave.
    Later,
}

/// A program at an interface's TC egress hook, until this is dropped.
///
/// The program must return `TC_ACT_UNSPEC` for a packet that it keeps, or no other program or
/// filter on the hook would see it.
pub struct TcEgress(Hook);

enum Hook {
    Tcx(Link),
    Clsact(Filter),
}

impl TcEgress {
    /// Attaches `program`, in the place of any that a killed instance left.
    pub fn attach(program: &Program, ifindex: u32, order: TcOrder) -> Result<Self> {
        Self::with(program, ifindex, order, None)
    }

    /// Likewise as the first, which outlives the process if `dataplane` is pinned.
    pub fn lasting(dataplane: &Dataplane, program: &Program, ifindex: u32) -> Result<Self> {
        let pins = dataplane.pins();
        let Some(link) = pins.and_then(|pins| Link::inherit_tcx(pins, ifindex)) else {
            return Self::with(program, ifindex, TcOrder::First, pins);
        };
        let hook = Self(Hook::Tcx(link));
        hook.replace(program).map(|()| hook)
    }

    fn with(
        program: &Program,
        ifindex: u32,
        order: TcOrder,
        pins: Option<&Arc<Pins>>,
    ) -> Result<Self> {
        let options = bpf::bpf_link_create_opts {
            sz: size_of::<bpf::bpf_link_create_opts>() as _,
            flags: match order {
                TcOrder::First => bpf::BPF_F_BEFORE,
                TcOrder::Later => bpf::BPF_F_AFTER,
            },
            ..Default::default()
        };
        let (fd, hook) = (program.as_fd().as_raw_fd(), bpf::BPF_TCX_EGRESS);
        // SAFETY: the options are valid for the call.
        let result = unsafe { bpf::bpf_link_create(fd, ifindex as i32, hook, &options) };
        match own(result, || "attach a program at TC egress".into()) {
            Ok(link) => Ok(Self(Hook::Tcx(Link::new(link, pins)?))),
            Err(error) if error.errno() == Some(libc::EINVAL) => {
                let mut filter = Filter::attach(program, ifindex, order)?;
                filter.pins = pins.cloned();
                Ok(Self(Hook::Clsact(filter)))
            }
            Err(error) => Err(error),
        }
    }

    /// Swaps the program between two packets.
    pub fn replace(&self, program: &Program) -> Result<()> {
        match &self.0 {
            Hook::Tcx(link) => link.replace(program, "replace the program at TC egress"),
            Hook::Clsact(filter) => filter.replace(program),
        }
    }

    /// Removes the filters that a killed instance left on an interface that is now the caller's.
    pub fn remove_stale(ifindex: u32) -> Result<()> {
        Filter::remove_stale(ifindex, None)
    }

    /// Likewise on its own interface, where it stays.
    pub fn remove_others(&self) -> Result<()> {
        match &self.0 {
            Hook::Tcx(_) => Ok(()),
            Hook::Clsact(filter) => filter.remove_others(),
        }
    }
}
