//! The `bpf` system call, for maps.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::LazyLock;

use libbpf_rs::libbpf_sys as bpf;

use crate::Result;
use crate::error::check;

/// A map whose keys are `u32`.
pub(crate) struct MapShape<'a> {
    pub kind: bpf::bpf_map_type,
    pub value_size: u32,
    pub entries: u32,
    pub flags: u32,
    pub inner: Option<BorrowedFd<'a>>,
}

impl Default for MapShape<'_> {
    fn default() -> Self {
        Self {
            kind: bpf::BPF_MAP_TYPE_ARRAY,
            value_size: 4,
            entries: 1,
            flags: 0,
            inner: None,
        }
    }
}

/// Takes over the descriptor that a libbpf call has just returned.
pub(crate) fn own(result: i32, what: impl FnOnce() -> String) -> Result<OwnedFd> {
    // SAFETY: the callers pass a new descriptor, which nothing else owns.
    check(result, what).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(crate) fn create_map(
    name: &CStr,
    shape: &MapShape<'_>,
    what: impl FnOnce() -> String,
) -> Result<OwnedFd> {
    super::messages::catch_messages();
    let options = bpf::bpf_map_create_opts {
        sz: size_of::<bpf::bpf_map_create_opts>() as _,
        map_flags: shape.flags,
        inner_map_fd: shape.inner.map_or(0, |fd| fd.as_raw_fd() as u32),
        ..Default::default()
    };
    let MapShape {
        kind,
        value_size,
        entries,
        ..
    } = *shape;
    // SAFETY: the name and the options are valid for the call.
    let result =
        unsafe { bpf::bpf_map_create(kind, name.as_ptr(), 4, value_size, entries, &options) };
    own(result, what)
}

pub(crate) fn describe_map(map: BorrowedFd<'_>) -> Result<bpf::bpf_map_info> {
    let mut info = bpf::bpf_map_info::default();
    let mut size = size_of_val(&info) as u32;
    // SAFETY: the kernel writes `size` bytes at most, and follows no null pointer in `info`.
    let result = unsafe { bpf::bpf_map_get_info_by_fd(map.as_raw_fd(), &mut info, &mut size) };
    check(result, || "describe a BPF map".into()).map(|_| info)
}

/// Stores a descriptor in a map of programs, sockets or maps.
pub(crate) fn set_fd(map: BorrowedFd<'_>, key: u32, fd: BorrowedFd<'_>, what: &str) -> Result<()> {
    set(map, key, fd.as_raw_fd() as u32, what)
}

/// For a map of the default shape.
pub(crate) fn set(map: BorrowedFd<'_>, key: u32, value: u32, what: &str) -> Result<()> {
    let (key, value) = ((&raw const key).cast(), (&raw const value).cast());
    // SAFETY: in such a map, both the key and the value have four bytes.
    let result = unsafe { bpf::bpf_map_update_elem(map.as_raw_fd(), key, value, 0) };
    check(result, || what.into()).map(drop)
}

/// Returns when every XDP program that was running has ended, which takes some 20 ms.
pub fn wait_for_programs() -> Result<()> {
    // Updating a map of maps waits for an RCU grace period. membarrier(2) would too, but not on
    // the tickless CPUs that data planes are often given.
    let what = "wait for running BPF programs";
    let inner = create_map(c"tp_wait", &MapShape::default(), || what.into())?;
    let kind = bpf::BPF_MAP_TYPE_ARRAY_OF_MAPS;
    let shape = MapShape {
        kind,
        inner: Some(inner.as_fd()),
        ..MapShape::default()
    };
    let outer = create_map(c"tp_wait", &shape, || what.into())?;
    set_fd(outer.as_fd(), 0, inner.as_fd(), what)
}

/// Whether XDP programs may put metadata before a frame. Some hardened kernels forbid it.
pub fn has_metadata() -> bool {
    static HAS: LazyLock<bool> = LazyLock::new(|| {
        let (kind, helper) = (bpf::BPF_PROG_TYPE_XDP, bpf::BPF_FUNC_xdp_adjust_meta);
        // SAFETY: the options must be null.
        unsafe { bpf::libbpf_probe_bpf_helper(kind, helper, std::ptr::null()) == 1 }
    });
    *HAS
}
