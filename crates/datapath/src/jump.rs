//! The target of a tail call.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use libbpf_rs::libbpf_sys as bpf;

use crate::Result;
use crate::bpf::Program;
use crate::bpf::syscall::{MapShape, create_map, set_fd};
use crate::pins::{Pin, Pins};

/// A map that holds the program that a tail call goes to. The kernel empties it when it is closed.
pub(crate) struct Jump {
    map: OwnedFd,
    _pin: Option<Pin>,
}

impl AsFd for Jump {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

impl From<OwnedFd> for Jump {
    fn from(map: OwnedFd) -> Self {
        Self { map, _pin: None }
    }
}

impl Jump {
    pub fn new() -> Result<Self> {
        Self::of(1)
    }

    /// With room for several programs.
    pub fn of(entries: u32) -> Result<Self> {
        let shape = MapShape {
            kind: bpf::BPF_MAP_TYPE_PROG_ARRAY,
            entries,
            ..MapShape::default()
        };
        let map = create_map(c"tp_jump", &shape, || "create a program array".into())?;
        Ok(map.into())
    }

    /// For one that forwarding depends on: pins it if there are `pins`.
    pub fn lasting(self, pins: Option<&Arc<Pins>>) -> Result<Self> {
        let pin = pins.map(|pins| pins.hold(self.as_fd()));
        let _pin = pin.transpose()?;
        Ok(Self { _pin, ..self })
    }

    pub fn point_to(&self, program: &Program) -> Result<()> {
        set_fd(self.as_fd(), 0, program.as_fd(), "join two BPF programs")
    }

    /// From now on the tail call does nothing.
    pub fn clear(&self) {
        // SAFETY: the key has the size of this map's. It fails only if there is no program.
        unsafe { bpf::bpf_map_delete_elem(self.map.as_raw_fd(), std::ptr::from_ref(&0u32).cast()) };
    }
}
