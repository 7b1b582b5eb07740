//! Keeps `engines/uplink.c` on the UPF's TUN device while the host's rules are to be ignored.

use anyhow::Result;
use tracing::warn;
use twinpath_datapath::kernel::{self, TcHook, TcPlace};
use twinpath_datapath::{Dataplane, FunctionInstance};

/// With the index of its device.
#[derive(Default)]
pub(super) struct UplinkBypass(Option<(u32, TcHook)>);

impl UplinkBypass {
    /// Gives `tun` the program for this egress `stage`. Without one, Linux forwards the uplink.
    pub fn follow(&mut self, dataplane: &Dataplane, stage: &FunctionInstance, tun: Option<u32>) {
        let old = self.0.take();
        let attach = |tun| -> Result<_> {
            let program = kernel::uplink_bypass(dataplane, stage)?;
            Ok(match old.filter(|(ifindex, _)| *ifindex == tun) {
                Some((_, hook)) => hook.replace(&program).map(|()| (tun, hook))?,
                None => (tun, TcHook::attach(&program, tun, TcPlace::Ingress)?),
            })
        };
        self.0 = tun.map(attach).transpose().unwrap_or_else(|cause| {
            warn!("uplink on the UPF's slow path meets the host's rules: {cause:#}");
            None
        });
    }
}
