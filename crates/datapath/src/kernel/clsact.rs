//! Twinpath's filters on a kernel without TCX.
//!
//! A filter outlives its process, so its handle says all that the next one must know: that it is
//! twinpath's, which of them it is, and whether twinpath made the qdisc.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use libbpf_rs::{TC_H_CLSACT, TC_H_MIN_EGRESS, TC_H_MIN_INGRESS, libbpf_sys as bpf};
use twinpath_linux::tc;

use super::{Program, TcPlace};
use crate::error::check;
use crate::pins::Pins;
use crate::{Error, Result};

/// "twp", in the upper three bytes of a handle.
const OURS: u32 = 0x7477_7000;
const LATER: u32 = 1;
const MADE_QDISC: u32 = 2;
const INGRESS: u32 = 4;
/// A handle with these has a hash of its instance's name in the two bytes between.
const SHARED: u32 = 0x7400_0008;
const NAME_BITS: u32 = 0x00ff_ff00;
/// Filters of another kind cannot share a priority, so each of ours has several to try.
const PRIORITIES: u32 = 8;

/// Whether a `bpf` filter with this handle is some instance's.
pub fn is_own_filter(handle: u32) -> bool {
    handle >> 8 == OURS >> 8 || handle & !(NAME_BITS | MADE_QDISC) == SHARED
}

/// The handle of the filter in a place, but for [`MADE_QDISC`].
fn handle_of(place: TcPlace) -> u32 {
    match place {
        TcPlace::Egress => OURS,
        TcPlace::AfterEgress => OURS | LATER,
        TcPlace::Ingress => OURS | INGRESS,
        TcPlace::Lower => OURS | INGRESS | LATER,
        TcPlace::Shared(name) => SHARED | crc32fast::hash(name.as_bytes()) & NAME_BITS,
    }
}

/// Names one filter of a hook.
#[derive(Clone, Copy)]
struct Id {
    priority: u32,
    handle: u32,
}

impl Id {
    fn is_at(&self, place: TcPlace) -> bool {
        self.handle & !MADE_QDISC == handle_of(place)
    }

    fn side(self) -> bpf::bpf_tc_attach_point {
        match self.handle & INGRESS {
            0 => bpf::BPF_TC_EGRESS,
            _ => bpf::BPF_TC_INGRESS,
        }
    }

    fn options(self) -> bpf::bpf_tc_opts {
        bpf::bpf_tc_opts {
            sz: size_of::<bpf::bpf_tc_opts>() as _,
            priority: self.priority,
            handle: self.handle,
            ..Default::default()
        }
    }
}

fn hook(ifindex: u32, attach_point: bpf::bpf_tc_attach_point) -> bpf::bpf_tc_hook {
    bpf::bpf_tc_hook {
        sz: size_of::<bpf::bpf_tc_hook>() as _,
        ifindex: ifindex as i32,
        attach_point,
        ..Default::default()
    }
}

/// Everybody's filters on one side of the qdisc.
fn list(ifindex: u32, side: u32) -> Result<Vec<Id>> {
    let filters = tc::filters(ifindex, TC_H_CLSACT & 0xffff_0000 | side);
    let filters = filters.map_err(|cause| Error::System {
        what: "list the interface's TC filters".into(),
        cause,
    })?;
    let id = |(priority, handle)| Id { priority, handle };
    Ok(filters.into_iter().map(id).collect())
}

/// Those on both sides.
fn list_all(ifindex: u32) -> Result<Vec<Id>> {
    let sides = [
        list(ifindex, TC_H_MIN_EGRESS)?,
        list(ifindex, TC_H_MIN_INGRESS)?,
    ];
    Ok(sides.concat())
}

/// Removed when it is dropped, unless its pins are left.
pub(super) struct Filter {
    ifindex: u32,
    id: Id,
    pub pins: Option<Arc<Pins>>,
}

impl Filter {
    fn new(ifindex: u32, id: Id) -> Self {
        let pins = None;
        Self { ifindex, id, pins }
    }

    pub fn attach(program: &Program, ifindex: u32, place: TcPlace) -> Result<Self> {
        let later = u32::from(place == TcPlace::AfterEgress);
        let mut ours = list_all(ifindex)?;
        ours.retain(|id| is_own_filter(id.handle));
        if let Some(&id) = ours.iter().find(|id| id.is_at(place)) {
            put(program, ifindex, id)?;
            return Ok(Self::new(ifindex, id));
        }
        let mut qdisc = hook(ifindex, bpf::BPF_TC_EGRESS);
        // SAFETY: the hook is valid for the call.
        let made = match unsafe { bpf::bpf_tc_hook_create(&mut qdisc) } {
            result if result == -libc::EEXIST => ours.iter().any(|id| id.handle & MADE_QDISC != 0),
            result => {
                let what = "add a clsact qdisc (it needs the module sch_ingress)";
                check(result, || what.into()).map(|_| true)?
            }
        };
        let mut filter = Self::new(
            ifindex,
            Id {
                priority: 1 + later * PRIORITIES,
                handle: handle_of(place) | if made { MADE_QDISC } else { 0 },
            },
        );
        while let Err(error) = put(program, ifindex, filter.id) {
            if error.errno() != Some(libc::EINVAL) || filter.id.priority % PRIORITIES == 0 {
                return Err(error);
            }
            filter.id.priority += 1;
        }
        // An `ingress` qdisc takes a filter for either side, and runs it on what arrives.
        let arriving = list(ifindex, TC_H_MIN_INGRESS)?;
        if handle_of(place) & INGRESS == 0 && arriving.iter().any(|id| id.is_at(place)) {
            return Err(Error::System {
                what: "attach a filter at TC egress".into(),
                cause: io::Error::other(
                    "the interface has an `ingress` qdisc\n\
                     help: put a `clsact` qdisc in its place, which takes the same filters",
                ),
            });
        }
        Ok(filter)
    }

    pub fn replace(&self, program: &Program) -> Result<()> {
        put(program, self.ifindex, self.id)
    }

    pub fn remove_stale(ifindex: u32, place: TcPlace) -> Result<()> {
        for id in list_all(ifindex)? {
            if id.is_at(place) {
                drop(Self::new(ifindex, id));
            }
        }
        Ok(())
    }
}

fn put(program: &Program, ifindex: u32, id: Id) -> Result<()> {
    let mut options = bpf::bpf_tc_opts {
        prog_fd: program.as_fd().as_raw_fd(),
        flags: bpf::BPF_TC_F_REPLACE,
        ..id.options()
    };
    // SAFETY: the hook and the options are valid for the call.
    let result = unsafe { bpf::bpf_tc_attach(&hook(ifindex, id.side()), &mut options) };
    let what = "attach a filter at TC (it needs the module cls_bpf)";
    check(result, || what.into()).map(drop)
}

impl Drop for Filter {
    /// It fails only if the interface has gone, and the filter with it.
    fn drop(&mut self) {
        if self.pins.as_ref().is_some_and(|pins| pins.is_left()) {
            return;
        }
        // SAFETY: the hook and the options are valid for the call.
        unsafe { bpf::bpf_tc_detach(&hook(self.ifindex, self.id.side()), &self.id.options()) };
        let unused = || list_all(self.ifindex).is_ok_and(|filters| filters.is_empty());
        if self.id.handle & MADE_QDISC != 0 && unused() {
            let mut qdisc = hook(self.ifindex, bpf::BPF_TC_INGRESS | bpf::BPF_TC_EGRESS);
            // SAFETY: the hook is valid for the call.
            unsafe { bpf::bpf_tc_hook_destroy(&mut qdisc) };
        }
    }
}
