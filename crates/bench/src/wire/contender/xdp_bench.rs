//! `xdp-bench`, of xdp-tools.

use anyhow::{Result, bail};

use super::peer::Peer;
use super::{Running, Site, Task, installed, skip};
use crate::harness::interrupt::Interrupted;

struct XdpBench(Peer);

pub fn start(task: Task, site: &Site) -> Result<Box<dyn Running>> {
    let (command, action) = match task {
        Task::Rxdrop => ("drop", "no-touch"),
        Task::L2fwd => ("tx", "swap-macs"),
        Task::Txpush => bail!("XDP cannot send unasked"),
    };
    let program = installed("xdp-bench", "xdp-tools")?;
    let args = [command, "-p", action, "--", site.ports[0].name()];
    let mut peer = Peer::spawn(site, &program, &args)?;
    match peer.expect("packets on", Some(site.interrupt)) {
        Ok(_) => Ok(Box::new(XdpBench(peer))),
        Err(error) if error.is::<Interrupted>() => Err(error),
        // It hooks into tracepoints, which come and go with the kernel's version.
        Err(error) => {
            let error = error.to_string();
            let last = error.lines().last().unwrap_or_default().trim();
            Err(skip(format!("it does not load here: {last}")))
        }
    }
}

impl Running for XdpBench {
    fn mode(&self) -> String {
        "native XDP".into()
    }

    fn handled(&mut self) -> Result<Option<u64>> {
        self.0.check().map(|()| None)
    }
}
