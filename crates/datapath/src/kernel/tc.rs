//! Attaches programs to what Linux sends out of an interface: by TCX, or by clsact before 6.6.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libbpf_rs::libbpf_sys as bpf;

use super::Program;
use super::clsact::Filter;
use super::syscall::own;
use crate::Result;
use crate::error::check;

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
    Tcx(OwnedFd),
    Clsact(Filter),
}

impl TcEgress {
    /// Attaches `program`, in the place of any that a killed instance left.
    pub fn attach(program: &Program, ifindex: u32, order: TcOrder) -> Result<Self> {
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
            Ok(link) => Ok(Self(Hook::Tcx(link))),
            Err(error) if error.errno() == Some(libc::EINVAL) => {
                Filter::attach(program, ifindex, order).map(|filter| Self(Hook::Clsact(filter)))
            }
            Err(error) => Err(error),
        }
    }

    /// Swaps the program between two packets.
    pub fn replace(&self, program: &Program) -> Result<()> {
        match &self.0 {
            Hook::Tcx(link) => {
                let (link, program) = (link.as_raw_fd(), program.as_fd().as_raw_fd());
                // SAFETY: the options may be null.
                let result = unsafe { bpf::bpf_link_update(link, program, std::ptr::null()) };
                check(result, || "replace the program at TC egress".into()).map(drop)
            }
            Hook::Clsact(filter) => filter.replace(program),
        }
    }

    /// Removes the filters that a killed instance left on an interface that is now the caller's.
    pub fn remove_stale(ifindex: u32) -> Result<()> {
        Filter::remove_stale(ifindex)
    }
}
