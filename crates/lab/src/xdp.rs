//! The XDP program that a veth needs in order to hear its peer's.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::{io, ptr};

use anyhow::{Context, Result};
use libbpf_rs::libbpf_sys::{self as sys, bpf_insn};
use libbpf_rs::{Xdp, XdpFlags};

use crate::Link;

impl Link {
    /// Has this end of a veth take what its peer sends by `XDP_TX`.
    ///
    /// GRO is enough for redirects, but before Linux 7.3 `XDP_TX` may wake only an end that has a
    /// program: without one the frames wait in its ring, uncounted. So this attaches a program that
    /// passes everything. No other can then be attached here, and the peer's MTU is limited to about
    /// 3500.
    pub fn accept_xdp_tx(&self) -> Result<()> {
        let program = load_pass().context("cannot load an XDP program")?;
        let flags = XdpFlags::DRV_MODE | XdpFlags::UPDATE_IF_NOEXIST;
        self.namespace()
            .run(|| Xdp::new(program.as_fd()).attach(self.index() as i32, flags))
            .with_context(|| format!("cannot attach an XDP program to {}", self.name()))
    }
}

/// Loads `r0 = XDP_PASS; exit`.
fn load_pass() -> io::Result<OwnedFd> {
    let program = [
        (sys::BPF_ALU64 | sys::BPF_MOV | sys::BPF_K, sys::XDP_PASS),
        (sys::BPF_JMP | sys::BPF_EXIT, 0),
    ]
    .map(|(code, imm)| bpf_insn {
        code: code as u8,
        imm: imm as i32,
        ..Default::default()
    });
    // SAFETY: the strings are terminated, the count is that of `program`, and options may be null.
    let fd = unsafe {
        sys::bpf_prog_load(
            sys::BPF_PROG_TYPE_XDP,
            c"lab_pass".as_ptr(),
            c"Dual MIT/GPL".as_ptr(),
            program.as_ptr(),
            program.len() as _,
            ptr::null_mut(),
        )
    };
    if fd < 0 {
        return Err(io::Error::from_raw_os_error(-fd));
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
