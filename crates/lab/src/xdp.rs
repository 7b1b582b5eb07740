//! The XDP program that a veth needs in order to hear its peer's.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use libbpf_rs::libbpf_sys::{BPF_PROG_TYPE_XDP, XDP_PASS};
use libbpf_rs::{Xdp, XdpFlags};
use twinpath_linux::bpf::{EXIT, MOVE, load};

use crate::Link;

impl Link {
    /// Has this end of a veth take what its peer sends by `XDP_TX`.
    ///
    /// GRO is enough for redirects, but before Linux 7.3 `XDP_TX` may wake only an end that has a
    /// program: without one the frames wait in its ring, uncounted. So this attaches a program that
    /// passes everything. No other can then be attached here, and the peer's MTU is limited to about
    /// 3500.
    pub fn accept_xdp_tx(&self) -> Result<()> {
        let pass = [(MOVE, 0, XDP_PASS), (EXIT, 0, 0)];
        let program =
            load(BPF_PROG_TYPE_XDP, c"lab_pass", &pass).context("cannot load an XDP program")?;
        let flags = XdpFlags::DRV_MODE | XdpFlags::UPDATE_IF_NOEXIST;
        self.namespace()
            .run(|| Xdp::new(program.as_fd()).attach(self.index() as i32, flags))
            .with_context(|| format!("cannot attach an XDP program to {}", self.name()))
    }
}
