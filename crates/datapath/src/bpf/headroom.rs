//! The way out of ports whose driver needs room before each frame. `engines/headroom.c` says why.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libbpf_rs::libbpf_sys as bpf;

use super::Program;
use super::syscall::{MapShape, create_map};
use crate::Result;
use crate::error::check;

/// A device map of those ports, by `ifindex`.
pub(crate) struct Headroom(OwnedFd);

impl AsFd for Headroom {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Headroom {
    pub fn new(ifindexes: &[u32]) -> Result<Self> {
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/headroom.bpf.o"));
        let program = Program::load("headroom", object, "tp_make_headroom", &[], &[])?;
        let shape = MapShape {
            kind: bpf::BPF_MAP_TYPE_DEVMAP_HASH,
            value_size: size_of::<bpf::bpf_devmap_val>() as u32,
            entries: ifindexes.len() as u32,
            ..MapShape::default()
        };
        let map = create_map(c"tp_headroom", &shape, || "create a device map".into())?;
        for ifindex in ifindexes {
            let entry = [*ifindex, program.as_fd().as_raw_fd() as u32];
            let (key, value) = (std::ptr::from_ref(ifindex).cast(), entry.as_ptr().cast());
            // SAFETY: the key has four bytes, and the value is laid out as a `bpf_devmap_val`.
            let result = unsafe { bpf::bpf_map_update_elem(map.as_raw_fd(), key, value, 0) };
            check(result, || "add a port to a device map".into())?;
        }
        Ok(Self(map))
    }
}
